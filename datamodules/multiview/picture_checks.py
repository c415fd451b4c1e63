"""Checks a view's colour, depth and masks against its calibration, by their headers."""

import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamodules.core.errors import DataError, Problems, reading
from datamodules.media.codecs import JPEG, PNG, image_header
from datamodules.media.images import DepthFiles, MaskFiles, read_header
from datamodules.media.pixels import Header, checked_size
from datamodules.media.video_index import open_video, reading_video, video_header, video_index
from datamodules.multiview.checked import Names, Pictures
from datamodules.multiview.formats.files import depth_files

SHORT_HEADER_BYTES = 4096


def _names_or_pixels(where: Path, kind: str, content: Any) -> Any:
    """What a reader handed over, as a list of file names or as one array. It may be a tensor, or one array a frame."""
    if isinstance(content, np.ndarray) and content.ndim > 1:
        return content
    if isinstance(content, str | os.PathLike) or not isinstance(content, Iterable):
        raise DataError(f"{where}: {kind} must be one file name or one picture for each frame, not {content!r}.")
    frames = list(content)
    if all(frame is None or isinstance(frame, str | os.PathLike) for frame in frames):
        return frames
    with reading(where, f"{kind} of one size", TypeError):
        return np.stack(frames)


def _check_count(where: Path, kind: str, content: Any, count: int) -> None:
    if len(content) != count:
        raise DataError(f"{where}: has {count:,} poses, but {len(content):,} frames of {kind}.")


def check_colour(
    where: Path, folder: Path, images: Any, K: np.ndarray, calibrated: np.ndarray | None
) -> tuple[Pictures, np.ndarray]:
    """The colour pictures, and the size of each as the calibration sees it."""
    count = len(K)
    if not isinstance(images, str | os.PathLike):
        images = _names_or_pixels(where, "colour", images)
    if isinstance(images, np.ndarray):
        if images.ndim != 4 or images.shape[3] != 3 or images.dtype != np.uint8:
            raise DataError(f"{where}: images are {images.dtype} {images.shape}, where uint8 (N, H, W, 3) is needed.")
        _check_count(where, "colour", images, count)
        storage, content, files = "array", images, [str(where)]
        headers = [Header(checked_size(where, *images.shape[1:3]))]
    elif isinstance(images, str | os.PathLike):
        storage, content, files = "video", Names.encode([images]), [str(folder / images)]
        headers = [video_header(files[0])]
        _check_video_length(where, files[0], count)
    else:
        _check_count(where, "colour", images, count)
        storage, content = "files", Names.encode(images)
        files = [os.path.join(folder, name) for name in images]  # noqa: PTH118 (one call a frame)
        headers = _read_headers(files)

    stored = np.broadcast_to([header.size for header in headers], (count, 2))
    turned = np.broadcast_to([header.orientation > 4 for header in headers], count)
    upright_sizes = np.where(turned[:, None], stored[:, ::-1], stored)
    expected = _size_by_principal_point(K, stored) if calibrated is None else calibrated
    # Where the sides cannot tell, calibration tools see images as they are stored and videos as they are played.
    wrong_as_stored, wrong_upright = _swapped(expected, stored), _swapped(expected, upright_sizes)
    upright = not wrong_upright.any() and (storage == "video" or bool(wrong_as_stored.any()))
    if not upright and wrong_as_stored.any():
        frame = int(np.argmax(wrong_as_stored * (1 + wrong_upright)))  # best, one that is wrong either way
        raise DataError(
            f"{files[frame % len(files)]}: is {stored[frame, 0]} high and {stored[frame, 1]} wide, but {where} "
            f"calibrates it as {expected[frame, 0]:g} high and {expected[frame, 1]:g} wide. Were the images turned "
            "after the poses were solved? Turn them back."
        )
    sizes = upright_sizes if upright else stored
    height, width = sizes.max(0).tolist()
    return Pictures(storage, content, (height, width), bool((sizes != sizes[0]).any()), upright), sizes


def _swapped(sizes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Where one of two sizes is clearly portrait and the other clearly landscape."""
    ratios = np.stack([np.log(pair[..., 0] / pair[..., 1]) for pair in (sizes, others)])
    return (ratios.max(0) > 0.02) & (ratios.min(0) < -0.02)


def _size_by_principal_point(K: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """For intrinsics that state no size: the stored one, with its sides swapped where only that centres them."""
    doubled = 2 * K[:, [1, 0], 2] + 1
    fits, fits_swapped = (np.isclose(doubled, size, rtol=0.1).all(1) for size in (stored, stored[:, ::-1]))
    return np.where((fits_swapped & ~fits)[:, None], stored[:, ::-1], stored)


def _read_headers(files: Sequence[str]) -> list[Header]:
    """The header of each image. Most have the very bytes of an earlier one, and need not be parsed again."""
    headers: list[Header] = []
    known: _ShortHeader | None = None
    with Problems() as problems:
        for file in files:
            start = _start_of(file)
            if known is None or not known.is_at_start_of(start):
                known = _ShortHeader.parse(start)
            try:
                headers.append(known.header if known else read_header(file))
            except DataError as error:
                problems.add(*error.problems)
    return headers


def _start_of(file: str) -> bytes:
    try:
        with open(file, "rb", buffering=0) as stream:  # noqa: PTH123 (one call a frame)
            return stream.read(SHORT_HEADER_BYTES)
    except (OSError, ValueError):  # `read_header` names the cause
        return b""


class _ShortHeader(NamedTuple):
    """A PNG's or a JPEG's header, and the bytes that it was parsed from."""

    header: Header
    content: bytes

    @staticmethod
    def parse(start: bytes) -> "_ShortHeader | None":
        """None for another format, and for a header that is damaged or longer than `start`."""
        if not start.startswith((PNG, JPEG)):
            return None
        stream = io.BytesIO(start)
        try:
            return _ShortHeader(image_header("", stream), start[: stream.tell()])
        except DataError:
            return None

    def is_at_start_of(self, start: bytes) -> bool:
        """A PNG's header ends with the length and the type of its first block of pixels, and the length may differ."""
        return start.startswith(self.content[:-8]) and start.startswith(self.content[-4:], len(self.content) - 4)


def _check_video_length(where: Path, file: str, count: int) -> None:
    """Counts the frames, which means reading the whole file, only if its header does not declare `count`."""
    with reading_video(file):
        container, stream = open_video(file)
        with container:
            declared = stream.frames
    if declared != count and (found := video_index(file).count) != count:
        raise DataError(f"{file}: has {found:,} frames, but {where} gives {count:,}.")


def check_companion(
    where: Path, folder: Path, kind: str, content: Any, colour: Pictures, sizes: np.ndarray
) -> Pictures | None:
    """A view's "depth" or "masks". None if no frame has any."""
    if content is None:
        return None
    content = _names_or_pixels(where, kind, content)
    _check_count(where, kind, content, len(sizes))
    if isinstance(content, np.ndarray):
        if content.ndim != 3 or content.dtype.kind not in "biuf":
            raise DataError(f"{where}: {kind} is {content.dtype} {content.shape}, where numbers (N, h, w) are needed.")
        first, file, size = 0, where, checked_size(where, *content.shape[1:])
        pictures = Pictures("array", content, size, dtype=content.dtype.name)
    else:
        if (named := next((frame for frame, name in enumerate(content) if name is not None), None)) is None:
            return None
        track = depth_files(folder, content) if kind == "depth" else MaskFiles(folder, content)
        track.check()
        first, file, size = named, folder / content[named], track.size
        integers = isinstance(track, DepthFiles) and track.dtype.kind == "f" and not track.is_float
        dtype = "int32" if integers else track.dtype.name
        pictures = Pictures(
            "files", Names.encode(content), colour.size if colour.any_size else size, colour.any_size, dtype=dtype
        )
    if _swapped(np.array(size), sizes[first]):
        raise DataError(
            f"{file}: is {size[0]} high and {size[1]} wide, but its image is {sizes[first, 0]} high and "
            f"{sizes[first, 1]} wide. Turn one of them."
        )
    return pictures
