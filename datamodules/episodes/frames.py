"""One camera's pictures of the episodes that are loaded."""

import os
from collections.abc import Iterable

import numpy as np

from datamodules.core.errors import DataError, Problems, reading
from datamodules.core.storage.cache import Cache
from datamodules.episodes.footage import EpisodeVideo, track_of
from datamodules.episodes.table import EpisodeTable
from datamodules.media.store import FrameStore
from datamodules.media.track import Size
from datamodules.tensors.images import Block

FEW_VIDEOS, FEW_BYTES = 32, 64 << 20


class EpisodeFrames:
    """The frames of `camera` in the `chosen` episodes, each at most `size`. The files of other episodes are not needed.

    It checks that the files exist. A few small videos are also checked against their rows. Others are checked when
    they are first read, so that set-up stays quick.
    """

    def __init__(
        self,
        table: EpisodeTable,
        camera: str,
        chosen: np.ndarray,
        size: Size,
        cache: Cache | None,
        shared_frames: int = 0,
    ) -> None:
        numbers, times = np.flatnonzero(chosen).tolist(), table.columns["timestamp"]
        tracks = [track_of(table.episodes[number], camera, times[table.frames_of(number)]) for number in numbers]
        self.store = FrameStore(tracks, size, cache, shared_frames=shared_frames)
        self._track_of = np.cumsum(chosen) - 1
        self.store.check()
        _check_if_few([track for track in tracks if isinstance(track, EpisodeVideo)])
        footage = [table.episodes[number].cameras[camera] for number in numbers]
        self._versions = _versions_of({x.file for x in footage if x.kind not in ("video", "files")})

    def read(
        self,
        episodes: np.ndarray,
        frames: np.ndarray,
        contiguous: bool,
        runs: tuple[np.ndarray, np.ndarray] | None = None,
        order: np.ndarray | None = None,
    ) -> list[Block]:
        """Frame `frames[i]` of episode `episodes[i]`. The rest is as in `FrameStore.read`."""
        tracks_in_order = None if order is None else self._track_of[order]
        return self.store.read(self._track_of[episodes], frames, contiguous, runs, tracks_in_order)

    def check_files(self) -> None:
        """Rows were read at set-up, so pictures from a later version of the same file may not go with them."""
        for file, version in _versions_of(self._versions).items():
            if version != self._versions[file]:
                raise DataError(f"{file}: changed while in use. Wait until it is written, then run again.")


def _versions_of(files: Iterable[str]) -> dict[str, tuple[int, int]]:
    versions = {}
    for file in files:
        with reading(file, "a file"):
            status = os.stat(file)  # noqa: PTH116 (there can be a file an episode)
        versions[file] = status.st_size, status.st_mtime_ns
    return versions


def _check_if_few(videos: list[EpisodeVideo]) -> None:
    files = {video.file for video in videos}
    if len(files) > FEW_VIDEOS or sum(size for size, _ in _versions_of(files).values()) > FEW_BYTES:
        return
    with Problems() as problems:
        for video in videos:
            try:
                video.decoded_together(0)  # which pairs all its frames, and decodes none
            except DataError as error:
                problems.add(*(problem for problem in error.problems if problem not in problems.found))
