"""A row is a clip. Rows belong to a scene, or with `split_by="frame"` to a frame of one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import interpolate

from datamodules.core.context import Context
from datamodules.core.errors import DataError, Problems, log
from datamodules.core.source import Batch, Source, spread
from datamodules.core.splitting.recordings import digests_of
from datamodules.core.storage.cache import Cache
from datamodules.media.store import FrameStore
from datamodules.media.track import Blank, Size
from datamodules.multiview.cameras import CameraTable, assumed_intrinsics, camera_batch
from datamodules.multiview.checked import CheckedScene, CheckedView
from datamodules.multiview.pixels import Framing, tracks_of
from datamodules.multiview.sampling import ClipPlan, Clips, Pool, Sampling, Selector
from datamodules.multiview.settings import Settings
from datamodules.tensors.depth import depth_in_metres
from datamodules.tensors.images import normalize_images


@dataclass(frozen=True)
class ClipOptions:
    """The DataModule's arguments that hold for every scene."""

    num_frames: int
    image_size: Size | None
    fit: str
    selector: Selector | None


@dataclass(frozen=True)
class ChosenScene:
    """A scene as it is used: the views that its settings choose, and how clips are taken from it."""

    origin: int
    scene: CheckedScene
    settings: Settings
    views: list[CheckedView]
    reference: int | None
    sampling: Sampling


def choose(
    scenes: Sequence[CheckedScene | None], settings: Sequence[Settings], options: ClipOptions
) -> list[ChosenScene]:
    """Applies each input's settings to its scene, if it has one."""
    chosen = []
    with Problems() as problems:
        for origin, (scene, own) in enumerate(zip(scenes, settings, strict=True)):
            low, high = (1, 1) if options.selector else own.strides
            to_the_end = bool(options.selector or own.clips_per_scene or high > low)
            sampling = Sampling(options.num_frames, low, high, own.clips_per_scene, to_the_end)
            if scene is not None:
                with problems.collect():
                    chosen.append(ChosenScene(origin, scene, own, *own.views(scene), sampling))
    return chosen


def _common_size(chosen: list[ChosenScene], image_size: Size | None) -> Size:
    """Checks that the scenes can share a batch."""
    first = chosen[0]
    size = first.views[0].colour.size
    for item in chosen:
        if len(item.views) != len(first.views):
            raise DataError(
                f"{item.scene.path}: has {len(item.views)} camera(s), but {first.scene.path} has "
                f"{len(first.views)}. Choose as many in each with cameras=, such as cameras=[0]."
            )
        for view in item.views if image_size is None else ():
            if view.colour.any_size:
                one, other = (tuple(size) for size in np.unique(view.sizes, axis=0)[:2].tolist())
                raise DataError(f"{item.scene.path}: has frames of size {one} and of {other}. Pass image_size=(H, W).")
            if view.colour.size != size:
                raise DataError(
                    f"{item.scene.path}: camera {view.name} has size {view.colour.size}, but {first.scene.path} "
                    f"has {size}. Pass image_size=(H, W)."
                )
    return image_size or size


class MultiViewSource(Source):
    """Reads clips. A subclass says what a group is, and which frames each split's clips are taken from."""

    plan: ClipPlan

    def __init__(self, found: list[ChosenScene], options: ClipOptions, cache: Cache | None) -> None:
        self.options = options
        self.scenes = scenes = self._long_enough(found)
        self.size, self.num_views = _common_size(scenes, options.image_size), len(scenes[0].views)
        self.lengths_of_scenes = np.array([len(item.scene) for item in scenes])
        self._views_of_a_clip = np.tile(np.arange(self.num_views), options.num_frames)
        self._framing = framing = Framing(self.size, options.fit)
        self._cameras = CameraTable([item.scene for item in scenes], [item.views for item in scenes], framing)
        self._references = np.array([-1 if item.reference is None else item.reference for item in scenes])
        self._scene_scales = np.array([item.settings.scale_scene or 1.0 for item in scenes])
        self._fps = np.array([0 if options.selector else item.scene.fps for item in scenes], np.float32)
        self._index_depth()

        tracks = [tracks_of(Path(item.scene.folder), view, framing) for item in scenes for view in item.views]
        self.colour = FrameStore([view.colour for view in tracks], self.size, cache)
        self.depth = FrameStore([view.depth for view in tracks], self.size, cache)
        masks = [view.mask or Blank(1, dtype=np.uint8, value=1) for view in tracks]
        self.masks = FrameStore(masks, self.size, cache) if any(view.mask for view in tracks) else None
        self._last_mask = np.array([mask.count - 1 for mask in masks])

    def shortest_scene(self, item: ChosenScene) -> int:
        """The fewest frames with which a scene is of any use."""
        raise NotImplementedError

    def pools(self, sides: np.ndarray) -> Iterator[Pool]:
        """Given the side of each run, the frames that clips may be taken from."""
        raise NotImplementedError

    def _long_enough(self, found: list[ChosenScene]) -> list[ChosenScene]:
        if not any(len(item.scene) >= item.sampling.span for item in found):
            longest = max(found, key=lambda item: len(item.scene))
            raise DataError(
                f"{longest.scene.path}: has {len(longest.scene)} frame(s), too few for a clip of num_frames="
                f"{self.options.num_frames} at frame_stride={longest.sampling.low}, and no scene is longer. "
                "Lower one of them."
            )
        kept = [item for item in found if len(item.scene) >= self.shortest_scene(item)]
        self._too_short = len(found) - len(kept)
        if self._too_short:
            log.warning("%d of %d scene(s) are too short for a clip, and are left out.", self._too_short, len(found))
        return kept

    def _index_depth(self) -> None:
        """Clipping comes before scaling, so the two fold into one divisor and one limit for each view.

        Dividing by 1000 rounds correctly, where multiplying by a float32 thousandth would not.
        """
        scales = np.array([item.settings.scale_depth or 1.0 for item in self.scenes]) * self._scene_scales
        units = [[item.settings.depth_unit or view.depth_unit for view in item.views] for item in self.scenes]
        limits = [[item.settings.clip_depth or math.inf] * self.num_views for item in self.scenes]
        self._depth_steps = (1 / (scales[:, None] * units)).astype(np.float32).ravel()
        self._depth_limits = (scales[:, None] * limits).astype(np.float32).ravel()
        self._clips_depth = bool(np.isfinite(self._depth_limits).any())

    def identify(self, keys: np.ndarray) -> np.ndarray:
        return digests_of(keys)

    def select(self, sides: np.ndarray) -> np.ndarray:
        assert self.run_lengths is not None
        pools = [pool for pool in self.pools(sides) if len(pool.rows)]
        self.plan = ClipPlan(pools, self.options.num_frames, self.options.selector, self._poses_for_selector)
        loaded = np.zeros(self.run_lengths.sum(), bool)
        self.predict_only, self.in_no_split = loaded.copy(), loaded.copy()
        for pool in pools:
            own, spare = np.split(pool.rows, [len(pool.rows) - pool.spare])
            loaded[own] = self.predict_only[spare] = True
            self.in_no_split[pool.rows] = pool.held_out
        return loaded

    def _poses_for_selector(self, scene: int) -> np.ndarray:
        cameras, view = self._cameras.of_scene(scene), self.scenes[scene].reference or 0
        return np.where(cameras.pose_valid[:, view, None, None], cameras.poses[:, view], np.nan)

    def cameras(self, scenes: np.ndarray, frames: np.ndarray) -> Batch:
        """The batch's cameras for the chosen `frames` (rows, T) of `scenes` (rows)."""
        clips = self._cameras.take(scenes, frames)
        return camera_batch(clips, self._references[scenes], self._scene_scales[scenes], self.size)

    def _frame_rates(self, clips: Clips) -> np.ndarray:
        """Where a clip steps over frames of another split, this is its mean rate."""
        steps = self.options.num_frames - 1
        strides = (clips.frames[:, -1] - clips.frames[:, 0]) / steps if steps else clips.strides
        return self._fps[clips.scenes] / np.maximum(strides, 1).astype(np.float32)

    def read(self, rows: np.ndarray, context: Context) -> Batch:
        clips = self.plan.clips(rows, context)
        tracks = (clips.scenes[:, None] * self.num_views + self._views_of_a_clip).ravel()
        frames = clips.frames.repeat(self.num_views)
        batch: Batch = {
            "rgb": self.colour.read(tracks, frames, context.will_move),
            "depth": self.depth.read(tracks, frames, context.will_move),
            "depth_steps": self._depth_steps[tracks],
            "depth_limits": self._depth_limits[tracks],
        }
        if self.masks is not None:
            (batch["mask"],) = self.masks.read(tracks, np.minimum(frames, self._last_mask[tracks]), contiguous=True)
        return batch | {
            **self.cameras(clips.scenes, clips.frames),
            "frame_indices": clips.frames,
            "fps": self._frame_rates(clips),
            "scene_idx": clips.scenes,
        }

    def finish(self, batch: Batch, context: Context) -> Batch:
        batch, leading = dict(batch), (len(batch["index"]), self.options.num_frames, self.num_views)
        steps, limits = batch.pop("depth_steps"), batch.pop("depth_limits")
        depth = depth_in_metres(batch["depth"], self.size, steps, limits if self._clips_depth else None, divide=True)
        batch["depth"] = depth.view(*leading, 1, *self.size)
        batch["rgb"] = normalize_images(batch["rgb"], self.size).view(*leading, 3, *self.size)
        if (mask := batch.get("mask")) is not None:
            if mask.shape[2:] != self.size:
                mask = interpolate(mask.float(), self.size, mode="nearest-exact").to(torch.uint8)
            batch["mask"] = mask.view(torch.bool).view(*leading, 1, *self.size)
        return batch

    @property
    def _stores(self) -> list[FrameStore]:
        return [self.colour, self.depth] if self.masks is None else [self.colour, self.depth, self.masks]

    def fill_cache(self) -> None:
        for store in self._stores:
            store.fill()

    def scan(self) -> None:
        with Problems() as problems:
            for scene in range(len(self.scenes)):
                with problems.collect():
                    self._cameras.of_scene(scene)
            for store in self._stores:
                with problems.collect():
                    store.scan()

    def describe(self, rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        views = [view for item in self.scenes for view in item.views]
        return {
            "scenes": len(self.scenes),
            "scenes_too_short": self._too_short,
            "scenes_with_depth": sum(any(view.depth for view in item.views) for item in self.scenes),
            "frames_per_scene": spread(self.lengths_of_scenes),
            "frames_held_out_by_files": sum(int((~item.scene.trainable).sum()) for item in self.scenes),
            "cameras": self.num_views,
            "image_size": list(self.size),
            "has_mask": self.masks is not None,
            "invalid_poses": sum(int((~view.pose_valid).sum()) for view in views),
            "assumed_intrinsics": sum(assumed_intrinsics(view, self._framing) for view in views),
            "frames_cached": self.colour.cached_share() == 1,
        }
