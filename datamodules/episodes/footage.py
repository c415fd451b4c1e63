"""From a camera's `Footage` to a track that decodes it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from datamodules.core.errors import DataError
from datamodules.episodes.episode import Episode, Footage
from datamodules.media.hdf5 import Hdf5Frames, Hdf5Images
from datamodules.media.images import EncodedImages, ImageFiles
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
        counted: Sequence[int] | None = None,
        may_start_late: bool = False,
    ) -> None:
        """The arguments from `span` on are the footage's options.

        Args:
            footage: The video.
            episode: The episode that it shows.
            timestamps: The time of each row within the episode.
            span: The episode's seconds of a shared file.
            last_episode: The last episode in that file.
            last_time: When that episode needs its last frame.
            counted: In place of a span that has drifted: the rows of the file's earlier episodes, and of them all.
            may_start_late: Whether the writer may have given the first frame a time after 0, as GR00T's does.
        """
        super().__init__(footage.file, episode.length, size=footage.size, depth=footage.depth is not None)
        self.number, self.period, self.timestamps = episode.number, 1 / episode.fps, timestamps
        self.span, self.last_episode, self.last_time = span, last_episode, last_time
        self.counted, self.may_start_late = counted, may_start_late

    def settings(self) -> Any:
        return [super().settings(), self.period, list(self.span), self.timestamps, self.counted, self.may_start_late]

    def locate(self, index: VideoIndex) -> np.ndarray:
        if self.counted is not None:
            first, total = self.counted
            if index.count != total:
                raise DataError(
                    f"{self.file}: has {index.count:,} frames for {total:,} rows, and the from_timestamp of its "
                    f"episodes drifts from their lengths. Episode {self.number} could get the wrong pictures."
                )
            return np.arange(first, first + self.count)
        half, (start, stop) = self.period / 2, self.span
        if self.last_time > index.times[-1] + half:
            raise DataError(
                f"{self.file}: ends at {index.times[-1]:.3f} s, but episode {self.last_episode} needs a frame at "
                f"{self.last_time:.3f} s. The pictures in this file could be paired with the wrong actions."
            )
        first, last = np.searchsorted(index.times, [start - half, stop - half]).tolist()
        if last - first == self.count:
            return np.arange(first, last)
        if self.may_start_late and half < self.timestamps[0] < 3 * half:
            raise DataError(
                f"{self.file}: has {last - first:,} frames for the {self.count:,} rows of episode {self.number}, whose "
                "timestamps start one frame late. With no frame_index, its first picture could be either of two."
            )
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


def first_picture_digest(episode: Episode, camera: str) -> str:
    """Of the picture as it is stored, because a conversion to RGB rounds differently on another machine."""
    track = track_of(episode, camera, np.asarray(episode.columns["timestamp"]))
    if isinstance(track, Video):
        content = track.luma(0).tobytes()
    elif isinstance(track, EncodedImages):
        (content,) = track.encoded([0])
    else:
        (picture,) = track.read([0])
        content = picture.tobytes()
    return xxhash.xxh3_64_hexdigest(content)
