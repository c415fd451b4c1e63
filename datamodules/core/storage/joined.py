"""The rows of many mapped files, numbered as if they were one."""

import time
from collections.abc import Sequence

import numpy as np

from datamodules.core.storage.mapped import Mapped
from datamodules.core.storage.side_by_side import SideBySide

BLOCKS_PER_FILE = 64
ALWAYS_CHECKED_FILES = 16
CHECKING_SHARE = 0.02


class JoinedRows:
    """Rows numbered over `files` in order. A row's place in their table is its number plus the gaps before it."""

    def __init__(self, files: Sequence[Mapped]) -> None:
        self.files, self._next_check = files, 0.0
        self._table = SideBySide(files, files[0].array.shape[1:])
        counts = np.array([len(file.array) for file in files])
        self._ends = counts.cumsum()
        self._gaps_before = self._table.starts - (self._ends - counts)

        # A search for each row's file would cost more than reading the row, so most are looked up by their block.
        # A block of rows that spans two files has -1.
        self._block_bits = (int(self._ends[-1]) // (BLOCKS_PER_FILE * len(files))).bit_length()
        starts = np.arange(0, self._ends[-1], 1 << self._block_bits)
        last_rows = np.append(starts[1:], self._ends[-1]) - 1
        first, last = self._search(starts), self._search(last_rows)
        self._gaps_of_block = np.where(first == last, first, -1)

    def _search(self, rows: np.ndarray) -> np.ndarray:
        """The gaps before each row."""
        return self._gaps_before[np.searchsorted(self._ends, rows, "right")]

    def check(self) -> None:
        """Raises a `DataError` if any file has changed."""
        for file in self.files:
            file.check()

    def _check_if_due(self) -> None:
        """Touching a file that has been cut would kill the process. Many files are checked as often as is cheap."""
        if len(self.files) <= ALWAYS_CHECKED_FILES or time.monotonic() >= self._next_check:
            start = time.monotonic()
            self.check()
            self._next_check = start + (time.monotonic() - start) / CHECKING_SHARE

    def take(self, rows: np.ndarray) -> np.ndarray:
        """A copy of the given rows."""
        self._check_if_due()
        places = np.ascontiguousarray(rows, np.int64)
        if len(self.files) > 1:
            gaps = self._gaps_of_block.take(places >> self._block_bits)
            unknown = np.flatnonzero(gaps < 0)
            gaps[unknown] = self._search(places[unknown])
            places = np.add(gaps, places, out=gaps)
        return self._table.take(places)
