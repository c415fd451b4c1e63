"""The rows of many mapped files as one table, from which one call gathers rows of any of them."""

import ctypes
import math
import mmap
import os
import time
from collections.abc import Sequence

import numpy as np
import torch

from datamodules.core.errors import reading
from datamodules.core.storage.leases import IS_POSIX
from datamodules.core.storage.mapped import Mapped, libc, read_only_tensor
from datamodules.tensors.buffers import empty_array

MAP_FIXED = 0x10  # on Linux and macOS alike; Python's mmap module does not name it
BLOCKS_PER_FILE = 64
ALWAYS_CHECKED_FILES = 16
CHECKING_SHARE = 0.02


class JoinedRows:
    """Rows of bytes, numbered over `files` in order. Each file is a `(rows, width)` uint8 array from its first byte.

    The files are mapped side by side into one range of addresses. A mapping must start on a page, so there is a
    gap after each file, and a row's place in the range is its number plus the gaps before it.
    """

    def __init__(self, files: Sequence[Mapped]) -> None:
        self.files, self._next_check = files, 0.0
        shapes = [file.array.shape for file in files]
        counts, self._width = np.array([shape[0] for shape in shapes]), shapes[0][1]
        self._ends = counts.cumsum()
        if len(files) == 1:
            self._table = read_only_tensor(files[0].array)
            return
        if not IS_POSIX:
            return
        aligned = math.lcm(self._width, mmap.PAGESIZE) // self._width  # so many rows fill whole pages
        gaps = -counts % aligned
        self._gaps_before = gaps.cumsum() - gaps
        self._table = read_only_tensor(self._map_side_by_side(counts + gaps)[: self._ends[-1] + self._gaps_before[-1]])

        # A search for each row's file would cost more than reading the row, so most are looked up by their block.
        self._block_bits = (int(self._ends[-1]) // (BLOCKS_PER_FILE * len(files))).bit_length()
        starts = np.arange(0, self._ends[-1], 1 << self._block_bits)
        last_rows = np.append(starts[1:], self._ends[-1]) - 1
        first, last = self._search(starts), self._search(last_rows)
        self._gaps_of_block = np.where(first == last, first, -1)

    def _map_side_by_side(self, room: np.ndarray) -> np.ndarray:
        """Reserves `room` rows for each file, and maps it over them. Freeing the array unmaps them all."""
        sizes = (room * self._width).tolist()
        reserved = np.frombuffer(mmap.mmap(-1, sum(sizes), mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
        address = reserved.ctypes.data
        for mapped, size in zip(self.files, sizes, strict=True):
            with reading(mapped.file, "one of many mapped files"), mapped.file.open("rb") as stream:
                flags = mmap.MAP_SHARED | MAP_FIXED
                if libc().mmap(address, size, mmap.PROT_READ, flags, stream.fileno(), 0) != address:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            address += size
        self.check()
        return reserved.reshape(-1, self._width)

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
        if len(self.files) > 1 and not IS_POSIX:
            return self._take_file_by_file(places)
        if len(self.files) > 1:
            gaps = self._gaps_of_block.take(places >> self._block_bits)
            unknown = np.flatnonzero(gaps < 0)
            gaps[unknown] = self._search(places[unknown])
            places = np.add(gaps, places, out=gaps)
        out = empty_array((len(places), self._width), np.uint8)
        torch.index_select(self._table, 0, torch.from_numpy(places), out=torch.from_numpy(out))  # faster than NumPy
        return out

    def _take_file_by_file(self, rows: np.ndarray) -> np.ndarray:
        """Windows cannot map files side by side."""
        out, numbers = empty_array((len(rows), self._width), np.uint8), np.searchsorted(self._ends, rows, "right")
        for number in np.unique(numbers):
            table, chosen = self.files[number].array, numbers == number
            out[chosen] = table[rows[chosen] - (self._ends[number] - len(table))]
        return out
