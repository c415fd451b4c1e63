"""A track is one camera's frames of one recording, as they lie on disk."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from datamodules.core.errors import DataError, Problems, reading
from datamodules.core.storage.code import code_digest
from datamodules.media.pixels import Size, resize, to_planes

__all__ = ["Blank", "Derived", "Size", "Track", "resize"]


class Track:
    """`count` frames of `size` (H, W): RGB as uint8 `(H, W, 3)`, or with one channel `(H, W)`.

    A subclass sets the attributes and defines `files` and `decode`, and `settings` if it has any. A track holds no
    open file, and is read on several threads at once.
    """

    count: int
    size: Size
    channels: int = 3
    dtype: np.dtype = np.dtype(np.uint8)

    def files(self) -> Iterable[str | Path]:
        """Every file that the frames depend on."""
        raise NotImplementedError

    def settings(self) -> Any:
        """All else that decides the pixels, as JSON or arrays. The cache keeps one entry for each value of it."""
        return None

    def decode(self, frames: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        """The chosen frames, which ascend. They will be resized to `size`, so a decoder may shrink them early."""
        raise NotImplementedError

    def decoded_together(self, frame: int) -> range:
        """The frames that are decoded in one pass with `frame`: in a video, those from one keyframe to the next."""
        return range(frame, frame + 1)

    def check(self) -> None:
        """The checks that decode nothing: every file exists, and none is empty."""
        with Problems() as problems:
            for file in self.files():
                try:
                    if not os.stat(file).st_size:  # noqa: PTH116 (there can be a million files)
                        raise DataError(f"{file}: is empty.")
                except (OSError, ValueError):
                    with problems.collect(), reading(file, "a file"):
                        raise

    def read(self, frames: Sequence[int], size: Size | None = None) -> Iterator[np.ndarray]:
        """The chosen frames, which ascend, at exactly `size`, or else at the track's own."""
        size = size or self.size
        return (resize(picture, size) for picture in self.decode(frames, size))

    def read_into(self, frames: Sequence[int], targets: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """Writes each frame into its target, `(C, h, w)`, and yields that before it touches the next."""
        for target, picture in zip(targets, self.read(frames, targets[0].shape[1:]), strict=True):
            to_planes(picture, target)
            yield target


class Blank(Track):
    """Frames that have one `value` everywhere, such as the depth of a camera that has none. They are never cached."""

    size = (1, 1)

    def __init__(self, count: int, channels: int = 1, dtype: DTypeLike = np.uint16, value: int = 0) -> None:
        self.count, self.channels, self.dtype, self.value = count, channels, np.dtype(dtype), value

    def files(self) -> Iterable[str]:
        return ()

    def settings(self) -> Any:
        return self.value

    def decode(self, frames: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        shape = size if self.channels == 1 else (*size, self.channels)
        return (np.full(shape, self.value, self.dtype) for _ in frames)


class Derived(Track):
    """Another track with a function applied to each frame before it is cached. A subclass defines `apply`.

    Args:
        track: The frames to start from.
        settings: Everything that `apply` depends on, as JSON or arrays.
        size: The size of the results, if not that of `track`.
    """

    def __init__(self, track: Track, settings: Any, size: Size | None = None) -> None:
        self.track, self._settings, self.size = track, settings, size or track.size
        self.count, self.channels, self.dtype = track.count, track.channels, track.dtype

    def apply(self, frame: int, picture: np.ndarray, size: Size) -> np.ndarray:
        """The new picture, leaving the old one as it is. It is resized to `size` if it does not have that already."""
        raise NotImplementedError

    def source_size(self, size: Size) -> Size:
        """The size at which to read `track` for results of `size`. A smaller one lets its decoder shrink first."""
        return self.track.size

    def files(self) -> Iterable[str | Path]:
        return self.track.files()

    def settings(self) -> Any:
        return [self._settings, description(self.track)]

    def decoded_together(self, frame: int) -> range:
        return self.track.decoded_together(frame)

    def check(self) -> None:
        self.track.check()

    def decode(self, frames: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        for frame, picture in zip(frames, self.track.read(frames, self.source_size(size)), strict=True):
            yield self.apply(frame, picture, size)


def description(track: Track) -> list[Any]:
    """Everything but its files that decides a track's pixels, the source of its class included."""
    return [_class_digest(type(track)), track.count, track.size, track.channels, track.dtype.str, track.settings()]


_class_digest: Callable[[type], str] = cache(code_digest)
