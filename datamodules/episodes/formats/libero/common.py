"""What LIBERO's two formats have in common: the list of its tasks, and checks of poses and cameras."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np

from datamodules.core.errors import DataError
from datamodules.episodes.episode import CAMERA_PREFIX, as_column, finite
from datamodules.media.track import Size

POSITION, QUATERNION, GRIPPER = "observation.ee_pos", "observation.ee_quat", "action.gripper"
AGENT_VIEW = CAMERA_PREFIX + "agentview_rgb"


@cache
def suites() -> dict[str, list[str]]:
    """The names of each suite's tasks in order of number, as LIBERO (Liu et al., MIT licence) lists them."""
    return json.loads(Path(__file__).with_name("tasks.json").read_bytes())


@cache
def task_numbers() -> dict[str, int]:
    """Each task's number within its suite."""
    return {name: number for names in suites().values() for number, name in enumerate(names)}


def instruction_of(name: str) -> str:
    """A task's name is its instruction, after the name of a scene in some suites."""
    return re.sub(r"^[A-Z_]+SCENE\d+_", "", name).replace("_", " ")


def numbers(where: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`array` as float32, if it has this shape and only finite numbers."""
    if array.dtype.kind not in "fiub" or array.shape != shape:
        raise DataError(
            f"{where}: has shape {array.shape} and type {array.dtype}, where numbers of shape {shape} are needed. "
            "Each pose array needs one row for each frame."
        )
    return finite(where, as_column(array).astype(np.float32))


def quaternions(where: str, array: np.ndarray, count: int) -> np.ndarray:
    array = numbers(where, array, (count, 4))
    if (zero := np.abs(array).max(1, initial=0) < 1e-6).any():
        raise DataError(f"{where}: row {zero.argmax()} is a zero quaternion, which is no rotation.")
    return array


def projection(axes: np.ndarray, position: np.ndarray, fovy: float, size: Size) -> np.ndarray:
    """World to pixels, for a camera whose OpenCV axes are the columns of `axes`. `fovy` is in degrees."""
    focal = size[0] / 2 / np.tan(np.radians(fovy) / 2)
    K = np.array([[focal, 0, size[1] / 2], [0, focal, size[0] / 2], [0, 0, 1]])
    return np.vstack([K @ np.column_stack([axes.T, -axes.T @ position]), [0, 0, 0, 1]]).astype(np.float32)
