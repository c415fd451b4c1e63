"""Demos as folders: `<benchmark>/task_<n>/demo_<n>/`, with `frames/` and one `.npy` an array."""

import os
import re
from itertools import pairwise
from pathlib import Path

import numpy as np

from datamodules.core.errors import DataError, reading
from datamodules.core.storage.mapped import load_npy
from datamodules.core.storage.paths import is_stray
from datamodules.episodes.episode import Episode, Footage, steady_columns, text_of_name
from datamodules.episodes.formats.hdf5 import DEMO
from datamodules.episodes.formats.libero.common import (
    AGENT_VIEW,
    GRIPPER,
    POSITION,
    QUATERNION,
    instruction_of,
    numbers,
    quaternions,
    suites,
)
from datamodules.media.images import IMAGE_SUFFIXES, read_header

FPS = 20.0
_TASK = re.compile(r"task_(\d+)", re.IGNORECASE)
_FRAME = re.compile(rf"(?:[a-z]+[_-]?)?(\d+)(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})", re.IGNORECASE)


def is_demo(path: Path) -> bool:
    return bool(DEMO.fullmatch(path.name) and _TASK.fullmatch(path.parent.name)) and path.is_dir()


def _frame_names(folder: Path) -> list[str]:
    """The numbered images, in order. Anything else in the folder is not a frame."""
    with reading(folder, "a folder"):
        matches = [_FRAME.fullmatch(name) for name in os.listdir(folder) if not is_stray(name)]  # noqa: PTH208
    frames = sorted((int(match[1]), match[0]) for match in matches if match)
    if not frames:
        raise DataError(f"{folder}: holds no numbered PNG or JPEG frame.")
    for (number, name), (next_number, next_name) in pairwise(frames):
        if next_number == number:
            raise DataError(f"{folder}: {name} and {next_name} are both frame {number}. Keep one of them.")
        if next_number != number + 1:
            raise DataError(f"{folder}: frame {number + 1} is missing, between {name} and {next_name}.")
    return [name for _, name in frames]


def read(folder: Path) -> Episode:
    """A folder states no instruction, so a task that LIBERO does not list has an empty one."""
    names = _frame_names(folder / "frames")
    length, size = len(names), read_header(folder / "frames" / names[0]).size

    def load(name: str) -> tuple[str, np.ndarray]:
        return str(folder / f"{name}.npy"), load_npy(folder / f"{name}.npy")

    camera = numbers(*load("world_to_cam"), (4, 4))
    if np.linalg.matrix_rank(camera[:3, :3]) < 3:
        raise DataError(f"{folder / 'world_to_cam.npy'}: is singular, so it is no camera.")
    suite, number = text_of_name(folder.parent.parent.name), int(folder.parent.name[len("task_") :])
    listed = dict(enumerate(suites().get(suite, []))).get(number)
    instruction = instruction_of(listed or "")
    columns = {
        POSITION: numbers(*load("eef_pos"), (length, 3)),
        QUATERNION: quaternions(*load("eef_quat"), length),
        GRIPPER: numbers(*load("gripper"), (length,)),
    }
    return Episode(
        format="LIBERO frames",
        file=str(folder.parent),
        name=folder.name,
        number=int(folder.name[len("demo_") :]),
        length=length,
        fps=FPS,
        columns=steady_columns(length, FPS, instruction) | columns,
        cameras={AGENT_VIEW: Footage("files", str(folder / "frames"), size, {"names": names})},
        task_numbers={instruction: number},
        details={
            "task_name": f"{suite}/{folder.parent.name}",
            "listed_task": listed,
            "world_to_camera": camera.tolist(),
        },
    )
