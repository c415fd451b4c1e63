"""Tracks with one image a frame: colour, depth and masks."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import DTypeLike

from datamodules.core.errors import DataError, Problems, reading
from datamodules.core.storage.mapped import load_npy, load_npz, map_npy
from datamodules.media.codecs import as_depth, decode_colour, decode_values, image_header
from datamodules.media.pixels import MAX_PIXELS, Header, Size, checked_size
from datamodules.media.track import Track

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
MAX_IMAGE_BYTES = 4 * MAX_PIXELS


def read_header(file: str | Path) -> Header:
    """The size and the orientation of an image, or of the array in an `.npy` or `.npz` file."""
    file = Path(file)
    if file.suffix.lower() in (".npy", ".npz"):
        shape = (map_npy(file).array if file.suffix.lower() == ".npy" else _read_values(str(file))).shape
        if len(shape) not in (2, 3):
            raise DataError(f"{file}: has shape {shape}, which is not that of a picture.")
        return Header(checked_size(file, *shape[:2]))
    with reading(file, "an image"), file.open("rb") as stream:
        return image_header(file, stream)


def _read_bytes(file: str) -> bytes:
    with reading(file, "an image"), open(file, "rb", buffering=0) as stream:  # noqa: PTH123 (this runs for every frame)
        if (size := os.fstat(stream.fileno()).st_size) > MAX_IMAGE_BYTES:
            raise DataError(f"{file}: has {size:,} bytes. The limit for an image is {MAX_IMAGE_BYTES:,}.")
        return stream.read(size)


def _read_values(file: str) -> np.ndarray:
    if file.lower().endswith(".npy"):
        return load_npy(Path(file))
    if file.lower().endswith(".npz"):
        return load_npz(Path(file), "depth", most_bytes=MAX_IMAGE_BYTES)[0]
    return decode_values(file, _read_bytes(file))


def _check_same_size(where: object, found: Size, expected: Size) -> None:
    if found != expected:
        raise DataError(f"{where}: has size {found}, but its sequence has {expected}.")


class _Files(Track):
    """One file a frame, or None for a frame that has none."""

    upright = False

    def __init__(self, folder: Path, names: Sequence[str | Path | None], size: Size | None, any_size: bool) -> None:
        self.folder, self.names, self.count, self.any_size = os.fspath(folder), names, len(names), any_size
        if size is None:
            headers = self.headers() if any_size else [self.header]
            heights, widths = zip(*(x.upright_size if self.upright else x.size for x in headers), strict=True)
            size = max(heights), max(widths)
        self.size = checked_size(folder, *size)

    @cached_property
    def header(self) -> Header:
        """The header of the first file."""
        for file in self.files():
            return read_header(file)
        raise DataError(f"{self.folder}: holds no frames.")

    def headers(self) -> list[Header]:
        """The header of every file."""
        headers = []
        with Problems() as problems:
            for file in self.files():
                with problems.collect():
                    headers.append(read_header(file))
        return headers

    def files(self) -> Iterator[str]:
        return (self._path(name) for name in self.names if name is not None)

    def settings(self) -> Any:
        return [self.any_size, [frame for frame, name in enumerate(self.names) if name is None]]

    def decode(self, frames: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        for frame in frames:
            if (name := self.names[frame]) is None:
                yield self._absent(size)
                continue
            file = self._path(name)
            picture, full_size = self._load(file, size)
            if not self.any_size:
                _check_same_size(file, full_size, self.size)
            yield picture

    def _path(self, name: str | Path) -> str:
        return os.path.join(self.folder, name)  # noqa: PTH118 (pathlib is ten times slower)

    def _load(self, file: str, size: Size) -> tuple[np.ndarray, Size]:
        """The picture, and its size in the file."""
        raise NotImplementedError

    def _absent(self, size: Size) -> np.ndarray:
        return np.zeros(size, self.dtype)


class ImageFiles(_Files):
    """One colour image a frame.

    Args:
        folder: Where `names` start from, unless they are absolute.
        names: The file of each frame.
        size: The frames' size, if it is known. No file is opened then.
        any_size: Whether frames may differ in size. The track's own size is then the largest, unless given.
        upright: Whether to turn each picture as its EXIF flag says.
        on_white: Whether to lay transparent pictures over white, rather than drop the transparency.
    """

    def __init__(
        self,
        folder: Path,
        names: Sequence[str | Path],
        *,
        size: Size | None = None,
        any_size: bool = False,
        upright: bool = False,
        on_white: bool = False,
    ) -> None:
        self.upright, self.on_white = upright, on_white
        super().__init__(folder, names, size, any_size)

    def settings(self) -> Any:
        return [self.any_size, self.upright, self.on_white]

    def _load(self, file: str, size: Size) -> tuple[np.ndarray, Size]:
        return decode_colour(file, _read_bytes(file), size, upright=self.upright, on_white=self.on_white)


class DepthFiles(_Files):
    """One image, EXR, `.npy` or `.npz` a frame, or None where a frame has no depth. Unusable values become 0.

    `dtype` is that of the first file's values, which is read unless this is given. `is_float` says whether they are
    floats, and so by convention metres. The other arguments are those of `ImageFiles`.
    """

    channels = 1

    def __init__(
        self,
        folder: Path,
        names: Sequence[str | Path | None],
        *,
        size: Size | None = None,
        dtype: DTypeLike | None = None,
        any_size: bool = False,
    ) -> None:
        super().__init__(folder, names, size, any_size)
        stored = np.dtype(self._first_dtype() if dtype is None else dtype)
        self.is_float = stored.kind == "f"
        self.dtype = np.dtype(np.uint16 if (stored.kind, stored.itemsize) == ("u", 2) else np.float32)

    def _first_dtype(self) -> np.dtype:
        first = next(self.files())
        values = _read_values(first)
        as_depth(first, values)
        return values.dtype

    def settings(self) -> Any:
        return [super().settings(), self.is_float]

    def _load(self, file: str, size: Size) -> tuple[np.ndarray, Size]:
        values = _read_values(file)
        depth = as_depth(file, values)
        if depth.dtype != self.dtype or (values.dtype.kind == "f") != self.is_float:
            raise DataError(f"{file}: holds {values.dtype} depth, but the first frame of its sequence does not.")
        if depth.dtype == np.uint16:
            depth = cv2.threshold(depth, 65534, 0, cv2.THRESH_TOZERO_INV)[1]  # a saturated sensor saw nothing
        return depth, depth.shape[:2]


class MaskFiles(_Files):
    """One image or `.npy` a frame, as 0 where it is black or transparent and 1 elsewhere. None is all 1.

    The arguments are those of `ImageFiles`.
    """

    channels = 1

    def __init__(
        self, folder: Path, names: Sequence[str | Path | None], *, size: Size | None = None, any_size: bool = False
    ) -> None:
        super().__init__(folder, names, size, any_size)

    def _load(self, file: str, size: Size) -> tuple[np.ndarray, Size]:
        values = _read_values(file)
        if values.ndim not in (2, 3) or not values.size or values.dtype.kind not in "biuf":
            raise DataError(f"{file}: has shape {values.shape} and type {values.dtype}, which no mask has.")
        # JPEG leaves small values around every edge.
        valid: Any = values > (127 if file.lower().endswith((".jpg", ".jpeg")) else 0)
        if valid.ndim == 3:
            valid = valid[..., :3].any(2) & valid[..., 3:].all(2)
        return np.ascontiguousarray(valid).view(np.uint8), valid.shape[:2]

    def _absent(self, size: Size) -> np.ndarray:
        return np.ones(size, np.uint8)


class EncodedImages(Track):
    """Image files that lie inside another file. A subclass defines `encoded`, `where`, `files` and `settings`.

    Args:
        count: The number of frames.
        size: Their size. If it is not given, the header of the first is read.
        dtype: uint8 for colour, and uint16 or float32 for depth.
        swap_red_blue: Whether the images were written with those two channels exchanged.
    """

    def __init__(
        self, count: int, size: Size | None = None, *, dtype: DTypeLike = np.uint8, swap_red_blue: bool = False
    ) -> None:
        self.count, self.dtype, self.swap_red_blue = count, np.dtype(dtype), swap_red_blue
        self.channels = 3 if self.dtype == np.uint8 else 1
        if size is None:
            (first,) = self.encoded([0])
            size = image_header(self.where(0), io.BytesIO(first)).size
        self.size = checked_size(self.where(0), *size)

    def encoded(self, frames: Sequence[int]) -> Iterable[bytes]:
        """The content of each chosen frame's image."""
        raise NotImplementedError

    def where(self, frame: int) -> str:
        """The file and the place in it, for messages."""
        raise NotImplementedError

    def decode(self, frames: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        for where, content in zip(map(self.where, frames), self.encoded(frames), strict=True):
            if self.channels == 3:
                picture, full_size = decode_colour(where, content, size)
            else:
                picture = as_depth(where, decode_values(where, content))
                full_size = picture.shape[:2]
                if not np.can_cast(picture.dtype, self.dtype):
                    raise DataError(f"{where}: holds {picture.dtype} depth, but its sequence holds {self.dtype}.")
            _check_same_size(where, full_size, self.size)
            yield (
                cv2.cvtColor(picture, cv2.COLOR_BGR2RGB)
                if self.swap_red_blue
                else picture.astype(self.dtype, copy=False)
            )
