"""Images held in a column of a Parquet file."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import accumulate
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from datamodules.core.errors import DataError, reading
from datamodules.core.storage.digests import stamp
from datamodules.media.images import EncodedImages
from datamodules.media.pixels import Size
from datamodules.media.recent import Recent

_row_groups: Recent[pa.ChunkedArray] = Recent(1 << 30, attrgetter("nbytes"))
"""Parquet is read a row group at a time, so the last ones are kept, still encoded."""


@lru_cache(1 << 14)
def _first_rows(file: str, version: tuple[int, ...]) -> list[int]:
    """Where each row group starts, followed by the number of rows."""
    with Path(file).open("rb") as stream:
        metadata = pq.read_metadata(stream)
    return [0, *accumulate(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))]


def _read_row_group(file: str, column: str, group: int) -> pa.ChunkedArray:
    with Path(file).open("rb") as stream:
        return pq.ParquetFile(stream).read_row_group(group, [column], use_threads=False).column(column)


class ParquetImages(EncodedImages):
    """A column of image files: plain binary, or a struct of `bytes` and `path` as Hugging Face writes it.

    Args:
        file: The Parquet file.
        column: The column's name.
        count: The number of frames.
        first: The row of the file that holds frame 0.
        size: The frames' size, if it is known. The file is not opened then.
        dtype: uint8 for colour, and uint16 or float32 for depth.
    """

    def __init__(
        self,
        file: str | Path,
        column: str,
        count: int,
        *,
        first: int = 0,
        size: Size | None = None,
        dtype: DTypeLike = np.uint8,
    ) -> None:
        self.file, self.column, self.first = os.fspath(file), column, first
        super().__init__(count, size, dtype=dtype)

    def files(self) -> list[str]:
        return [self.file]

    def settings(self) -> Any:
        return [self.column, self.first]

    def where(self, frame: int) -> str:
        return f"{self.file}: {self.column}: row {self.first + frame:,}"

    def decoded_together(self, frame: int) -> range:
        """Once row groups have to be read again and again, it pays to cache all the frames of one at a time."""
        if _row_groups.has_overflowed:
            with suppress(OSError, pa.ArrowException, IndexError):  # `encoded` reports it
                starts = _first_rows(self.file, tuple(stamp(self.file)))
                group = bisect_right(starts, self.first + frame) - 1
                return range(max(starts[group] - self.first, 0), min(starts[group + 1] - self.first, self.count))
        return super().decoded_together(frame)

    def encoded(self, frames: Sequence[int]) -> Iterator[bytes]:
        for frame in frames:
            with reading(self.where(frame), "Parquet", pa.ArrowException, KeyError):
                value = self._value(self.first + frame)
            content = value.get("bytes") if isinstance(value, dict) else value
            if not isinstance(content, bytes):
                raise DataError(f"{self.where(frame)}: holds no image. Its bytes must be embedded in the file.")
            yield content

    def _value(self, row: int) -> Any:
        version = tuple(stamp(self.file))
        starts = _first_rows(self.file, version)
        if row >= starts[-1]:
            raise DataError(f"{self.file}: has {starts[-1]:,} rows, where {self.first + self.count:,} are needed.")
        group = bisect_right(starts, row) - 1
        read = partial(_read_row_group, self.file, self.column, group)
        return _row_groups.get((self.file, version, self.column, group), read)[row - starts[group]].as_py()
