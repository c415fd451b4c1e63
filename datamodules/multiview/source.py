"""A row is a clip. A scene has as many rows as clips fit into it end to end."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from datamodules.core.context import Context
from datamodules.core.errors import DataError, Problems, log
from datamodules.core.source import Batch, Source, offsets_of, spread
from datamodules.core.splitting.recordings import digests_of, join_copies
from datamodules.core.storage.cache import Cache
from datamodules.core.storage.paths import Input
from datamodules.media.frames import FrameStore
from datamodules.media.tracks import Size, Track
from datamodules.multiview.discovery import read_scene
from datamodules.multiview.scene import Scene, View
from datamodules.multiview.settings import Settings
from datamodules.tensors.camera import Camera, resize_intrinsics, sanitize_intrinsics, sanitize_poses
from datamodules.tensors.depth import depth_in_metres
from datamodules.tensors.images import normalize_images


@dataclass
class Take:
    """A scene as it is used: its chosen views under its settings."""

    origin: int
    scene: Scene
    settings: Settings
    views: list[View]
    reference: int | None

    @property
    def length(self) -> int:
        return self.views[0].colour.count


class NoDepth(Track):
    """One unknown pixel a frame, which the hook spreads over the image."""

    channels, size, dtype = 1, (1, 1), np.dtype(np.uint16)

    def __init__(self, count: int) -> None:
        self.count = count

    def files(self) -> Iterator[str]:
        return iter(())

    def decode(self, frames: Sequence[int]) -> Iterator[np.ndarray]:
        return iter(np.zeros((len(frames), 1, 1), self.dtype))


def _common_size(takes: list[Take], image_size: Size | None) -> Size:
    """Checks that the scenes can share a batch."""
    first = takes[0]
    for take in takes:
        if len(take.views) != len(first.views):
            raise DataError(
                f"{take.scene.path}: has {len(take.views)} camera(s), but {first.scene.path} has "
                f"{len(first.views)}. Choose as many in each with cameras=, such as cameras=[0]."
            )
        for view in take.views:
            if image_size is None and view.colour.size != first.views[0].colour.size:
                raise DataError(
                    f"{take.scene.path}: camera {view.name} has size {view.colour.size}, but {first.scene.path} "
                    f"has {first.views[0].colour.size}. Pass image_size=(H, W)."
                )
    return image_size or first.views[0].colour.size


def _intrinsics(view: View, size: Size) -> tuple[torch.Tensor, torch.Tensor]:
    K, valid = sanitize_intrinsics(resize_intrinsics(torch.from_numpy(view.K), view.K_size, size), size)
    return K.float(), valid & view.K_known


class MultiViewSource(Source):
    group_name = "scene"

    def __init__(
        self,
        inputs: Sequence[Input],
        settings: Sequence[Settings],
        num_frames: int,
        image_size: Size | None,
        skip_missing: bool,
        cache: Cache | None,
    ) -> None:
        self.num_frames = num_frames
        found = []
        with Problems() as problems:
            for origin, item in enumerate(inputs):
                with problems.collect():
                    scene = read_scene(item.path, skip_missing)
                    found.append(Take(origin, scene, settings[origin], *settings[origin].views(scene)))
        takes = self._long_enough(found)
        self.size, self.num_views = _common_size(takes, image_size), len(takes[0].views)
        self.scene_paths = [take.scene.path for take in takes]
        self._lengths = np.array([take.length for take in takes])
        self._strides = np.array([take.settings.frame_stride for take in takes])
        self._spans = (num_frames - 1) * self._strides + 1
        self.groups = join_copies([take.scene.key for take in takes], inputs)
        self.origins = np.array([take.origin for take in takes])
        self.run_lengths = self._clips = self._lengths // self._spans
        self._first_row, self._first_frame = offsets_of(self._clips), offsets_of(self._lengths)
        self._index_cameras(takes)
        self._index_depth(takes)
        views = [view for take in takes for view in take.views]
        choices = [image_size, sorted({(str(s.cameras), s.frame_stride) for s in settings}), num_frames]
        self.colour = FrameStore("colour", [view.colour for view in views], self.size, cache, choices)
        depths = [view.depth or NoDepth(view.colour.count) for view in views]
        self.depth = FrameStore("depth", depths, self.size, cache, choices)

    def identify(self, keys: np.ndarray) -> np.ndarray:
        return digests_of(keys)

    def _long_enough(self, found: list[Take]) -> list[Take]:
        takes = [take for take in found if take.length > (self.num_frames - 1) * take.settings.frame_stride]
        self._too_short = len(found) - len(takes)
        if not takes:
            longest = max(found, key=lambda take: take.length)
            raise DataError(
                f"{longest.scene.path}: has {longest.length} frame(s), too few for a clip of num_frames="
                f"{self.num_frames} at frame_stride={longest.settings.frame_stride}, and no scene is longer. "
                "Lower one of them."
            )
        if self._too_short:
            log.warning("%d of %d scene(s) are too short for a clip, and are left out.", self._too_short, len(found))
        return takes

    def _index_cameras(self, takes: list[Take]) -> None:
        """Flat arrays of (frame of any scene, view). Poses stay float64 until they are re-anchored."""
        poses = np.concatenate([np.stack([view.poses for view in take.views], 1) for take in takes])
        self._poses, self._pose_valid = (x.numpy() for x in sanitize_poses(torch.from_numpy(poses)))
        intrinsics = [[_intrinsics(view, self.size) for view in take.views] for take in takes]
        self._K, self._K_valid = (
            np.concatenate([np.stack([view[part] for view in views], 1) for views in intrinsics]) for part in (0, 1)
        )
        self._reference = np.array([-1 if take.reference is None else take.reference for take in takes])
        self._scene_scale = np.array([take.settings.scale_scene or 1.0 for take in takes])
        self._fps = np.array([take.scene.fps for take in takes], np.float32) / self._strides.astype(np.float32)

    def _index_depth(self, takes: list[Take]) -> None:
        """Clipping comes before scaling, so the two fold into one factor and one limit."""
        scales = np.array([[take.settings.scale_depth or 1.0] for take in takes]) * self._scene_scale[:, None]
        units = [[take.settings.depth_unit or view.depth_unit for view in take.views] for take in takes]
        limits = [[take.settings.clip_depth or math.inf] * self.num_views for take in takes]
        self._depth_units, self._depth_limits = ((scales * x).astype(np.float32) for x in (units, limits))
        self._clips_depth = bool(np.isfinite(self._depth_limits).any())
        self._with_depth = sum(any(view.depth for view in take.views) for take in takes)

    def _windows(self, rows: np.ndarray, context: Context) -> tuple[np.ndarray, np.ndarray]:
        """The scene and the frame numbers of each row.

        Evaluation clips lie end to end. In training, the rows of a scene share out all of its possible
        starts, and each draws from its share.
        """
        scene = np.searchsorted(self._first_row, rows, "right") - 1
        clip, clips, span = rows - self._first_row[scene], self._clips[scene], self._spans[scene]
        start = clip * span
        if context.training:
            starts = self._lengths[scene] - span + 1
            low, high = clip * starts // clips, (clip + 1) * starts // clips
            start = low + (context.random_array(stream="window") * (high - low)).astype(np.int64)
        return scene, start[:, None] + self._strides[scene, None] * np.arange(self.num_frames)

    def _cameras(self, scene: np.ndarray, frames: np.ndarray) -> Batch:
        at = self._first_frame[scene, None] + frames
        poses, valid, reference = self._poses[at], self._pose_valid[at], self._reference[scene]
        original = Camera(torch.from_numpy(self._K[at]), torch.from_numpy(poses.astype(np.float32)), self.size)
        if (reference >= 0).any():
            rows = np.arange(len(scene))
            first = valid[rows, :, reference].argmax(1)  # the reference camera's first frame with a pose
            anchor = np.where((reference >= 0)[:, None, None], poses[rows, first, reference], np.eye(4))
            valid &= (valid[rows, first, reference] | (reference < 0))[:, None, None]
            cameras, anchors = (
                Camera(original.K, torch.from_numpy(x), self.size) for x in (poses, anchor[:, None, None])
            )
            poses = cameras.relative_to(anchors, torch.from_numpy(valid)).Tcw.numpy()
        poses[..., :3, 3] *= self._scene_scale[scene, None, None, None]
        return {
            "cams": Camera(original.K.clone(), torch.from_numpy(poses.astype(np.float32)), self.size),
            "cams_orig": original,
            "pose_valid": valid,
            "intrinsics_valid": self._K_valid[at],
        }

    def read(self, rows: np.ndarray, context: Context) -> Batch:
        scene, frames = self._windows(rows, context)
        tracks = scene[:, None, None] * self.num_views + np.arange(self.num_views)
        tracks, times = (x.ravel() for x in np.broadcast_arrays(tracks, frames[:, :, None]))
        wanted = tracks.tolist(), times.tolist()
        return {
            "rgb": self.colour.read(*wanted),
            "depth": self.depth.read(*wanted),
            "depth_units": self._depth_units.ravel()[tracks],
            "depth_limits": self._depth_limits.ravel()[tracks],
            **self._cameras(scene, frames),
            "frame_indices": frames,
            "fps": self._fps[scene],
            "scene_idx": scene,
        }

    def finish(self, batch: Batch, context: Context) -> Batch:
        batch, leading = dict(batch), (len(batch["index"]), self.num_frames, self.num_views)
        units, limits = batch.pop("depth_units"), batch.pop("depth_limits")
        depth = depth_in_metres(batch["depth"], self.size, units, limits if self._clips_depth else None)
        rgb = normalize_images(batch["rgb"], self.size)
        return batch | {"rgb": rgb.view(*leading, 3, *self.size), "depth": depth.view(*leading, 1, *self.size)}

    def describe(self, rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return {
            "scenes": len(self._lengths),
            "scenes_too_short": self._too_short,
            "scenes_with_depth": self._with_depth,
            "frames_per_scene": spread(self._lengths),
            "cameras": self.num_views,
            "image_size": list(self.size),
            "invalid_poses": int((~self._pose_valid).sum()),
            "assumed_intrinsics": int((~self._K_valid).sum()),
            "frames_cached": self.colour.cached and self.depth.cached,
        }

    def scan(self) -> None:
        with Problems() as problems:
            for store in (self.colour, self.depth):
                with problems.collect():
                    store.scan()
