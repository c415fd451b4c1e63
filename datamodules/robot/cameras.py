"""One camera's pictures in a batch."""

import math

import numpy as np
import torch
from torch import Tensor

from datamodules.core.context import Context
from datamodules.core.errors import DataError
from datamodules.core.storage.cache import Cache
from datamodules.episodes.frames import EpisodeFrames
from datamodules.episodes.table import EpisodeTable
from datamodules.media.store import LONG_RUN, MAX_SHARED_BYTES
from datamodules.media.track import Size
from datamodules.tensors.depth import depth_in_metres
from datamodules.tensors.images import Block, device_of, normalize_images

RUNS_A_ROW = 3  # the run that is in use, and those that threads ahead of and behind it are using


class CameraFrames:
    """Reads and finishes the pictures of the camera `key`, at the frame `offsets` of its window if it has one.

    Training draws `block` neighbouring frames for each of a batch's `batch_size` rows, and those are decoded together.
    """

    def __init__(
        self,
        table: EpisodeTable,
        key: str,
        chosen: np.ndarray,
        offsets: np.ndarray | None,
        size: Size | None,
        cache: Cache | None,
        block: int,
        batch_size: int,
    ) -> None:
        self.windowed, self.offsets = offsets is not None, np.zeros(1, np.int64) if offsets is None else offsets
        self.size, self.lengths = size or _native_size(table, key), table.lengths
        self.depth = table.episodes[0].cameras[key].depth
        # Where whole blocks would not fit in memory, each is decoded in parts.
        room = MAX_SHARED_BYTES // (4 * math.prod(self.size) * RUNS_A_ROW * batch_size * len(self.offsets))
        self.block, self.run, self._most_rows = block, max(1, min(block, room)), 2 * batch_size
        # Offsets that are near each other share one run. Far ones have a run each, so that no gap is decoded.
        near = np.ptp(self.offsets) <= self.run * (len(self.offsets) - 1)
        self._reach = (self.offsets.min(), self.offsets.max()) if near else (self.offsets, self.offsets)
        self._is_wide = np.ptp(self.offsets) > LONG_RUN  # such a window is in several places of the video at once
        shared = RUNS_A_ROW * batch_size * self.run * len(self.offsets) if self.run > 1 else 0
        self.frames = EpisodeFrames(table, key, chosen, self.size, cache, shared)

    def read(
        self, episodes: np.ndarray, now: np.ndarray, context: Context, in_blocks: bool, order: np.ndarray | None
    ) -> list[Block]:
        """The compact pictures for frame `now[i]` of episode `episodes[i]`, in a pass through the episodes `order`."""
        fits = self.run > 1 and len(now) <= self._most_rows  # the Tuner can raise the batch size after set-up
        runs = self._runs(now[:, None], self.lengths[episodes, None] - 1) if in_blocks and fits else None
        if self.windowed:
            now = (now[:, None] + self.offsets).clip(0, self.lengths[episodes, None] - 1).ravel()
            episodes = episodes.repeat(len(self.offsets))
        return self.frames.read(episodes, now, context.will_move, runs, None if self._is_wide else order)

    def _runs(self, now: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each wanted frame, the start and the stop of the frames that the rows drawn with it will want."""
        block_start = now - now % self.block
        first = now - (now - block_start) % self.run
        final = np.minimum(first + self.run, block_start + self.block) - 1
        shape = len(now), len(self.offsets)
        starts, stops = (first + self._reach[0]).clip(0, last), (final + self._reach[1]).clip(0, last) + 1
        return np.broadcast_to(starts, shape).ravel(), np.broadcast_to(stops, shape).ravel()

    def finish(self, blocks: list[Block]) -> Tensor:
        """Colour as float32 in 0..1, or depth in metres."""
        pictures = normalize_images(blocks, self.size) if self.depth is None else self._metres(blocks)
        return pictures.unflatten(0, (-1, len(self.offsets))) if self.windowed else pictures

    def _metres(self, blocks: list[Block]) -> Tensor:
        assert self.depth is not None
        scales = torch.full((sum(map(len, blocks)),), self.depth.scale, device=device_of(blocks))
        depth = depth_in_metres(blocks, self.size, scales, None)
        if self.depth.offset:
            depth.add_(self.depth.offset)
        return depth if self.depth.shift is None else depth.exp_().sub_(self.depth.shift)


def _native_size(table: EpisodeTable, key: str) -> Size:
    first = table.episodes[0]
    for episode in table.episodes:
        if (size := episode.cameras[key].size) != first.cameras[key].size:
            raise DataError(
                f"{episode.where}: {key} has size {size}, but {first.cameras[key].size} in {first.file}. Pass "
                "image_size, or give each dataset a DataModule of its own and join those with MixedDataModule."
            )
    return first.cameras[key].size
