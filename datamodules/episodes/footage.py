"""From a camera's `Footage` to a track that decodes it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.core.errors import DataError
from datamodules.episodes.episode import Episode, Footage
from datamodules.media.hdf5 import Hdf5Frames, Hdf5Images
from datamodules.media.images import ImageFiles
from datamodules.media.parquet import ParquetImages
from datamodules.media.track import Track
from datamodules.media.video import Video, VideoIndex

TOLERANCE = 0.25  # of the time between two rows


class EpisodeVideo(Video):
    """The frames of a video that go with an episode's rows.

    Where the episode's part of the video has as many frames as it has rows, row i is frame i, because timestamps
    can be off by a constant. Otherwise each row needs a frame at its own timestamp.
    """

    def __init__(
        self,
        footage: Footage,
        episode: Episode,
        timestamps: np.ndarray,
        span: Sequence[float] = (0, np.inf),
        last_episode: int | None = None,
        last_time: float = 0,
    ) -> None:
        """`span` is the episode's seconds of a shared file, whose last episode needs a frame at `last_time`."""
        super().__init__(footage.file, episode.length, size=footage.size, depth=footage.depth is not None)
        self.number, self.period, self.timestamps = episode.number, 1 / episode.fps, timestamps
        self.span, self.last_episode, self.last_time = span, last_episode, last_time

    def settings(self) -> Any:
        return [super().settings(), self.period, list(self.span), self.timestamps]

    def locate(self, index: VideoIndex) -> np.ndarray:
        half, (start, stop) = self.period / 2, self.span
        if self.last_time > index.times[-1] + half:
            raise DataError(
                f"{self.file}: ends at {index.times[-1]:.3f} s, but episode {self.last_episode} needs a frame at "
                f"{self.last_time:.3f} s. The pictures in this file could be paired with the wrong actions."
            )
        first, last = np.searchsorted(index.times, [start - half, stop - half]).tolist()
        if last - first == self.count:
            return np.arange(first, last)
        wanted = start + self.timestamps.astype(np.float64)
        frames = np.searchsorted(index.times, wanted - TOLERANCE * self.period).clip(max=index.count - 1)
        missed = np.abs(index.times[frames] - wanted) > TOLERANCE * self.period
        if (missed := missed | (frames < first) | (frames >= last) | (np.diff(frames, prepend=-1) == 0)).any():
            raise DataError(
                f"{self.file}: has {last - first:,} frames for the {self.count:,} rows of episode {self.number}, and "
                f"none of its own for row {missed.argmax()} at {wanted[missed.argmax()]:.3f} s. Its pictures could be "
                "paired with the wrong actions."
            )
        return frames


def track_of(episode: Episode, camera: str, timestamps: np.ndarray) -> Track:
    """One camera's pictures of an episode, whose rows have these timestamps. No file is opened."""
    footage = episode.cameras[camera]
    if footage.kind == "video":
        return EpisodeVideo(footage, episode, timestamps, **footage.options)
    if footage.kind == "files":
        return ImageFiles(Path(footage.file), size=footage.size, **footage.options)
    kind = {"parquet": ParquetImages, "hdf5 frames": Hdf5Frames, "hdf5 images": Hdf5Images}[footage.kind]
    return kind(footage.file, count=episode.length, size=footage.size, **footage.options)
