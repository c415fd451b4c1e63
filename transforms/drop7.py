"""Drop7's record type, and the function that makes planes and targets of records."""

from datamodules.drop7.planes import RECORD, expand_records

__all__ = ["RECORD", "expand_records"]
