"""One validated demonstration, whichever format it came from."""

from dataclasses import dataclass

import numpy as np

from datamodules.core.errors import DataError
from datamodules.media.tracks import Size, Track


@dataclass
class Demo:
    """Entry `t` of each array goes with frame `t`. `gripper` is the command given after seeing that frame."""

    task: str
    task_id: int
    name: str
    frames: Track
    position: np.ndarray
    quaternion: np.ndarray
    gripper: np.ndarray
    world_to_camera: np.ndarray


def numbers(where: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`array` as float32, if it has this shape and only finite numbers."""
    if array.dtype.kind not in "fiub" or array.shape != shape:
        raise DataError(
            f"{where}: has shape {array.shape} and type {array.dtype}, where numbers of shape {shape} are needed. "
            "Each pose array needs one row for each frame."
        )
    with np.errstate(over="ignore"):
        array = array.astype(np.float32)
    if not np.isfinite(array).all():
        raise DataError(f"{where}: row {np.argwhere(~np.isfinite(array))[0, 0]} is not finite.")
    return array


def quaternions(where: str, array: np.ndarray, count: int) -> np.ndarray:
    array = numbers(where, array, (count, 4))
    if (zero := np.abs(array).max(1, initial=0) < 1e-6).any():
        raise DataError(f"{where}: row {zero.argmax()} is a zero quaternion, which is no rotation.")
    return array


def is_rigid(matrix: np.ndarray) -> bool:
    """Whether a camera matrix is an extrinsic, which gives metres, and not a projection, which gives pixels."""
    return np.allclose(matrix[:3, :3] @ matrix[:3, :3].T, np.eye(3), atol=1e-2)


def projection(axes: np.ndarray, position: np.ndarray, fovy: float, size: Size) -> np.ndarray:
    """World to pixels, for a camera whose OpenCV axes are the columns of `axes`. `fovy` is in degrees."""
    focal = size[0] / 2 / np.tan(np.radians(fovy) / 2)
    K = np.array([[focal, 0, size[1] / 2], [0, focal, size[0] / 2], [0, 0, 1]])
    return np.vstack([K @ np.column_stack([axes.T, -axes.T @ position]), [0, 0, 0, 1]]).astype(np.float32)
