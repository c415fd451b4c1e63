"""Demos as folders: `<benchmark>/task_<n>/demo_<n>/`, with `frames/` and one `.npy` an array."""

import os
import re
from itertools import pairwise
from pathlib import Path

import numpy as np

from datamodules.core.errors import DataError, reading
from datamodules.core.storage.mapped import load_npy
from datamodules.core.storage.paths import is_stray
from datamodules.libero.demo import Demo, numbers, quaternions
from datamodules.media.tracks import IMAGE_SUFFIXES, ImageFiles

DEMO = re.compile(r"demo_(\d+)", re.IGNORECASE)
_TASK = re.compile(r"task_(\d+)", re.IGNORECASE)
_FRAME = re.compile(rf"(?:[a-z]+[_-]?)?(\d+)(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})", re.IGNORECASE)


def is_demo(path: Path) -> bool:
    return bool(DEMO.fullmatch(path.name) and _TASK.fullmatch(path.parent.name)) and path.is_dir()


def task_of(folder: Path) -> tuple[str, int]:
    return f"{folder.parent.parent.name}/{folder.parent.name}", int(folder.parent.name[len("task_") :])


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


def read_demo(folder: Path) -> Demo:
    frames = ImageFiles(folder / "frames", _frame_names(folder / "frames"))

    def load(name: str) -> tuple[str, np.ndarray]:
        return str(folder / f"{name}.npy"), load_npy(folder / f"{name}.npy")

    camera = numbers(*load("world_to_cam"), (4, 4))
    if np.linalg.matrix_rank(camera[:3, :3]) < 3:
        raise DataError(f"{folder / 'world_to_cam.npy'}: is singular, so it is no camera.")
    return Demo(
        *task_of(folder),
        folder.name,
        frames,
        numbers(*load("eef_pos"), (frames.count, 3)),
        quaternions(*load("eef_quat"), frames.count),
        numbers(*load("gripper"), (frames.count,)),
        camera,
    )
