"""Which frames make each row's clip."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from datamodules.core.context import Context
from datamodules.core.source import offsets_of

Selector = Callable[..., Any]
"""`(poses, num_frames, rng) -> frame numbers`. If it has a parameter `anchor`, it is given a frame to include."""


def takes_anchor(selector: Selector | None) -> bool:
    return selector is not None and "anchor" in inspect.signature(selector).parameters


@dataclass(frozen=True)
class Sampling:
    """How clips are taken from a scene. Training draws each clip's stride from `low` to `high`, both included."""

    num_frames: int
    low: int
    high: int
    clips_per_scene: int | None
    to_the_end: bool
    """Whether evaluation adds a clip that ends on the last frame, where clips laid end to end stop short of it."""

    @property
    def span(self) -> int:
        """The fewest frames that a clip reaches over."""
        return (self.num_frames - 1) * self.low + 1

    def training_clips(self, frames: int) -> int:
        return 0 if frames < self.span else self.clips_per_scene or frames // self.span

    def spare_clips(self, frames: int) -> int:
        """How many more clips evaluation would take than training does."""
        return max(0, self.evaluation_clips(frames) - self.training_clips(frames))

    def evaluation_clips(self, frames: int) -> int:
        whole, rest = divmod(frames, self.span)
        return whole + 1 if whole and rest and self.to_the_end else whole


class Pool(NamedTuple):
    """The frames of one scene that one split may use, and the rows that take their clips from them."""

    scene: int
    frames: np.ndarray
    rows: np.ndarray
    sampling: Sampling
    spare: int = 0
    """How many of the last `rows` are for predict alone, which covers the frames however few clips training takes."""
    held_out: bool = False
    """Whether these are frames of a training scene that are kept from training, and so are in no split."""


class Clips(NamedTuple):
    """For each row: its scene, its frame numbers there, and its stride."""

    scenes: np.ndarray
    frames: np.ndarray
    strides: np.ndarray


class ClipPlan:
    """The clip of every row that is loaded. It depends on the row, the seed and the epoch alone.

    Evaluation clips lie end to end. In training, the rows of a pool share out all of its possible starts, and each
    draws from its share, so that every epoch visits the whole scene.
    """

    def __init__(
        self, pools: Sequence[Pool], num_frames: int, selector: Selector | None, poses: Callable[[int], np.ndarray]
    ) -> None:
        """`poses` gives the poses of a scene, for the `selector`."""
        self.pools, self.num_frames, self.selector, self.poses = pools, num_frames, selector, poses
        self._takes_anchor = takes_anchor(selector)
        none = np.zeros(0, np.int32)
        self._frames = np.concatenate([none, *(pool.frames for pool in pools)], dtype=np.int32)
        self._first_frame = offsets_of([len(pool.frames) for pool in pools])
        counts = [len(pool.rows) for pool in pools]
        rows = np.concatenate([none, *(pool.rows for pool in pools)], dtype=np.int64)
        order = np.argsort(rows)
        self.rows = rows[order]
        self._pool_of_row = np.repeat(np.arange(len(pools)), counts)[order]
        self._clip_of_row = order - offsets_of(counts)[self._pool_of_row]
        facts = [
            (pool.scene, len(pool.frames), len(pool.rows), pool.spare, pool.sampling.low, pool.sampling.high)
            for pool in pools
        ]
        self._facts = np.array(facts, np.int64).reshape(-1, 6)
        self._draws_strides = any(pool.sampling.high > pool.sampling.low for pool in pools)

    def clips(self, rows: np.ndarray, context: Context) -> Clips:
        places = self.rows.searchsorted(rows, "right") - 1
        if (self.rows[places] != rows).any():
            raise IndexError(f"Row {np.setdiff1d(rows, self.rows)[0]} is in no split, and so has no clip.")
        pool, clip = self._pool_of_row[places], self._clip_of_row[places]
        scene, length, count, spare, stride, high = self._facts.take(pool, 0).T
        steps = self.num_frames - 1
        if context.training:
            count = count - spare
        if context.training and self._draws_strides:
            longest = np.minimum(high, (length - 1) // steps) if steps else high
            stride = stride + (context.random_array(stream="stride") * (longest - stride + 1)).astype(np.int64)

        span = steps * stride + 1
        starts = length if self.selector else length - span + 1
        first, stop = clip * starts // count, (clip + 1) * starts // count
        if context.training:
            draw = context.random_array(stream="window")
            start = first + (draw * (stop - first)).astype(np.int64)
        elif self.selector:
            start = (first + stop) // 2
        else:  # predict also reads training rows, which are spread evenly if they are too many to lie end to end
            spread = clip * (starts - 1) // np.maximum(count - 1, 1)
            start = np.where((count - 1) * span < length, np.minimum(clip * span, starts - 1), spread)

        if self.selector:
            chosen = self._selected(pool, clip, start, context)
        else:
            chosen = start[:, None] + stride[:, None] * np.arange(self.num_frames)
        return Clips(scene.copy(), self._frames[self._first_frame[pool, None] + chosen].astype(np.int64), stride)

    def _selected(self, pools: np.ndarray, clips: np.ndarray, anchors: np.ndarray, context: Context) -> np.ndarray:
        """The selector's choice for each row, as places in the row's pool. Evaluation is the same for every seed."""
        assert self.selector is not None
        seeds = (context.random_array(4, stream="select") * 2**24).astype(np.int64) if context.training else clips
        chosen = np.empty((len(pools), self.num_frames), np.int64)
        for row, (pool, anchor, seed) in enumerate(zip(pools, anchors.tolist(), seeds.tolist(), strict=True)):
            scene, frames = self.pools[pool][:2]
            arguments = self.poses(scene)[frames], self.num_frames, np.random.default_rng(seed)
            result = np.asarray(self.selector(*arguments, **({"anchor": anchor} if self._takes_anchor else {})))
            whole_numbers = result.shape == (self.num_frames,) and result.dtype.kind in "iu"
            if not whole_numbers or result.min() < 0 or result.max() >= len(frames):
                raise ValueError(
                    f"select_frames must return {self.num_frames} whole numbers from 0 to {len(frames) - 1}, "
                    f"which are places among the poses that it was given, not {result.tolist()!r}."
                )
            chosen[row] = result
        return chosen
