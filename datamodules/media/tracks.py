"""Sequences of frames as they lie on disk, and their decoders."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from datamodules.core.errors import DataError, reading

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")

Size = tuple[int, int]


class Track:
    """`count` frames of one `size` (H, W): colour as uint8 (H, W, 3) in BGR order, or depth as (H, W)."""

    count: int
    size: Size
    channels = 3
    dtype: np.dtype = np.dtype(np.uint8)

    def files(self) -> Iterator[str | Path]:
        """Every file that the frames depend on."""
        raise NotImplementedError

    def decode(self, frames: Sequence[int]) -> Iterator[np.ndarray]:
        """The chosen frames, which ascend. No other frame is decoded if the format allows that."""
        raise NotImplementedError


def read_image(file: str | Path) -> np.ndarray:
    """The pixels as stored: any depth, any channels, and no turning by EXIF, which cameras do not follow."""
    with reading(file, "an image", cv2.error):
        content = np.fromfile(file, np.uint8)
        image = cv2.imdecode(content, cv2.IMREAD_UNCHANGED) if len(content) else None
    if image is None:
        raise DataError(f"{file}: cannot be read as an image. It is empty, cut short or of an unknown format.")
    return image


def check_size(file: str | Path, image: np.ndarray, size: Size) -> np.ndarray:
    if image.shape[:2] != size:
        raise DataError(f"{file}: has size {image.shape[:2]}, but the first frame of its sequence has {size}.")
    return image


class ImageFiles(Track):
    """One colour image a frame. Transparency is dropped, or with `on_white` laid over white."""

    def __init__(self, folder: Path, names: Sequence[str], on_white: bool = False) -> None:
        self.folder, self.names, self.on_white, self.count = str(folder), names, on_white, len(names)
        first = self._file(0)
        with reading(first, "an image", Image.DecompressionBombError), Image.open(first) as header:
            self.size = header.height, header.width

    def _file(self, frame: int) -> str:
        return os.path.join(self.folder, self.names[frame])  # noqa: PTH118 (pathlib is ten times slower)

    def files(self) -> Iterator[str | Path]:
        return map(self._file, range(self.count))

    def decode(self, frames: Sequence[int]) -> Iterator[np.ndarray]:
        for file in map(self._file, frames):
            image = check_size(file, read_image(file), self.size)
            if image.dtype == np.uint16:
                image = (image >> 8).astype(np.uint8)
            if image.dtype != np.uint8:
                raise DataError(f"{file}: has {image.dtype} pixels. Colour must have 8 or 16 bits a channel.")
            if image.ndim == 2:
                image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
            elif image.shape[2] == 4 and self.on_white:
                image = (255.5 - (255 - image[..., :3]) * (image[..., 3:] / np.float32(255))).astype(np.uint8)
            yield image[..., :3]


class Video(Track):
    """The frames of one video file."""

    NEAR = 8  # frames; stepping over so few is cheaper than seeking

    def __init__(self, file: Path) -> None:
        self.file = file
        video = self._open()
        self.count = int(video.get(cv2.CAP_PROP_FRAME_COUNT))
        self.size = int(video.get(cv2.CAP_PROP_FRAME_HEIGHT)), int(video.get(cv2.CAP_PROP_FRAME_WIDTH))

    def _open(self) -> "cv2.VideoCapture":
        video = cv2.VideoCapture(str(self.file), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        if not video.isOpened():
            raise DataError(f"{self.file}: cannot be read as a video. It is missing, cut short or of an unknown codec.")
        return video

    def files(self) -> Iterator[str | Path]:
        yield self.file

    def decode(self, frames: Sequence[int]) -> Iterator[np.ndarray]:
        video, at = self._open(), 0
        for frame in frames:
            if 0 <= frame - at <= self.NEAR:
                for _ in range(frame - at):
                    video.grab()
            else:
                video.set(cv2.CAP_PROP_POS_FRAMES, frame)
            (ok, image), at = video.read(), frame + 1
            if not ok:
                raise DataError(f"{self.file}: frame {frame:,} cannot be decoded. The video is damaged or cut short.")
            yield check_size(self.file, image, self.size)
