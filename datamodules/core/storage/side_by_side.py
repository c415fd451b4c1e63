"""Mapped files as one table of rows, so that one call can gather rows from any of them, and padding too."""

import ctypes
import math
import mmap
import os
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from datamodules.core.errors import reading
from datamodules.core.source import offsets_of
from datamodules.core.storage.leases import IS_POSIX
from datamodules.core.storage.mapped import Mapped, libc, read_only_tensor
from datamodules.tensors.buffers import empty_array

MAP_FIXED = 0x10  # on Linux and macOS alike; Python's mmap module does not name it
HUGE_PAGE = 2 << 20
SHARED_COPY_BYTES = 1 << 19  # from this size on, torch copies on all the cores that the calling thread may use


class SideBySide:
    """The rows of `files`, each of `row_shape`, at numbered places.

    The files are mapped into one range of addresses. A mapping must start on a page, so there is a gap after each.
    Where that cannot be done, as on Windows or for files of different types, rows are gathered file by file.

    Attributes:
        starts: The place of each file's first row.
        zeros: The place of a row of zeros.
        dtype: The type of the rows that `take` gives.
    """

    def __init__(self, files: Sequence[Mapped], row_shape: tuple[int, ...]) -> None:
        arrays = [file.array for file in files]  # once, since each look checks the file's size
        self.row_shape, self._arrays = row_shape, [array.reshape(-1, *row_shape) for array in arrays]
        self.dtype = np.result_type(*{array.dtype for array in self._arrays}).newbyteorder("=")
        row_bytes, header = math.prod(row_shape) * self.dtype.itemsize, files[0].offset
        aligned = math.lcm(row_bytes, mmap.PAGESIZE) // row_bytes  # so many rows fill whole pages
        needed = np.array([len(array) for array in self._arrays]) + math.ceil(header / row_bytes)
        places = offsets_of(needed + -needed % aligned)
        self.starts, self.zeros = places[:-1], int(places[-1])
        self._table: np.ndarray | None = None
        forms = {(file.offset, x.dtype, x.flags.c_contiguous) for file, x in zip(files, arrays, strict=True)}
        if IS_POSIX and forms == {(header, self.dtype, True)}:
            content = _map_files(files, (places * row_bytes).tolist(), header + (self.zeros + 1) * row_bytes)
            self._table = content[header:].view(self.dtype).reshape(-1, *row_shape)
            # Torch shares out rows among its threads only if a row has few values, so it is given wide integers.
            self._word = np.dtype(f"i{math.gcd(row_bytes, header, 8)}")
            self._words = read_only_tensor(content[header:].reshape(-1, row_bytes).view(self._word))

    def take(self, places: np.ndarray, room: int = 0) -> np.ndarray:
        """A copy of the rows at `places`. The caller checks that their files have not been cut.

        `room` is as in `empty_array`.
        """
        out = empty_array((len(places), *self.row_shape), self.dtype, room)
        if self._table is None:
            self._take_file_by_file(places, out)
        elif out.nbytes < SHARED_COPY_BYTES:
            self._table.take(places, 0, out, "clip")  # "clip" needs no buffer
        else:
            words = np.ndarray((len(places), self._words.shape[1]), self._word, out)
            torch.index_select(self._words, 0, torch.from_numpy(places), out=torch.from_numpy(words))
        return out

    def _take_file_by_file(self, places: np.ndarray, out: np.ndarray) -> None:
        numbers = np.where(places == self.zeros, -1, self.starts.searchsorted(places, "right") - 1)
        for number in np.unique(numbers).tolist():
            chosen = numbers == number
            out[chosen] = 0 if number < 0 else self._arrays[number][places[chosen] - self.starts[number]]


def _map_files(files: Sequence[Mapped], edges: list[int], size: int) -> np.ndarray:
    """`size` zero bytes with each file mapped over them, from one edge to the next. Freeing the array unmaps them all.

    A mapping also covers the gap after its file, which must never be read. Left as it was, each gap would count against
    the system's limit on mappings.
    """
    reserved = np.frombuffer(mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
    content = reserved[-reserved.ctypes.data % HUGE_PAGE :][:size]  # so that huge pages can map the first file
    for mapped, (start, stop) in zip(files, pairwise(edges), strict=True):
        address, length = content.ctypes.data + start, stop - start
        with reading(mapped.file, "one of many mapped files"), mapped.file.open("rb") as stream:
            if libc().mmap(address, length, mmap.PROT_READ, mmap.MAP_SHARED | MAP_FIXED, stream.fileno(), 0) != address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        mapped.check()
    return content
