"""robomimic's HDF5 files, and those of MimicGen, RoboCasa and Isaac Lab, which follow it.

Observation `t` is from before action `t`, and pictures are stored upright.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import h5py

from datamodules.episodes.episode import STATE, Episode
from datamodules.episodes.formats.hdf5 import Arrays, control_rate, demo_arrays, each_demo, json_attribute
from datamodules.episodes.request import Request

_ARM = re.compile(r"observation\.robot\d+_(eef_pos|eef_quat|gripper_qpos)")


def _usual_state(arrays: Arrays) -> list[str]:
    """Each arm's position, quaternion and fingers. In a file that has none of those, every observed vector."""
    if STATE in arrays.numbers:
        return []
    vectors = sorted(key for key, x in arrays.numbers.items() if key.startswith("observation.") and x.ndim <= 2)
    return [key for key in vectors if _ARM.fullmatch(key)] or vectors


def read(file: Path, content: h5py.File, request: Request) -> Iterator[Episode]:
    """The task is the demo's own language, as RoboCasa stores it, or else the file's, or the environment's name."""
    data = content["data"]
    fps = control_rate(file, data)
    language = json_attribute(file, data, "problem_info").get("language_instruction")
    general_task = language or json_attribute(file, data, "env_args").get("env_name") or ""

    def read_demo(demo: h5py.Group, number: int) -> Episode:
        arrays = demo_arrays(file, demo)
        task = str(json_attribute(file, demo, "ep_meta").get("lang") or general_task)
        return arrays.episode(request, "robomimic", number, fps, task, _usual_state(arrays))

    return each_demo(file, content, read_demo)
