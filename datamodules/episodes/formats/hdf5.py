"""What the formats that keep an episode's arrays in an HDF5 group have in common."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from datamodules.core.errors import DataError, Problems, reading
from datamodules.core.sides import NOWHERE
from datamodules.episodes.episode import (
    ACTION,
    CAMERA_PREFIX,
    SIDE_NAMES,
    STATE,
    DepthScale,
    Episode,
    Footage,
    as_column,
    complete_sides,
    digest_of,
    finite,
    steady_columns,
)
from datamodules.episodes.request import BOOKKEEPING, Request
from datamodules.media.hdf5 import Hdf5Images, hdf5_track, read_dataset

DEMO = re.compile(r"demo_(\d{1,18})", re.IGNORECASE)
MOST_VALUES_A_FRAME = 1 << 20
ROBOMIMIC_KEYS = {"actions": ACTION, "rewards": "next.reward", "dones": "next.done"}
SIMULATOR_KEYS = {"states": "states", "robot_states": "observation.robot_states"}
"""These are loaded only by name, because they repeat the observations and their width differs between tasks."""


def is_hdf5(path: Path) -> bool:
    return path.suffix.lower() in (".hdf5", ".h5") and not path.is_dir()


def text_attribute(item: h5py.HLObject, name: str) -> str:
    value = item.attrs.get(name, "")
    return value.decode() if isinstance(value, bytes) else str(value)


def json_attribute(file: Path, item: h5py.HLObject, name: str) -> dict[str, Any]:
    """An attribute that holds a JSON object. It is empty if absent."""
    with reading(f"{file}: {item.name} attribute {name}", "JSON"):
        value = json.loads(text_attribute(item, name) or "{}")
    return value if isinstance(value, dict) else {}


def datasets_in(group: h5py.Group, name: str = ".", levels: int = 1) -> dict[str, h5py.Dataset]:
    """The arrays in a group's member `name`, which may be absent. Those of deeper `levels` are named `outer.inner`."""
    member, found = group.get(name), {}
    for key, item in member.items() if isinstance(member, h5py.Group) else ():
        if isinstance(item, h5py.Dataset) and item.shape:
            found[key] = item
        elif isinstance(item, h5py.Group) and levels > 1:
            found |= {f"{key}.{inner}": array for inner, array in datasets_in(item, levels=levels - 1).items()}
    return found


@dataclass
class Arrays:
    """The arrays of one episode by batch key, before any is read."""

    file: Path
    group: h5py.Group
    action_name: str
    numbers: dict[str, h5py.Dataset] = field(default_factory=dict)
    pictures: dict[str, h5py.Dataset] = field(default_factory=dict)
    derived: dict[str, Callable[[], np.ndarray]] = field(default_factory=dict)
    """Columns that are worked out from others."""
    left_out: dict[str, str] = field(default_factory=dict)
    lag: int = 0
    """1 if an observation was recorded after the action of its row. It is then paired with the next action."""

    def __post_init__(self) -> None:
        actions = self.group.get(self.action_name)
        if not isinstance(actions, h5py.Dataset):
            raise DataError(f"{self.place(self.action_name)}: is missing.")
        self.rows = actions.shape[0] if actions.shape else 0
        if self.rows <= self.lag:
            raise DataError(f"{self.place(self.action_name)}: has no action that follows an observation.")
        self.numbers[ACTION] = actions
        self._loaded: dict[str, np.ndarray] = {}

    def place(self, name: str) -> str:
        return f"{self.file}: {self.group.name.rstrip('/')}/{name}"

    def add(self, key: str, dataset: h5py.Dataset, optional: bool = False) -> None:
        """Adds an array of numbers, or notes why it cannot be one. An `optional` one need not describe the frames."""
        if key in BOOKKEEPING:
            self.left_out[f"{key} as stored"] = "every batch has a key of that name"
        elif optional and dataset.shape[0] != self.rows:
            self.left_out[key] = "it does not have one row for each action"
        elif dataset.dtype.kind not in "fiub":
            self.left_out[key] = "it is not numbers"
        elif dataset.ndim > 3 or math.prod(dataset.shape[1:]) > MOST_VALUES_A_FRAME:
            self.left_out[key] = f"a row of shape {dataset.shape[1:]} is no picture, and too large for a vector"
        else:
            self.numbers[key] = dataset

    def add_observation(self, name: str, dataset: h5py.Dataset) -> None:
        """Adds an observation, which its shape and name show to be a camera or numbers."""
        words = set(re.split("[_.]", name.lower()))
        colour = dataset.dtype == np.uint8 and dataset.ndim == 4 and dataset.shape[3] != 1
        depth = "depth" in words and dataset.ndim in (3, 4)
        strings = dataset.ndim == 1 and dataset.dtype.kind in "OS"
        padded_bytes = dataset.ndim == 2 and dataset.dtype == np.uint8
        if colour or depth or ((strings or padded_bytes) and words & {"image", "rgb"}):
            self.pictures[CAMERA_PREFIX + name] = dataset
        else:
            self.add(f"observation.{name}", dataset)

    def _check_rows(self, dataset: h5py.Dataset) -> None:
        if dataset.shape[0] != self.rows:
            raise DataError(
                f"{self.file}: {dataset.name}: has shape {dataset.shape}, but {self.action_name} has {self.rows:,} "
                "rows. Its rows could be paired with the wrong actions."
            )

    def load(self, key: str) -> np.ndarray:
        """A column, with one entry for each frame of the episode."""
        if key not in self._loaded:
            self._loaded[key] = self.derived[key]() if key in self.derived else self._read(key)
        return self._loaded[key]

    def _read(self, key: str) -> np.ndarray:
        dataset = self.numbers[key]
        self._check_rows(dataset)
        if dataset.dtype.kind not in "fiub":
            raise DataError(f"{self.file}: {dataset.name}: has type {dataset.dtype}, where numbers are needed.")
        values = as_column(read_dataset(dataset))
        return values[: self.rows - self.lag] if key.startswith("observation.") else values[self.lag :]

    def _footage(self, dataset: h5py.Dataset, orientation: Mapping[str, bool]) -> Footage:
        self._check_rows(dataset)
        track = hdf5_track(dataset, self.rows - self.lag)
        encoded = isinstance(track, Hdf5Images)
        options = {"name": dataset.name, "flip_vertical": orientation.get("flip_vertical", False)}
        if encoded:
            options["swap_red_blue"] = orientation.get("swap_red_blue", False)
        depth = None if track.channels == 3 else DepthScale(1.0 if dataset.dtype.kind == "f" else 0.001)
        if depth:
            options["dtype"] = track.dtype.name
        return Footage("hdf5 images" if encoded else "hdf5 frames", str(self.file), track.size, options, depth)

    def episode(
        self,
        request: Request,
        format: str,
        number: int,
        fps: float,
        task: str,
        usual_state: Sequence[str],
        **orientation: bool,
    ) -> Episode:
        """Reads what `request` asks for. `swap_red_blue` applies to encoded pictures alone."""
        file, length = str(self.file), self.rows - self.lag
        vital = [ACTION, *(usual_state or {STATE} & self.numbers.keys())]

        def load(key: str) -> np.ndarray:
            return finite(f"{file}: {self.numbers[key].name}", self.load(key)) if key in vital else self.load(key)

        digest = digest_of([self.load(key) for key in vital])
        keys = [*self.numbers, *self.derived]
        columns = request.columns_among(file, keys, self.left_out, load, usual_state, SIMULATOR_KEYS.values())
        if isinstance(state := columns.get(STATE), np.ndarray):
            finite(self.place(STATE), state)
        cameras = request.cameras_among(file, self.pictures, self.left_out)
        return Episode(
            format=format,
            file=file,
            name=self.group.name,
            number=number,
            length=length,
            fps=fps,
            columns=columns | steady_columns(length, fps, task),
            cameras={key: self._footage(self.pictures[key], orientation) for key in cameras},
            digest=digest,
            left_out=self.left_out if request.keys is None else {},
        )


def demo_arrays(file: Path, demo: h5py.Group, lag: int = 0) -> Arrays:
    """The arrays of a `data/demo_<n>` group, the layout that LIBERO took from robomimic.

    `next_obs` is a window of `obs`, so it is not offered.
    """
    arrays = Arrays(file, demo, "actions", lag=lag)
    if not isinstance(demo.get("obs"), h5py.Group):
        raise DataError(
            f"{arrays.place('obs')}: is missing. If this is a raw recording, robomimic's dataset_states_to_obs.py "
            "makes the observations."
        )
    for name, dataset in datasets_in(demo, "obs", levels=3).items():
        arrays.add_observation(name, dataset)
    for name, dataset in datasets_in(demo).items():
        if name != "actions":
            arrays.add((ROBOMIMIC_KEYS | SIMULATOR_KEYS).get(name, name), dataset, optional=True)
    for name, dataset in datasets_in(demo, "action_dict").items():
        arrays.add(f"{ACTION}.{name}", dataset)
    return arrays


def control_rate(file: Path, data: h5py.Group) -> float:
    """robosuite's `control_freq`, which is 20 unless the file says otherwise."""
    arguments = json_attribute(file, data, "env_args").get("env_kwargs")
    rate = arguments.get("control_freq") if isinstance(arguments, dict) else None
    if rate is not None and not (isinstance(rate, int | float) and 1e-6 < rate < 1e6):
        raise DataError(f"{file}: env_args has control_freq {rate!r}, which is no rate.")
    return float(rate or 20)


def each_demo(file: Path, content: h5py.File, read: Callable[[h5py.Group, int], Episode]) -> Iterator[Episode]:
    """`read(group, number)` for each demo in order of number, on the side that the file's `mask` gives it."""
    data = content["data"]
    names = sorted((int(match[1]), name) for name in data if (match := DEMO.fullmatch(str(name))))
    if not names:
        raise DataError(f"{file}: holds no data/demo_<n> group.")
    masked = _masked_sides(content)
    sides = complete_sides([masked.get(name, NOWHERE) for _, name in names])
    with Problems() as problems:
        for (number, name), side in zip(names, sides, strict=True):
            with problems.collect():
                if not isinstance(demo := data[name], h5py.Group):
                    raise DataError(f"{file}: /data/{name}: is not a group.")
                episode = read(demo, number)
                episode.side = side
                yield episode


def _masked_sides(content: h5py.File) -> dict[str, int]:
    """The demos that `mask/train`, `mask/valid` and `mask/test` list. One that two of them list is held out.

    A file that was cut from a larger one keeps its masks, so they may list demos that are absent.
    """
    masks = {name.lower(): mask for name, mask in datasets_in(content, "mask").items()}
    sides: dict[str, int] = {}
    for name in sorted(masks.keys() & SIDE_NAMES.keys(), key=SIDE_NAMES.__getitem__):
        listed = {demo.decode() if isinstance(demo, bytes) else str(demo) for demo in read_dataset(masks[name]).flat}
        sides |= dict.fromkeys(listed, SIDE_NAMES[name])
    return sides
