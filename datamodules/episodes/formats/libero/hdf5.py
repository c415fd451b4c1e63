"""LIBERO's HDF5 files, one a task: as LIBERO publishes them, and as OpenVLA regenerates them (`no_noops`).

LIBERO recorded `obs[t]` after `actions[t]`, so the command that follows it is `actions[t + 1]`. No command follows
the last observation, which is therefore left out. OpenVLA records `obs[t]` before `actions[t]`, and writes no
attributes, by which its files are known. Both store pictures bottom row first, as OpenGL renders them.
"""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
from scipy.spatial.transform import Rotation

from datamodules.core.errors import DataError, reading
from datamodules.episodes.episode import ACTION, Episode, text_of_name
from datamodules.episodes.formats.hdf5 import (
    Arrays,
    control_rate,
    demo_arrays,
    each_demo,
    json_attribute,
    text_attribute,
)
from datamodules.episodes.formats.libero.common import (
    AGENT_VIEW,
    GRIPPER,
    POSITION,
    QUATERNION,
    instruction_of,
    numbers,
    projection,
    quaternions,
    task_numbers,
)
from datamodules.episodes.request import Request
from datamodules.media.track import Size

_ORIENTATION, _ROBOT_STATES = "observation.ee_ori", "observation.robot_states"
_USUAL_STATE = (POSITION, _ORIENTATION, "observation.gripper_states")
_OWN_ATTRIBUTES = {"bddl_file_name", "problem_info", "macros_image_convention"}


def is_libero(data: h5py.Group, demo: h5py.Group) -> bool:
    """LIBERO has robomimic's layout, and its own names for observations."""
    names = [f"obs/{name}" in demo for name in ("ee_pos", "agentview_rgb")]
    return all(names) or (any(names) and not _OWN_ATTRIBUTES.isdisjoint(data.attrs))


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


def _add_derived(arrays: Arrays) -> None:
    """The hand's XYZW quaternion and the gripper's command, which the folders of frames hold as arrays."""
    length = arrays.rows - arrays.lag

    def stored_quaternion() -> np.ndarray:
        place = arrays.place("robot_states")
        return quaternions(place, numbers(place, arrays.load(_ROBOT_STATES), (length, 9))[:, 5:], length)

    def converted_quaternion() -> np.ndarray:
        vectors = numbers(arrays.place("obs/ee_ori"), arrays.load(_ORIENTATION), (length, 3))
        return Rotation.from_rotvec(vectors).as_quat().astype(np.float32)

    def gripper() -> np.ndarray:
        return numbers(arrays.place("actions"), arrays.load(ACTION), (length, 7))[:, 6].clip(-1, 1)

    if _ROBOT_STATES in arrays.numbers:
        arrays.derived[QUATERNION] = stored_quaternion
    elif _ORIENTATION in arrays.numbers:
        arrays.derived[QUATERNION] = converted_quaternion
    if arrays.numbers[ACTION].shape[1:] == (7,):
        arrays.derived[GRIPPER] = gripper
    else:
        arrays.left_out[GRIPPER] = f"actions has shape {arrays.numbers[ACTION].shape}, not (T, 7)"


def read(file: Path, content: h5py.File, request: Request, with_camera: bool = False) -> Iterator[Episode]:
    """`with_camera` builds `world_to_camera` from each demo's model, which is slow."""
    data = content["data"]
    name, stated = text_of_name(file.stem.removesuffix("_demo")), Path(text_attribute(data, "bddl_file_name")).stem
    listed = next((task for task in (name, stated) if task in task_numbers()), None)
    language = json_attribute(file, data, "problem_info").get("language_instruction")
    language = "".join(map(str, language)) if isinstance(language, list) else language
    instruction = str(language or instruction_of(listed or name)).strip('"')
    upside_down = text_attribute(data, "macros_image_convention") != "opencv"
    fps, described = control_rate(file, data), not _OWN_ATTRIBUTES.isdisjoint(data.attrs) or "env_args" in data.attrs

    def read_demo(demo: h5py.Group, number: int) -> Episode:
        regenerated = not (described or "model_file" in demo.attrs or "init_state" in demo.attrs)
        arrays = demo_arrays(file, demo, lag=0 if regenerated else 1)
        for key in [key for key in arrays.pictures if key.endswith("_depth")]:
            del arrays.pictures[key]
            arrays.left_out[key] = "it is the renderer's depth buffer, which is not in metres"
        _add_derived(arrays)
        format = "LIBERO no_noops" if regenerated else "LIBERO"
        state = [key for key in _USUAL_STATE if key in arrays.numbers]
        episode = arrays.episode(request, format, number, fps, instruction, state, flip_vertical=upside_down)
        episode.task_numbers = {instruction: task_numbers()[listed]} if listed else {}
        episode.details = {"task_name": name, "listed_task": listed, "world_to_camera": None}
        if with_camera and "model_file" in demo.attrs:
            size = episode.cameras[AGENT_VIEW].size
            matrix = _projection(f"{episode.where} model_file", text_attribute(demo, "model_file"), size)
            episode.details["world_to_camera"] = matrix.tolist()
        return episode

    return each_demo(file, content, read_demo)
