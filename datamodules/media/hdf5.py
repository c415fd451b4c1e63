"""HDF5 files: opening them, arrays whose declared size is checked first, and tracks of frames."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import cv2
import h5py
import numpy as np
from numpy.typing import DTypeLike

from datamodules.core.errors import DataError, reading
from datamodules.core.storage.mapped import MAX_ARRAY_BYTES
from datamodules.media.codecs import as_depth
from datamodules.media.images import MAX_IMAGE_BYTES, EncodedImages, image_header
from datamodules.media.pixels import Size, checked_size, turn
from datamodules.media.track import Track

_FAILURES = KeyError, RuntimeError, TypeError, IndexError


@contextmanager
def open_hdf5(file: str | Path, what: str = "an HDF5 file") -> Iterator[h5py.File]:
    """The file, for reading. A failure to read it, here or in the block, becomes a `DataError`."""
    with reading(file, what, *_FAILURES), _open(file) as content:
        yield content


def _open(file: str | Path) -> h5py.File:
    """Takes no lock, which many shared file systems refuse.

    HDF5 opens a file that this process has open already only with the same locking flags, so the others are tried too.
    """
    for locking in (False, None, True):
        with suppress(OSError):
            return h5py.File(file, "r", locking=locking)
    return h5py.File(file, "r", locking="best-effort")


def _where(dataset: h5py.Dataset) -> str:
    return f"{dataset.file.filename}: {dataset.name}"


def _check_written(dataset: h5py.Dataset) -> None:
    """A dataset can declare any shape without storing a value, and then reads as zeros."""
    if dataset.is_virtual or dataset.external or not dataset.size:
        return
    if dataset.chunks is None:
        written = dataset.id.get_storage_size() > 0
    else:
        chunks = math.prod(-(-length // chunk) for length, chunk in zip(dataset.shape, dataset.chunks, strict=True))
        written = dataset.id.get_num_chunks() >= chunks
    if not written:
        raise DataError(f"{_where(dataset)}: declares shape {dataset.shape}, but not all of it was written.")


def read_dataset(dataset: h5py.Dataset, most_bytes: int = MAX_ARRAY_BYTES) -> np.ndarray:
    """A whole dataset. One that declares more than the file holds, or than `most_bytes`, is refused unread."""
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
        raise DataError(f"{_where(dataset)}: is not an array.")
    size = math.prod(dataset.shape) * dataset.dtype.itemsize
    if size > most_bytes:
        raise DataError(
            f"{_where(dataset)}: declares shape {dataset.shape}, which needs {size:,} bytes. The limit is "
            f"{most_bytes:,}."
        )
    if size > 1 << 20:  # recorders leave small arrays unwritten where they mean zeros
        _check_written(dataset)
    return np.asarray(dataset[()])


def _read_rows(file: str, name: str, rows: Sequence[int]) -> Iterator[np.ndarray]:
    with open_hdf5(file) as content:
        dataset = content[name]
        step = _rows_a_chunk(dataset)
        for _, group in groupby(rows, lambda row: row // step):
            together = list(group)
            with reading(f"{file}: {name}: frame {together[0]:,}", "HDF5 data", *_FAILURES):
                values = dataset[together[0] : together[-1] + 1]
            if len(values) <= together[-1] - together[0]:
                raise DataError(f"{file}: {name}: has no frame {together[-1]:,}.")
            yield from (values[row - together[0]] for row in together)


def _rows_a_chunk(dataset: h5py.Dataset) -> int:
    """How many rows are decompressed to read one."""
    return dataset.chunks[0] if dataset.compression else 1


def _orientation(flip_vertical: bool, flip_horizontal: bool) -> int:
    return [[1, 2], [4, 3]][flip_vertical][flip_horizontal]


class Hdf5Track(Track):
    """Frames that are the rows of a dataset. A subclass defines `decode`.

    Args:
        file: The HDF5 file.
        name: The dataset in it.
        count: The number of frames.
        size: Their size.
        first: The row that holds frame 0.
        dtype: uint8 for colour, and uint16 or float32 for depth.
        flip_vertical: Whether the pictures are stored bottom row first.
        flip_horizontal: Whether they are stored mirrored.
        swap_red_blue: Whether they are stored as BGR.
    """

    def __init__(
        self,
        file: str | Path,
        name: str,
        count: int,
        size: Size,
        *,
        first: int = 0,
        dtype: DTypeLike = np.uint8,
        flip_vertical: bool = False,
        flip_horizontal: bool = False,
        swap_red_blue: bool = False,
    ) -> None:
        self.file, self.name, self.count, self.first = os.fspath(file), name, count, first
        self.size, self.dtype = checked_size(f"{file}: {name}", *size), np.dtype(dtype)
        self.channels = 3 if self.dtype == np.uint8 else 1
        self.orientation, self.swap_red_blue = _orientation(flip_vertical, flip_horizontal), swap_red_blue

    def files(self) -> list[str]:
        return [self.file]

    def settings(self) -> Any:
        return [self.name, self.first, self.orientation, self.swap_red_blue]

    def _rows(self, frames: Sequence[int]) -> Iterator[np.ndarray]:
        return _read_rows(self.file, self.name, [self.first + frame for frame in frames])


class Hdf5Frames(Hdf5Track):
    """Frames stored as an array: `(T, H, W, 3)` uint8, or depth as `(T, H, W)` or `(T, H, W, 1)`."""

    @cached_property
    def _rows_a_chunk(self) -> int:
        with open_hdf5(self.file) as content:
            return _rows_a_chunk(content[self.name])

    def decoded_together(self, frame: int) -> range:
        start = frame - (self.first + frame) % self._rows_a_chunk
        return range(max(start, 0), min(start + self._rows_a_chunk, self.count))

    def decode(self, frames: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        for picture in self._rows(frames):
            if self.channels == 1:
                picture = as_depth(f"{self.file}: {self.name}", picture)
            elif self.swap_red_blue:
                picture = cv2.cvtColor(picture, cv2.COLOR_BGR2RGB)
            yield turn(picture, self.orientation)


class Hdf5Images(Hdf5Track, EncodedImages):
    """One JPEG or PNG a row, of its own length or padded with zeros."""

    def where(self, frame: int) -> str:
        return f"{self.file}: {self.name}: frame {self.first + frame:,}"

    def encoded(self, frames: Sequence[int]) -> Iterator[bytes]:
        return map(bytes, self._rows(frames))

    def decode(self, frames: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        return (turn(picture, self.orientation) for picture in super().decode(frames, size))


def hdf5_track(
    dataset: h5py.Dataset, count: int | None = None, *, first: int = 0, **options: Any
) -> Hdf5Frames | Hdf5Images:
    """Checks an open dataset, and returns the track of `count` of its rows from `first`, or of all the rest.

    `options` are `flip_vertical`, `flip_horizontal` and `swap_red_blue`.
    """
    where = _where(dataset)
    if not isinstance(dataset, h5py.Dataset) or not dataset.shape or not dataset.size:
        raise DataError(f"{where}: holds no frames.")
    shape, dtype = dataset.shape, dataset.dtype
    count = shape[0] - first if count is None else count
    if first + count > shape[0]:
        raise DataError(f"{where}: has {shape[0]:,} frames, where {first + count:,} are needed.")
    _check_written(dataset)
    place = dataset.file.filename, dataset.name, count
    padded = len(shape) == 2 and dtype == np.uint8
    if (padded or (len(shape) == 1 and dtype.kind in "OSV")) and math.prod(shape[1:]) <= MAX_IMAGE_BYTES:
        (image,) = _read_rows(dataset.file.filename, dataset.name, [first])
        size = image_header(f"{where}: frame {first:,}", io.BytesIO(bytes(image))).size
        return Hdf5Images(*place, size, first=first, **options)
    if len(shape) == 4 and shape[3] == 3 and dtype == np.uint8:
        return Hdf5Frames(*place, shape[1:3], first=first, **options)
    if len(shape) >= 3 and shape[3:] in ((), (1,)) and dtype.kind in "fiu" and dtype.itemsize > 1:
        depth = np.uint16 if (dtype.kind, dtype.itemsize) == ("u", 2) else np.float32
        return Hdf5Frames(*place, shape[1:3], first=first, dtype=depth, **options)
    raise DataError(
        f"{where}: has shape {shape} and type {dtype}, not (T, H, W, 3) uint8, (T, H, W) depth or one JPEG a row."
    )
