"""Demos in LIBERO's own HDF5 files, one file a task."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
from scipy.spatial.transform import Rotation

from datamodules.core.errors import DataError, Problems, reading
from datamodules.libero.demo import Demo, numbers, projection, quaternions
from datamodules.libero.folders import DEMO
from datamodules.media.tracks import Size, Track

SUFFIXES = (".hdf5", ".h5")


@cache
def _task_numbers() -> dict[str, int]:
    """Each task's number within its suite, as LIBERO (Liu et al., MIT licence) lists them."""
    suites = json.loads(Path(__file__).with_name("tasks.json").read_bytes())
    return {name: number for names in suites.values() for number, name in enumerate(names)}


@contextmanager
def _demos(file: Path) -> Iterator[h5py.Group]:
    with reading(file, "a LIBERO HDF5 file", KeyError, RuntimeError), h5py.File(file, "r", locking=False) as content:
        yield content["data"]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def task_of(file: Path) -> tuple[str, int | None]:
    """The task's name, and its number if it is one of LIBERO's."""
    name = file.stem.removesuffix("_demo")
    with _demos(file) as data:
        stated = Path(_text(data.attrs.get("bddl_file_name", ""))).stem
    return name, _task_numbers().get(name, _task_numbers().get(stated))


class Images(Track):
    def __init__(self, file: Path, dataset: h5py.Dataset, count: int, upside_down: bool) -> None:
        self.file, self.name, self.count, self.size = file, dataset.name, count, dataset.shape[1:3]
        self.step = -1 if upside_down else 1

    def files(self) -> Iterator[str | Path]:
        yield self.file

    def decode(self, frames: Sequence[int]) -> Iterator[np.ndarray]:
        with _demos(self.file) as data:
            dataset = data[self.name]
            together = frames[-1] - frames[0] == len(frames) - 1
            images = dataset[frames[0] : frames[-1] + 1] if together else [dataset[frame] for frame in frames]
        return (image[:: self.step, :, ::-1] for image in images)


def _projection(where: str, model: str, size: Size) -> np.ndarray:
    """World to pixels of the upright image, for the `agentview` camera of a MuJoCo model."""
    with reading(where, "a MuJoCo model", ElementTree.ParseError):
        camera = ElementTree.fromstring(model).find("worldbody/camera[@name='agentview']")
        if camera is None or {"euler", "axisangle", "xyaxes", "zaxis"} & camera.attrib.keys():
            raise DataError(f"{where}: has no agentview camera in its worldbody that is placed by pos and quat.")
        position = numbers(where, np.array(camera.get("pos", "0 0 0").split(), float), (3,))
        quaternion = numbers(where, np.array(camera.get("quat", "1 0 0 0").split(), float), (4,))
        axes = Rotation.from_quat(quaternion, scalar_first=True).as_matrix() * [1, -1, -1]  # OpenGL to OpenCV
        return projection(axes, position, float(camera.get("fovy", 45)), size)


def _read_demo(file: Path, group: h5py.Group, task: tuple[str, int], upside_down: bool) -> Demo:
    """`obs[t]` was recorded after `actions[t]`, so the command that follows it is `actions[t + 1]`.

    No command follows the last observation, which is therefore left out.
    """
    where = f"{file}: {group.name}"

    def load(name: str) -> tuple[str, np.ndarray]:
        if name not in group:
            raise DataError(f"{where}/{name}: is missing. Is this a robomimic file, or a raw recording?")
        return f"{where}/{name}", group[name] if name.endswith("_rgb") else group[name][()]

    place, images = load("obs/agentview_rgb")
    if images.ndim != 4 or images.shape[3] != 3 or images.dtype != np.uint8 or not images.size:
        raise DataError(f"{place}: has shape {images.shape} and type {images.dtype}, not (T, H, W, 3) uint8.")
    count = len(images)
    if "robot_states" in group:
        place, states = load("robot_states")
        quaternion = quaternions(place, numbers(place, states, (count, 9))[:, 5:], count)
    else:
        quaternion = Rotation.from_rotvec(numbers(*load("obs/ee_ori"), (count, 3))).as_quat()
    if "model_file" not in group.attrs:
        raise DataError(f"{where}: has no model_file attribute, from which the camera is built.")
    return Demo(
        *task,
        group.name.rpartition("/")[2],
        Images(file, images, count - 1, upside_down),
        numbers(*load("obs/ee_pos"), (count, 3))[:-1],
        quaternion[:-1],
        numbers(*load("actions"), (count, 7))[1:, 6].clip(-1, 1),
        _projection(f"{where} model_file", _text(group.attrs["model_file"]), images.shape[1:3]),
    )


def read_demos(file: Path, task: tuple[str, int], limit: int | None) -> list[Demo]:
    demos = []
    with _demos(file) as data, Problems() as problems:
        names = sorted((int(match[1]), name) for name in data if (match := DEMO.fullmatch(name)))
        if not names:
            raise DataError(f"{file}: holds no data/demo_<n> group.")
        upside_down = _text(data.attrs.get("macros_image_convention", "opengl")) != "opencv"
        for _, name in names[:limit]:
            with problems.collect():
                demos.append(_read_demo(file, data[name], task, upside_down))
    return demos
