"""The frames of a video file, or of a range of one."""

import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.video.frame import VideoFrame
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter

from datamodules.core.errors import DataError
from datamodules.media.pixels import Header, Size, checked_size, resize, to_planes, turn, turned_size
from datamodules.media.track import Track
from datamodules.media.video_decoder import decoder_for
from datamodules.media.video_index import VideoIndex, video_header, video_index

__all__ = ["Video", "VideoIndex", "video_header", "video_index"]

# From version 17, PyAV starts a team of threads for a conversion unless it is told otherwise.
_ONE_THREAD: dict[str, Any] = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}


class Video(Track):
    """Frame `i` is the video's `i`-th frame in the order shown, counted from `start`.

    Given `count` and `size`, and without `upright`, the file is not opened until a frame is decoded.

    Args:
        file: The video.
        count: The number of frames, by default all from `start` on. Without `start` the file must hold just so many.
        start: The seconds from the file's first frame to this track's, for a file that holds several recordings.
        size: The frames' size, after turning.
        depth: Whether the video holds one channel of more than 8 bits, to be read as uint16 codes.
        upright: Whether to turn the frames as the file's rotation flag says.
    """

    def __init__(
        self,
        file: str | Path,
        count: int | None = None,
        *,
        start: float | None = None,
        size: Size | None = None,
        depth: bool = False,
        upright: bool = False,
    ) -> None:
        self.file, self.start = os.fspath(file), start
        if depth:
            self.channels, self.dtype = 1, np.dtype(np.uint16)
        self.orientation = self.header.orientation if upright else 1
        self.size = checked_size(file, *size or turned_size(self.header.size, self.orientation))
        if count is None:
            index = video_index(file)
            count = index.count - int(index.nearest(start or 0))
        self.count = count
        self._located: tuple[list[int], Sequence[int]] | None = None

    @cached_property
    def header(self) -> Header:
        """The size as stored, and the rotation flag."""
        return video_header(self.file)

    def files(self) -> list[str]:
        return [self.file]

    def settings(self) -> Any:
        return [self.start, self.orientation]

    def locate(self, index: VideoIndex) -> Sequence[int] | np.ndarray:
        """The file's frame for each of this track's. A subclass may pair them otherwise, if they do not descend."""
        if self.start is None:
            if index.count != self.count:
                raise DataError(f"{self.file}: has {index.count:,} frames, where {self.count:,} are expected.")
            return range(self.count)
        times = index.times
        first, half_step = int(index.nearest(self.start)), np.diff(times[-2:]).sum() / 2 + 1e-6
        if not -half_step <= self.start <= times[-1] + half_step or first + self.count > index.count:
            raise DataError(
                f"{self.file}: has {index.count:,} frames, the last at {times[-1]:.3f} s, so it does not hold "
                f"{self.count:,} frames from {self.start:.3f} s on."
            )
        return range(first, first + self.count)

    def _open(self) -> tuple[VideoIndex, Sequence[int]]:
        """The file's index, and the result of `locate`."""
        index = video_index(self.file)
        if self._located is None:
            self._located = index.version, self.locate(index)  # type: ignore[assignment]
        assert self._located is not None
        version, numbers = self._located
        if version != index.version:
            raise DataError(f"{self.file}: changed while in use. Wait until it is written, then run again.")
        return index, numbers

    def decoded_together(self, frame: int) -> range:
        index, numbers = self._open()
        together = index.frames_with(numbers[frame])
        return range(bisect_left(numbers, together.start), bisect_left(numbers, together.stop))

    def decode(self, frames: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        for picture in self._pictures(frames, turned_size(size, self.orientation)):
            yield turn(cv2.merge(picture) if isinstance(picture, list) else picture.copy(), self.orientation)

    def read_into(self, frames: Sequence[int], targets: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        if self.orientation != 1 or type(self).decode is not Video.decode:
            yield from super().read_into(frames, targets)
            return
        for target, picture in zip(targets, self._pictures(frames, targets[0].shape[1:]), strict=True):
            if isinstance(picture, list):
                target[0], target[1], target[2] = picture
            else:
                to_planes(picture, target)
            yield target

    def _pictures(self, frames: Sequence[int], size: Size) -> Iterator[np.ndarray | list[np.ndarray]]:
        """Each frame at `size`, as a picture or as its three planes, in memory that may be the decoder's."""
        if not len(frames):
            return
        index, numbers = self._open()
        wanted, stored_size = [int(numbers[frame]) for frame in frames], turned_size(self.size, self.orientation)
        with decoder_for(index, wanted[0]) as decoder:
            for number, frame in zip(wanted, decoder.decode(wanted), strict=True):
                if (frame.height, frame.width) != stored_size:
                    raise DataError(
                        f"{self.file}: frame {number:,} has size {frame.height, frame.width}, where {stored_size} is "
                        "expected."
                    )
                yield _colour(frame, size, decoder.reformatter) if self.channels == 3 else self._depth(frame, size)

    def luma(self, frame: int) -> np.ndarray:
        """A frame's first plane, unconverted, which every decoder of its codec gives alike."""
        index, numbers = self._open()
        with decoder_for(index, int(numbers[frame])) as decoder:
            (picture,) = decoder.decode([int(numbers[frame])])
            dtype = np.uint16 if picture.format.components[0].bits > 8 else np.uint8
            return _rows(picture.planes[0], dtype, picture.width).copy()

    def _depth(self, frame: VideoFrame, size: Size) -> np.ndarray:
        name = frame.format.name
        if name not in ("gray10le", "gray12le", "gray14le", "gray16le"):
            raise DataError(f"{self.file}: has {name} pixels. Depth must be grey, with 10 to 16 bits.")
        return resize(_rows(frame.planes[0], np.uint16, frame.width), size)


def _colour(frame: VideoFrame, size: Size, reformatter: VideoReformatter) -> np.ndarray | list[np.ndarray]:
    """Shrinks and converts in one step. That is faster into planes, and rounds better."""
    height, width = size
    if size == (frame.height, frame.width):
        packed = reformatter.reformat(frame, format="rgb24", **_ONE_THREAD)
        return _rows(packed.planes[0], np.uint8, 3 * width).reshape(height, width, 3)
    planar = reformatter.reformat(frame, width, height, "gbrp", interpolation="AREA", **_ONE_THREAD)
    green, blue, red = (_rows(plane, np.uint8, width) for plane in planar.planes)
    return [red, green, blue]


def _rows(plane: VideoPlane, dtype: type, values: int) -> np.ndarray:
    """A plane without the padding at the end of its rows."""
    return np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, :values]  # type: ignore[call-overload]
