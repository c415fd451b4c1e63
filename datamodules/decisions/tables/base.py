"""What every reader gives, and how it finds the columns that are wanted."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datamodules.core.errors import DataError, reading
from datamodules.decisions.records import RecordParser, missing_state

MAX_RECORD = 1 << 24  # characters

Entry = tuple[int, str | dict[str, Any] | ValueError, int]
"""The number of a line or a row, from 1; its record, its JSON text or its fault; and about its size."""


@dataclass
class Table:
    """The records of one input. `path` names it in messages."""

    path: Path
    parser: RecordParser
    group_by: str | None = None

    def __post_init__(self) -> None:
        self.wanted = self.parser.wanted(*filter(None, [self.group_by]))
        self.header: list[str] | None = None
        """Every column, once reading has begun, if the format lists them."""

    @property
    def unit(self) -> str:
        """What the number of an entry counts."""
        return "row"

    @property
    def size(self) -> int:
        """About how many bytes there are to read."""
        with reading(self.path, "a file"):
            return self.path.stat().st_size

    def entries(self, report: Callable[[int], object]) -> Iterator[Entry]:
        """The records in order. Now and then it calls `report` with the bytes of `size` that are done."""
        raise NotImplementedError

    def has_state(self, header: Sequence[str]) -> bool:
        return not {_folded(self.parser.column("state") or "state"), "state"}.isdisjoint(map(_folded, header))

    def find_columns(self, header: Sequence[str]) -> dict[str, int]:
        """The place of each wanted column that is present, by its exact name or else in any letter case."""
        self.header = list(header)
        if not self.has_state(header):
            raise DataError(f"{self.path}: {missing_state(self.parser.column('state'), self.header)}")
        found = {}
        for name in self.wanted:
            places = [place for place, other in enumerate(header) if other == name]
            places = places or [
                place
                for place, other in enumerate(header)
                if _folded(other) == _folded(name) and other not in self.wanted
            ]
            if len(places) > 1:
                raise DataError(f"{self.path}: has {len(places)} columns named {name!r}. Rename all but one.")
            if places:
                found[name] = places[0]
        return found


def _folded(name: str) -> str:
    return name.strip().casefold()
