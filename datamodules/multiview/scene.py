"""A scene as a reader describes it: file names and arrays, in one convention.

Poses are camera to world. Axes are OpenCV's: x right, y down, z forward. Pixel centres lie on integers.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

FileName = str | Path


@dataclass
class View:
    """One camera's N frames. File names are absolute, or relative to the scene's folder.

    Args:
        images: One image file a frame, one video file, or RGB pixels as uint8 (N, H, W, 3). Here and below, a
            tensor or a list of one array a frame serves as an array.
        poses: Camera-to-world matrices, (N, 4, 4) or (N, 3, 4). A pose that is unknown is NaN.
        K: Intrinsics in pixels: (3, 3), or (N, 3, 3) if they vary. Unknown intrinsics are NaN.
        name: What `cameras` and `reference_camera` call this view. Unset, it is the view's number.
        size: The (H, W) that `K` was calibrated for, or (N, 2). Unset, `K` is for the images as they are.
        distortion: OpenCV's `k1 k2 p1 p2`, then optionally `k3` and `k4 k5 k6`: one row, or one a frame.
        fisheye: Whether the lens follows OpenCV's fisheye model, with `distortion` as `k1 k2 k3 k4`.
        depth: One file a frame (None where a frame has no depth), or an array (N, h, w). Depth is z.
        depth_unit: Metres per stored value. Unset, integers are millimetres and floats are metres.
        depth_K: The (3, 3) intrinsics of the depth maps at their own size, if they are not a resized `K`.
        masks: One image file a frame (None where all is valid), or an array (N, h, w). Zero means invalid.
        K_known: False if `K` is an assumption. The batch reports it as `intrinsics_valid`.
        on_white: Whether transparent images are laid over white. Otherwise transparency is dropped.
    """

    images: Sequence[FileName] | FileName | np.ndarray
    poses: ArrayLike
    K: ArrayLike
    _: KW_ONLY
    name: str | None = None
    size: ArrayLike | None = None
    distortion: ArrayLike | None = None
    fisheye: bool | Sequence[bool] = False
    depth: Sequence[FileName | None] | np.ndarray | None = None
    depth_unit: float | None = None
    depth_K: ArrayLike | None = None
    masks: Sequence[FileName | None] | np.ndarray | None = None
    K_known: bool = True
    on_white: bool = False


@dataclass
class Scene:
    """Views that were filmed together, and so have the same number of frames.

    Args:
        views: The cameras, in order.
        fps: Frames a second, or 0 if the frames have no rate.
        room: A name for the place. Scenes of one room are one group, and so stay in one split.
        splits: For each frame, "train", "val" or "test" if the capture assigns it, else None.
    """

    views: Sequence[View]
    _: KW_ONLY
    fps: float = 0.0
    room: str | None = None
    splits: Sequence[str | None] | None = None


@dataclass(kw_only=True)
class StoredScene(Scene):
    """A scene from a built-in reader, which also says what it was read from.

    Args:
        folder: What the file names are relative to.
        calibration: The file to name in a message about the cameras.
        key: The recording's `name#digest`.
        room_key: The `name#digest` of the room, if it has one that survives a rename.
        sources: Every other file or folder whose change would change the scene.
        pose_files: If the one view has a pose file a frame, their names. There are too many of these to look at
            in every set-up, so they are not among `sources`.
        barred: For each frame, whether a file keeps it from training although `splits` does not say so.
    """

    folder: Path
    calibration: Path
    key: str
    room_key: str | None = None
    sources: Sequence[FileName] = ()
    pose_files: Sequence[str] | None = None
    barred: Sequence[bool] | None = None


def pinhole(fx: ArrayLike, fy: ArrayLike, cx: ArrayLike, cy: ArrayLike) -> np.ndarray:
    """The intrinsic matrix (3, 3), or (N, 3, 3) for arrays of N values."""
    K = np.zeros((*np.broadcast(fx, fy, cx, cy).shape, 3, 3))
    K[..., 0, 0], K[..., 1, 1], K[..., 0, 2], K[..., 1, 2], K[..., 2, 2] = fx, fy, cx, cy, 1
    return K
