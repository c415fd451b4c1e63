"""A row is a window around one frame of a demo: its image, the past positions and the future targets."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from datamodules.core.context import Context
from datamodules.core.errors import DataError, log
from datamodules.core.source import Batch, Source, offsets_of, spread
from datamodules.core.splitting.recordings import digests_of, join_copies, recording_key
from datamodules.core.storage.cache import Cache
from datamodules.core.storage.paths import Input
from datamodules.libero.demo import Demo, is_rigid
from datamodules.libero.discovery import read_demos
from datamodules.media.frames import FrameStore
from datamodules.media.tracks import Size
from datamodules.tensors.images import IMAGENET_MEAN, IMAGENET_STD, normalize_images
from datamodules.tensors.rotations import rotation_to_6d
from datamodules.tensors.voxels import in_volume, voxel_index

MARGIN_SHARE, LEAST_MARGIN = 0.1, 0.02  # of the training range on each side; metres


@dataclass(frozen=True)
class Options:
    benchmark: str
    tasks: Sequence[int | str] | None
    max_demos: int | None
    size: Size
    n_past: int
    t_future: int
    frame_stride: int
    quat_order: str
    bounds: np.ndarray | None
    grid: tuple[int, ...]


def _resized_camera(demo: Demo, size: Size) -> np.ndarray:
    matrix = demo.world_to_camera
    if is_rigid(matrix):
        return matrix
    return matrix * np.array([size[1] / demo.frames.size[1], size[0] / demo.frames.size[0], 1, 1], np.float32)[:, None]


class LiberoSource(Source):
    group_name = "demo"
    bounds: np.ndarray

    def __init__(self, inputs: Sequence[Input], options: Options, cache: Cache | None) -> None:
        self.options = options
        found = read_demos(inputs, options.tasks, options.max_demos)
        usable = [number for number, (_, demo) in enumerate(found) if demo.frames.count > options.frame_stride]
        self._too_short = len(found) - len(usable)
        if not usable:
            raise DataError(
                f"{inputs[0].path}: no demo has more than frame_stride={options.frame_stride} frames, so no window "
                f"has a target. The longest has {max(demo.frames.count for _, demo in found)}."
            )
        if self._too_short:
            log.warning("%d demo(s) are too short to have a target, and are left out.", self._too_short)
        demos = [found[number][1] for number in usable]
        self._lengths = np.array([demo.frames.count for demo in demos])
        self.groups = join_copies([recording_key(f"{x.task}/{x.name}", x.position) for x in demos], inputs)
        self.origins = np.array([found[number][0] for number in usable])
        self.strata = np.array([demo.task for demo in demos])
        self.run_lengths = self._lengths - options.frame_stride
        self.task_names = {demo.task_id: demo.task for demo in demos}
        self._first_row, self._first_frame = offsets_of(self.run_lengths), offsets_of(self._lengths)
        self._per_demo = {
            "world_to_camera": np.stack([_resized_camera(demo, options.size) for demo in demos]),
            "demo_idx": np.array(usable, np.int64),
            "task_id": np.array([demo.task_id for demo in demos], np.int64),
        }
        self._position = np.concatenate([demo.position for demo in demos])
        self._gripper = np.concatenate([demo.gripper for demo in demos])
        self._euler, self._six = (np.empty((len(self._position), width), np.float32) for width in (3, 6))
        with warnings.catch_warnings(action="ignore"):  # gimbal lock leaves the Euler angles right, if not unique
            for demo, start in zip(demos, self._first_frame, strict=False):
                rotation = Rotation.from_quat(demo.quaternion, scalar_first=options.quat_order == "wxyz")
                frames = slice(start, start + demo.frames.count)
                self._euler[frames] = rotation.as_euler("xyz")
                self._six[frames] = rotation_to_6d(torch.from_numpy(rotation.as_matrix())).numpy()
        settings = [options.benchmark, options.tasks, options.max_demos, options.size]
        self.frames = FrameStore("libero", [demo.frames for demo in demos], options.size, cache, settings)

    def identify(self, keys: np.ndarray) -> np.ndarray:
        return digests_of(keys)

    def _demo_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_row, rows, "right") - 1

    def _positions_in(self, rows: np.ndarray) -> np.ndarray:
        """All positions of the demos that these rows belong to."""
        chosen = np.bincount(self._demo_of(rows), minlength=len(self._lengths)) > 0
        return self._position[np.repeat(chosen, self._lengths)]

    def fit(self, rows: np.ndarray, stored: dict[str, Any] | None) -> dict[str, Any]:
        if self.options.bounds is not None:
            bounds = self.options.bounds
        elif stored:
            bounds = np.array(stored["bounds"])
        else:
            positions = self._positions_in(rows) if len(rows) else self._position
            low, high = positions.min(0), positions.max(0)
            margin = np.maximum((high - low) * MARGIN_SHARE, LEAST_MARGIN)
            bounds = np.stack([low - margin, high + margin])
        self.bounds = bounds.astype(np.float32)
        fitted = {"bounds": self.bounds.tolist(), "grid": list(self.options.grid)}
        if stored and stored != fitted:
            log.warning("Voxel indices change their meaning: the checkpoint has %s, and you passed %s.", stored, fitted)
        return fitted

    def read(self, rows: np.ndarray, context: Context) -> Batch:
        options, demo = self.options, self._demo_of(rows)
        now = rows - self._first_row[demo]
        first, last = self._first_frame[demo, None], self._lengths[demo, None] - 1
        past = now[:, None] + np.arange(1 - options.n_past, 1)
        future = now[:, None] + options.frame_stride * np.arange(1, options.t_future + 1)
        targets = first + np.minimum(future, last)
        points, bounds = torch.from_numpy(self._position[targets]), torch.from_numpy(self.bounds)
        return {
            "rgb": self.frames.read(demo.tolist(), now.tolist()),
            "past_eef_world": self._position[first + np.maximum(past, 0)],
            "past_mask": past >= 0,
            "current_eef_world": self._position[first[:, 0] + now],
            "target_eef_world": points,
            "target_grip": self._gripper[targets],
            "target_rot_euler": self._euler[targets],
            "target_rot_6d": self._six[targets],
            "target_voxel_idx": voxel_index(points, bounds, options.grid),
            "valid_mask": future <= last,
            "in_volume": in_volume(points, bounds),
            "bounds": self.bounds[None].repeat(len(rows), 0),
            "start_t": now,
            **{key: values[demo] for key, values in self._per_demo.items()},
        }

    def finish(self, batch: Batch, context: Context) -> Batch:
        return batch | {"rgb": normalize_images(batch["rgb"], self.options.size, IMAGENET_MEAN, IMAGENET_STD)}

    def describe(self, rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        inside = {
            split: in_volume(torch.from_numpy(self._positions_in(chosen)), self.bounds.tolist()).double().mean().item()
            for split, chosen in rows.items()
            if len(chosen)
        }
        return {
            "tasks": len(set(self.task_names.values())),
            "demos": len(self._lengths),
            "demos_too_short": self._too_short,
            "frames_per_demo": spread(self._lengths),
            "bounds": {"low": self.bounds[0].tolist(), "high": self.bounds[1].tolist()},
            "share_inside_bounds": inside,
            "frames_cached": self.frames.cached,
        }

    def scan(self) -> None:
        self.frames.scan()
