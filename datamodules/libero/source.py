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
from datamodules.core.source import Batch, Part, Source, offsets_of, spread, with_first
from datamodules.core.splitting.recordings import digests_of, recording_key
from datamodules.core.splitting.selection import keep_at_most
from datamodules.core.storage.cache import Cache
from datamodules.core.storage.paths import Input
from datamodules.episodes.episode import Episode
from datamodules.episodes.formats.libero.common import AGENT_VIEW, GRIPPER, POSITION, QUATERNION, numbers
from datamodules.episodes.frames import EpisodeFrames
from datamodules.episodes.tasks import has_task
from datamodules.libero.camera import is_rigid
from datamodules.libero.discovery import read_demos
from datamodules.libero.tasks import task_ids
from datamodules.media.track import Size
from datamodules.tensors.images import IMAGENET_MEAN, IMAGENET_STD, normalize_images
from datamodules.tensors.rotations import rotation_to_6d
from datamodules.tensors.voxels import in_volume, voxel_index

ROTATIONS_AT_ONCE = 1 << 16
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


def _resized_camera(demo: Episode, size: Size) -> np.ndarray:
    """`world_to_camera` for the image at `size`, or the identity if the demo has no camera."""
    matrix = np.array(demo.details["world_to_camera"] or np.eye(4), np.float32)
    if is_rigid(matrix):
        return matrix
    height, width = demo.cameras[AGENT_VIEW].size
    return matrix * np.array([size[1] / width, size[0] / height, 1, 1], np.float32)[:, None]


def _rotations(quaternions: np.ndarray, order: str) -> tuple[np.ndarray, np.ndarray]:
    """Each quaternion as Euler angles, and as six numbers."""
    euler, six = (np.empty((len(quaternions), width), np.float32) for width in (3, 6))
    with warnings.catch_warnings(action="ignore"):  # gimbal lock leaves the Euler angles right, if not unique
        for start in range(0, len(quaternions), ROTATIONS_AT_ONCE):
            frames = slice(start, start + ROTATIONS_AT_ONCE)
            rotation = Rotation.from_quat(quaternions[frames].copy(), scalar_first=order == "wxyz")
            euler[frames] = rotation.as_euler("xyz")
            six[frames] = rotation_to_6d(torch.from_numpy(rotation.as_matrix())).numpy()
    return euler, six


class LiberoSource(Source):
    """A run is a demo that is long enough to have a target. Arrays of demos also have an entry for the others."""

    group_name = "demo"
    rows_per_read, rows_per_load = 512, 1
    bounds: np.ndarray
    frames: EpisodeFrames

    def __init__(self, inputs: Sequence[Input], options: Options, cache: Cache, cache_frames: bool) -> None:
        self.options, self._frame_cache, self._where = options, cache if cache_frames else None, inputs[0].path.parent
        self.table = table = read_demos(inputs, cache)
        self._long_enough = table.lengths > options.frame_stride
        if not self._long_enough.any():
            raise DataError(
                f"{inputs[0].path}: no demo has more than frame_stride={options.frame_stride} frames, so no window "
                f"has a target. The longest has {table.lengths.max()}."
            )
        if not self._long_enough.all():
            log.warning("%d demo(s) are too short to have a target, and are left out.", (~self._long_enough).sum())
        self._position = numbers(f"{inputs[0].path}: obs/ee_pos", table.columns[POSITION], (table.starts[-1], 3))
        self._euler, self._six = _rotations(table.columns[QUATERNION], options.quat_order)
        self._tasks = np.array([demo.details["task_name"] for demo in table.episodes], object)
        self._splits = np.array([str(inputs[origin].split) for origin in table.origins])
        self._instructions = table.words["task"][table.columns["task"][table.starts[:-1]]]
        self._per_demo = {
            "world_to_camera": np.stack([_resized_camera(demo, options.size) for demo in table.episodes]),
            "camera_valid": np.array([demo.details["world_to_camera"] is not None for demo in table.episodes]),
        }
        self._demo_of_run = runs = np.flatnonzero(self._long_enough)
        self.groups = np.array([self._key_of(demo) for demo in runs.tolist()])
        self.origins, self.strata = table.origins[runs], self._tasks[runs].astype(str)
        self.stated_sides = np.array([demo.side for demo in table.episodes])[runs]
        self.run_lengths = table.lengths[runs] - options.frame_stride
        self._first_row = offsets_of(self.run_lengths)

    def _key_of(self, demo: int) -> str:
        name = self.table.episodes[demo].name.rpartition("/")[2]
        return recording_key(f"{self._tasks[demo]}/{name}", self._position[self.table.frames_of(demo)])

    def identify(self, keys: np.ndarray) -> np.ndarray:
        return digests_of(keys)

    def select(self, sides: np.ndarray) -> np.ndarray:
        options, runs, wanted = self.options, self._demo_of_run, np.ones(len(self._tasks), bool)
        if options.tasks is not None:
            ids, _ = task_ids(self.table.episodes, self._splits.tolist(), None)
            wanted = has_task(self._where, options.tasks, self._tasks.tolist(), ids)
        kept = np.zeros(len(runs), bool)
        for split in np.unique(self._splits):  # each given split has its own `max_demos`
            among = (wanted & (self._splits == split))[runs]
            kept |= keep_at_most(options.max_demos, self.groups, sides, self.strata, among)
        self._chosen = np.zeros_like(wanted)
        self._chosen[runs[kept]] = True
        self._per_demo["demo_idx"] = np.cumsum(self._chosen | (wanted & ~self._long_enough), dtype=np.int64) - 1
        self.frames = EpisodeFrames(self.table, AGENT_VIEW, self._chosen, options.size, self._frame_cache)
        return np.repeat(kept, np.diff(self._first_row))

    @property
    def task_names(self) -> dict[int, str]:
        """The name of each `task_id` that is loaded."""
        return dict(zip(self._per_demo["task_id"][self._chosen].tolist(), self._tasks[self._chosen], strict=True))

    def _run_of(self, rows: np.ndarray) -> np.ndarray:
        return self._first_row.searchsorted(rows, "right") - 1

    def _frames_in(self, rows: np.ndarray) -> np.ndarray:
        """For each frame, whether its demo has any of these rows."""
        demos = np.bincount(self._demo_of_run[self._run_of(rows)], minlength=len(self._tasks)) > 0
        return np.repeat(demos, self.table.lengths)

    def fit(self, rows: np.ndarray, stored: dict[str, Any] | None) -> dict[str, Any]:
        if self.options.bounds is not None:
            bounds = self.options.bounds
        elif stored:
            bounds = np.array(stored["bounds"])
        else:
            frames = self._frames_in(rows) if len(rows) else np.repeat(self._chosen, self.table.lengths)
            low, high = self._position[frames].min(0), self._position[frames].max(0)
            margin = np.maximum((high - low) * MARGIN_SHARE, LEAST_MARGIN)
            bounds = np.stack([low - margin, high + margin])
        self.bounds = bounds.astype(np.float32)
        points, corners = torch.from_numpy(self._position), torch.from_numpy(self.bounds)
        self._per_target = {
            "target_eef_world": self._position,
            "target_grip": self.table.columns[GRIPPER],
            "target_rot_euler": self._euler,
            "target_rot_6d": self._six,
            "target_voxel_idx": voxel_index(points, corners, self.options.grid).numpy(),
            "in_volume": in_volume(points, corners).numpy(),
        }
        volume = {"bounds": self.bounds.tolist(), "grid": list(self.options.grid)}
        if stored and (earlier := {key: stored[key] for key in volume}) != volume:
            log.warning(
                "Voxel indices change their meaning: the checkpoint has %s, and you passed %s.", earlier, volume
            )
        ids, tasks = task_ids(self.table.episodes, self._splits.tolist(), (stored or {}).get("tasks"))
        self._per_demo["task_id"] = np.array(ids, np.int64)
        return volume | {"tasks": tasks}

    def _demo_and_frame(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        run = self._run_of(rows)
        return self._demo_of_run[run], rows - self._first_row[run]

    def read(self, rows: np.ndarray, context: Context) -> Batch:
        options, (demo, now) = self.options, self._demo_and_frame(rows)
        first, last = self.table.starts[demo, None], self.table.lengths[demo, None] - 1
        past = now[:, None] + np.arange(1 - options.n_past, 1)
        future = now[:, None] + options.frame_stride * np.arange(1, options.t_future + 1)
        targets = first + np.minimum(future, last)
        return {
            "past_eef_world": self._position.take(first + np.maximum(past, 0), 0),
            "past_mask": past >= 0,
            "current_eef_world": self._position.take(first[:, 0] + now, 0),
            **{key: values.take(targets, 0) for key, values in self._per_target.items()},
            "valid_mask": future <= last,
            "bounds": self.bounds[None].repeat(len(rows), 0),
            "start_t": now,
            **{key: values.take(demo, 0) for key, values in self._per_demo.items()},
            "instruction": self._instructions[demo].tolist(),
        }

    def load(self, outlines: list[Part]) -> list[Batch]:
        return [
            with_first(batch, {"rgb": self.frames.read(*self._demo_and_frame(context.rows), context.will_move)})
            for batch, context in outlines
        ]

    def finish(self, batch: Batch, context: Context) -> Batch:
        return batch | {"rgb": normalize_images(batch["rgb"], self.options.size, IMAGENET_MEAN, IMAGENET_STD)}

    def describe(self, rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        inside = self._per_target["in_volume"]
        return {
            "tasks": len(self.task_names),
            "demos": int(self._chosen.sum()),
            "demos_too_short": int((~self._long_enough).sum()),
            "frames_per_demo": spread(self.table.lengths[self._chosen]),
            "bounds": {"low": self.bounds[0].tolist(), "high": self.bounds[1].tolist()},
            "share_inside_bounds": {
                split: inside[self._frames_in(chosen)].mean().item() for split, chosen in rows.items() if len(chosen)
            },
            "frames_cached": self.frames.store.cached_share(),
        }

    def check_files(self) -> None:
        self.frames.check_files()

    def scan(self) -> None:
        self.frames.store.scan()

    def fill_cache(self) -> None:
        self.frames.store.fill()
