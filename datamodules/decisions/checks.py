"""Checks that need a table as a whole, or the split that it was given for. They run on a warm cache too."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.core.errors import DataError, Problems, log, printable
from datamodules.core.sides import SIDES
from datamodules.decisions.records import FIELDS, show_names
from datamodules.decisions.rendering import NULL_ADVICE
from datamodules.decisions.rows import NOTHING, EncodedRows
from datamodules.decisions.tables.base import Table


@dataclass(frozen=True)
class TableChecks:
    rows: EncodedRows
    tables: Sequence[Table]
    splits: Sequence[str | None]
    """The split that each table was given for."""
    require_teacher: bool
    group_by: str | None

    def place(self, row: int) -> str:
        return f"{self.tables[self.rows.arrays['input'][row]].unit} {self.rows.arrays['line'][row]}"

    def where(self, row: int) -> str:
        return f"{self.tables[self.rows.arrays['input'][row]].path}: {self.place(row)}"

    def run(self, predicting: bool) -> None:
        """Raises a `DataError` for what is wrong, and logs what may be. When `predicting`, a plain path needs less."""
        with Problems() as problems:
            problems.add(*self._missing_columns(SIDES), *self._ambiguous_nulls())
            problems.add(*self._unfit_for_training(SIDES if predicting else (*SIDES, None)))
        self._warn_of_kept_fields()

    def before_training(self) -> None:
        """What a plain path must have for anything but predict."""
        if problems := self._missing_columns([None]) + self._unfit_for_training([None]):
            raise DataError(*problems)

    def _unfit_for_training(self, splits: Sequence[str | None]) -> list[str]:
        """The first row that lacks a teacher or a group, in each table that was given for one of these splits."""
        arrays, problems = self.rows.arrays, []
        edges = np.searchsorted(arrays["input"], np.arange(len(self.tables) + 1, dtype=np.int32))
        for split, start, end in zip(self.splits, edges, edges[1:], strict=False):
            if split not in splits:
                continue
            taught = arrays["first_teacher"][start:end] != NOTHING
            if not taught.all() and (taught.any() or (self.require_teacher and split in (None, "train"))):
                cause = f"{self.place(start + taught.argmax())} has" if taught.any() else "require_teacher needs"
                problems.append(f'{self.where(start + taught.argmin())}: has no "teacher_logits", which {cause}.')
            if self.group_by is not None and (missing := arrays["group"][start:end] == 0).any():
                problems.append(f"{self.where(start + missing.argmax())}: has no {self.group_by!r} to group by.")
        return problems

    def _missing_columns(self, splits: Sequence[str | None]) -> list[str]:
        """The columns that `columns` names and that a table given for one of these splits has in no record."""
        notes = self.rows.notes
        return [
            f"{table.path}: has no {column!r}, which columns names as its {field}. It has {show_names(header)}."
            + " To predict for rows with no target, pass path={'predict': ...}." * (field == "target")
            for table, split, found, header in zip(
                self.tables, self.splits, notes["columns"], notes["headers"], strict=True
            )
            if split in splits
            for field, column in table.parser.columns.items()
            if field in FIELDS and column is not None and not {column, field, "questions"} & {*found}
        ]

    def _ambiguous_nulls(self) -> list[str]:
        """A table export gives a question the same keys in every record, and nulls where a record had none."""
        criteria, nulls = self.rows.arrays["criteria"], self.rows.arrays["nulls"]
        if not nulls.any():
            return []
        order = np.lexsort((nulls, criteria))
        before, after = order[:-1], order[1:]
        differ = np.flatnonzero((criteria[before] == criteria[after]) & (nulls[before] != nulls[after]))
        row = int(after[differ[0]] if len(differ) else nulls.argmax())
        fact = f"{self.where(row)}: question {self.rows.text(self.rows.arrays['name'][row])!r} has a null criterion"
        if len(differ):
            return [f"{fact}, and {self.where(before[differ[0]])} has others for the same keys. {NULL_ADVICE}"]
        log.warning(
            "%s, which is read as an option with no description. If it is the padding of a table export, pass "
            "null_criteria='padding'; null_criteria='option' ends this warning.",
            printable(fact),
        )
        return []

    def _warn_of_kept_fields(self) -> None:
        parser, found = self.tables[0].parser, {name for names in self.rows.notes["columns"] for name in names}
        for name in parser.keep:
            if (name != "id" or name in parser.columns) and not {name, parser.column(name)} & found:
                log.warning("No record has %r, so predictions will not carry it.", parser.column(name))
