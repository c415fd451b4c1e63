"""A row is one frame of an episode, with a window of frames around it for the keys that ask for one."""

import copy
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from datamodules.core.context import Context
from datamodules.core.errors import DataError, log, printable
from datamodules.core.index import name_inputs
from datamodules.core.sides import SPLITS
from datamodules.core.source import Batch, Part, Source, spread, with_first
from datamodules.core.splitting.selection import keep_at_most
from datamodules.core.storage.cache import Cache
from datamodules.core.storage.paths import Input
from datamodules.episodes.discovery import files_of, read_episodes
from datamodules.episodes.episode import ACTION, STATE
from datamodules.episodes.request import find_key
from datamodules.episodes.table import cached_table
from datamodules.episodes.tasks import SHOWN_TASKS, has_task, number_tasks
from datamodules.robot.cameras import CameraFrames
from datamodules.robot.normalization import Scaling, statistics_of
from datamodules.robot.options import Options

READ_BYTES = 4 << 20  # about so much of the features is read in one call and then cut into batches
MOST_ROWS_AT_ONCE, MOST_ROWS_WITH_CAMERAS = 4096, 512


def _episodes_in_order(sides: np.ndarray, chosen: np.ndarray) -> dict[str, np.ndarray]:
    """The episodes of each split that is not shuffled. Predict has them all, unless it has its own."""
    episodes = {split: np.flatnonzero(chosen & (sides == SPLITS.index(split))) for split in ("val", "test", "predict")}
    return episodes if len(episodes["predict"]) else episodes | {"predict": np.flatnonzero(chosen)}


class RobotSource(Source):
    group_name = "episode"

    def __init__(
        self, inputs: Sequence[Input], options: Options, cache: Cache, cache_frames: bool, batch_size: int
    ) -> None:
        self.options, self._where = options, name_inputs(inputs).removesuffix(": ")
        files = [file for item in inputs for file in files_of(item.path)]
        read = partial(read_episodes, request=options.request)
        self.table = table = cached_table(inputs, read, files, vars(options.request), cache)
        for key, reason in table.left_out.items():
            log.warning("%s is left out: %s.", printable(key), reason)
        episodes = table.episodes
        self.groups = np.array([episode.digest for episode in episodes])
        self.origins, self.run_lengths = table.origins, table.lengths
        self.stated_sides = np.array([episode.side for episode in episodes])
        self._episode_tasks = table.words["task"][table.columns["task"][table.starts[:-1]]]
        self.strata = self._episode_tasks
        numbers = np.array([episode.number for episode in episodes], np.int64)
        self.episode_numbers = numbers if len(np.unique(numbers)) == len(numbers) else np.arange(len(numbers))
        stated = {task: number for episode in reversed(episodes) for task, number in episode.task_numbers.items()}
        self._own_task_numbers = {task: stated.get(task) for task in table.words["task"]}
        self._number_tasks(None)
        self._chosen = np.ones(len(episodes), bool)
        self._episodes_in_order: dict[str, np.ndarray] = {}

        cameras, numeric = list(episodes[0].cameras), [key for key in table.columns if key not in table.words]
        self.windows = {
            self._key("windows", name, [*cameras, *numeric]): np.array(offsets, np.int64)
            for name, offsets in options.windows.items()
        }
        self._methods = self._methods_of(options.normalize, numeric)
        self.scalings: dict[str, Scaling | None] = {}
        self._frame_cache, self._batch_size = cache if cache_frames else None, batch_size
        self._in_blocks = options.shuffle_block > 1
        self.cameras: dict[str, CameraFrames] = {}
        row_bytes = sum(x[0].nbytes * len(self.windows.get(key, [0])) for key, x in table.columns.items())
        self.rows_per_read = min(MOST_ROWS_WITH_CAMERAS if cameras else MOST_ROWS_AT_ONCE, READ_BYTES // row_bytes)
        self.cheap_reads = not cameras
        self.rows_per_load = 1 if cameras else 0

    def _key(self, argument: str, name: str, keys: Collection[str]) -> str:
        if len(found := find_key(name, keys)) != 1:
            raise DataError(f"{self._where}: {argument} names {name!r}, which must be one of: {', '.join(keys)}.")
        return found[0]

    def _methods_of(self, normalize: str | Mapping[str, str] | None, numeric: list[str]) -> dict[str, str]:
        """How each key is normalised."""
        if not isinstance(normalize, str):
            return {self._key("normalize", name, numeric): method for name, method in (normalize or {}).items()}
        if not (keys := [key for key in (STATE, ACTION) if key in numeric]):
            raise DataError(
                f"{self._where}: has no {STATE} or {ACTION} to normalise. Give normalize as a dict by key, of: "
                f"{', '.join(numeric)}."
            )
        return dict.fromkeys(keys, normalize)

    def _number_tasks(self, known: Mapping[str, int] | None) -> None:
        self.task_numbers = number_tasks(self._own_task_numbers, known)
        self._task_indices = np.array([self.task_numbers[task] for task in self.table.words["task"]], np.int64)

    def label(self, key: Any) -> str:
        first = next(episode for episode in self.table.episodes if episode.digest == key)
        return f"{first.number} ({key})"

    def select(self, sides: np.ndarray) -> np.ndarray | None:
        among = None
        if self.options.tasks is not None:
            numbers, words = number_tasks(self._own_task_numbers), self.table.words["task"].tolist()
            wanted = has_task(self._where, self.options.tasks, words, [numbers[task] for task in words])
            among = np.logical_or.reduceat(wanted[self.table.columns["task"]], self.table.starts[:-1])
        chosen = keep_at_most(self.options.max_episodes, self.groups, sides, among=among)
        if not self.cameras or (chosen != self._chosen).any():
            self.cameras = {key: self._open_camera(key, chosen) for key in self.table.episodes[0].cameras}
        self._chosen = chosen
        self._episodes_in_order = _episodes_in_order(sides, chosen)
        return None if chosen.all() else np.repeat(chosen, self.table.lengths)

    def _open_camera(self, key: str, chosen: np.ndarray) -> CameraFrames:
        size, block = self.options.size, self.options.shuffle_block
        return CameraFrames(
            self.table, key, chosen, self.windows.get(key), size, self._frame_cache, block, self._batch_size
        )

    def fit(self, rows: np.ndarray, stored: dict[str, Any] | None) -> dict[str, Any]:
        stored, columns = stored or {}, self.table.columns
        self._number_tasks(stored.get("tasks"))
        methods, earlier = self._methods, stored.get("normalize", {})
        if self.options.normalize is None:
            methods = {key: method for key, method in earlier.items() if key in columns}
        elif stored and methods != earlier:
            log.warning(
                "Values change their meaning: the checkpoint has normalize=%s, and you passed %s.", earlier, methods
            )
        stats = dict(stored.get("stats", {}))
        for key in dict.fromkeys([STATE, ACTION, *methods]):
            if key in stats and key in columns and np.shape(stats[key]["mean"]) != columns[key].shape[1:]:
                raise DataError(
                    f"{self._where}: {key} has shape {columns[key].shape[1:]}, but the checkpoint's statistics have "
                    f"{np.shape(stats[key]['mean'])}."
                )
            if key not in stats and key in columns and key not in self.table.words and len(rows):
                stats[key] = statistics_of(columns[key], rows)
                if not np.isfinite(stats[key]["std"]).all():
                    raise DataError(f"{self._where}: {key} has values that are not finite, so it cannot be normalised.")
        # With no training rows there are no statistics yet. A checkpoint may still bring them.
        self.scalings = {key: Scaling.of(stats[key], how) if key in stats else None for key, how in methods.items()}
        return {"stats": stats, "normalize": methods, "tasks": self.task_numbers}

    def row_shapes(self) -> dict[str, list[int]]:
        """The shape that a row has for each camera and each feature of numbers."""
        shapes = {key: [1 if camera.depth else 3, *camera.size] for key, camera in self.cameras.items()}
        shapes |= {key: list(x.shape[1:]) for key, x in self.table.columns.items() if key not in self.table.words}
        return {
            key: [len(self.windows[key]), *shape] if key in self.windows else shape for key, shape in shapes.items()
        }

    def read(self, rows: np.ndarray, context: Context) -> Batch:
        table = self.table
        batch: Batch = {}
        episodes = table.episode_of(rows)
        first, last = table.starts[episodes], table.starts[episodes + 1] - 1
        places, pads = {}, {}
        for key, offsets in self.windows.items():
            wanted = rows[:, None] + offsets
            places[key] = np.minimum(np.maximum(wanted, first[:, None]), last[:, None])
            pads[f"{key}_is_pad"] = places[key] != wanted
        for key, column in table.columns.items():
            values = column.take(places.get(key, rows), 0)
            if key == "task":
                batch["task_index"] = self._task_indices[values]
            if key in table.words:
                batch[key] = table.words[key][values].tolist()
            else:
                batch[key] = self._normalized(key, values) if key in self.scalings else values
        return batch | {"episode_index": self.episode_numbers[episodes]} | pads

    def load(self, outlines: list[Part]) -> list[Batch]:
        return [with_first(batch, self._pictures(context)) for batch, context in outlines]

    def _pictures(self, context: Context) -> Batch:
        episodes = self.table.episode_of(context.rows)
        now, order = context.rows - self.table.starts[episodes], self._episodes_in_order.get(context.split)
        in_blocks = self._in_blocks and context.training
        return {key: camera.read(episodes, now, context, in_blocks, order) for key, camera in self.cameras.items()}

    def _normalized(self, key: str, values: np.ndarray) -> np.ndarray:
        if (scaling := self.scalings[key]) is None:
            raise DataError(
                f"{self._where}: normalize needs statistics from training episodes, and there are none. Give a train "
                "split, or load a checkpoint."
            )
        return scaling.apply(values.astype(np.float32, copy=False))

    def finish(self, batch: Batch, context: Context) -> Batch:
        return batch | {key: camera.finish(batch[key]) for key, camera in self.cameras.items()}

    def by_row(self) -> "RobotSource":
        """Another loader draws rows in an order of its own, in which the rest of a decoded block would be wasted."""
        alone = copy.copy(self)
        alone._in_blocks, alone._episodes_in_order = False, {}
        return alone

    def describe(self, rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        table, chosen = self.table, np.flatnonzero(self._chosen)
        tasks = Counter(self._episode_tasks[chosen].tolist())
        facts: dict[str, Any] = {
            "format": sorted({episode.format for episode in table.episodes}),
            "episodes": len(chosen),
            "frames_per_episode": spread(table.lengths[chosen]),
            "fps": table.episodes[0].fps,
            "tasks": len(tasks),
            "episodes_per_task": dict(tasks.most_common(SHOWN_TASKS)),
            "cameras": {key: "{} x {}".format(*table.episodes[0].cameras[key].size) for key in self.cameras},
            "features": {
                key: "text" if key in table.words else list(x.shape[1:] or [1]) for key, x in table.columns.items()
            },
        }
        if ACTION in table.columns and ACTION not in table.words:
            found = statistics_of(table.columns[ACTION], np.flatnonzero(np.repeat(self._chosen, table.lengths)))
            facts |= {"action_min": found["min"], "action_max": found["max"]}
        if table.left_out:
            facts["left_out"] = table.left_out
        return facts | {
            "frames_cached": {key: camera.frames.store.cached_share() for key, camera in self.cameras.items()}
        }

    def check_files(self) -> None:
        for camera in self.cameras.values():
            camera.frames.check_files()

    def scan(self) -> None:
        for camera in self.cameras.values():
            camera.frames.store.scan()

    def fill_cache(self) -> None:
        for camera in self.cameras.values():
            camera.frames.store.fill()
