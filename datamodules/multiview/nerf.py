"""`transforms.json`, in the nerfstudio, instant-ngp and Blender dialects. Each file is one camera's sequence."""

import math
import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from natsort import natsorted

from datamodules.core.errors import DataError, Problems, log, reading
from datamodules.core.splitting.recordings import recording_key
from datamodules.core.storage.paths import in_order
from datamodules.media.tracks import IMAGE_SUFFIXES, ImageFiles, Size
from datamodules.multiview.lens import Lens, undistort
from datamodules.multiview.scene import DepthFiles, Scene, View, as_poses, pinhole, read_json

_FILE = re.compile(r"transforms(_(train|val|test))?\.json", re.IGNORECASE)
_PERSPECTIVE = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")
_OTHER_LENSES = ("latlong", "equirectangular", "orthographic", "ftheta_p0")

Frame = Mapping[str, Any]


def files_in(folder: Path) -> list[Path]:
    """`transforms.json` if there is one, since it lists every frame; else Blender's files for each part."""
    files = in_order(file for file in folder.glob("*.[jJ][sS][oO][nN]") if _FILE.fullmatch(file.name))
    return [file for file in files if "_" not in file.name] or files


def _frames(file: Path) -> list[Frame]:
    """The frames in order, each backed by the file's own keys for whatever it does not set itself."""
    content = read_json(file)
    listed = content.get("frames")
    if not isinstance(listed, list) or not listed:
        raise DataError(f'{file}: has no list of "frames".')
    for number, frame in enumerate(listed):
        if (
            not isinstance(frame, dict)
            or not isinstance(frame.get("file_path"), str)
            or "transform_matrix" not in frame
        ):
            raise DataError(f'{file}: frame {number} needs a "file_path" and a "transform_matrix".')
    listed = natsorted(listed, key=lambda frame: Path(_name(frame["file_path"])).as_posix())
    if all(isinstance(frame.get("time"), int | float) for frame in listed):
        listed.sort(key=lambda frame: frame["time"])
    shared = {key: value for key, value in content.items() if value is not None}
    return [ChainMap({key: value for key, value in frame.items() if value is not None}, shared) for frame in listed]


def _name(text: str) -> str:
    return text.replace("\\", "/")


def _poses(file: Path, frames: list[Frame]) -> np.ndarray:
    poses = as_poses(file, [frame.get("transform_matrix") for frame in frames], len(frames))
    poses[:, :3, 1:3] *= -1  # OpenGL to OpenCV
    return poses


def _focal(frame: Frame, axis: str, extent: float) -> float | None:
    if f"fl_{axis}" in frame:
        return float(frame[f"fl_{axis}"])
    angle = math.radians(float(frame[f"{axis}_fov"])) if f"{axis}_fov" in frame else frame.get(f"camera_angle_{axis}")
    return None if angle is None else extent / 2 / math.tan(float(angle) / 2)


def _intrinsics(frame: Frame, size: Size) -> np.ndarray:
    """K for the image as it is. The file's numbers are for `w` by `h`, with pixel centres on halves."""
    height, width = float(frame.get("h", size[0])), float(frame.get("w", size[1]))
    fx, fy = _focal(frame, "x", width), _focal(frame, "y", height)
    cx, cy = float(frame.get("cx", width / 2)), float(frame.get("cy", height / 2))
    sy, sx = size[0] / height, size[1] / width
    return pinhole((fx or fy or math.nan) * sx, (fy or fx or math.nan) * sy, cx * sx - 0.5, cy * sy - 0.5)


def _lens(file: Path, frame: Frame) -> Lens:
    model = str(frame.get("camera_model", "OPENCV")).upper()
    k1, k2, k3, k4, p1, p2 = frame.get("distortion_params") or [
        frame.get(k, 0) for k in ("k1", "k2", "k3", "k4", "p1", "p2")
    ]
    if model == "OPENCV_FISHEYE" or frame.get("is_fisheye"):
        return Lens(tuple(map(float, (k1, k2, k3, k4))), fisheye=True)
    if (
        other := [key for key in _OTHER_LENSES if frame.get(key)]
        or ["k4"] * bool(k4)
        or [model] * (model not in _PERSPECTIVE)
    ):
        raise DataError(f"{file}: the lens distortion {other[0]!r} cannot be removed here. Undistort the images first.")
    return Lens(tuple(map(float, (k1, k2, p1, p2, k3))))


def _image_of(file: Path, frame: Frame) -> str | None:
    """Blender leaves off the suffix."""
    candidates = (_name(frame["file_path"]) + suffix for suffix in ("", *IMAGE_SUFFIXES))
    return next((image for image in candidates if (file.parent / image).is_file()), None)


def _with_images(file: Path, frames: list[Frame], skip_missing: bool) -> dict[int, str]:
    """The image of each frame that has one."""
    names = {}
    with Problems() as problems:
        for number, frame in enumerate(frames):
            name = frame["file_path"]
            if found := _image_of(file, frame):
                names[number] = found
            elif not skip_missing:
                problems.add(
                    f"{file}: lists {name}, which is missing. Pass skip_missing=True to leave such frames out."
                )
    if not names:
        raise DataError(f"{file}: none of its images exists.")
    if len(names) < len(frames):
        log.warning("%s: %d frame(s) have no image, and are left out.", file, len(frames) - len(names))
    return names


def _key(file: Path, listed: list[Frame]) -> str:
    """The files of one folder show one scene, which its main file, or else its training file, stands for."""
    main = min(files_in(file.parent), key=lambda other: "train" not in other.name.lower(), default=file)
    frames = listed if main == file else _frames(main)
    image = _image_of(main, frames[0])
    return recording_key(file.resolve().parent.name, _poses(main, frames), image and main.parent / image)


def read_scene(file: Path, skip_missing: bool) -> Scene:
    listed = _frames(file)
    names = _with_images(file, listed, skip_missing)
    frames, colour = (
        [listed[number] for number in names],
        ImageFiles(file.parent, list(names.values()), on_white=True),
    )
    with reading(file, "camera settings", TypeError, AttributeError, ZeroDivisionError):
        K = np.stack([_intrinsics(frame, colour.size) for frame in frames])
        view = View("0", colour, K, colour.size, _poses(file, frames))
        depths = [frame.get("depth_file_path", frame.get("depth_path")) for frame in frames]
        if any(depths):
            view.depth = DepthFiles([name and file.parent / _name(name) for name in depths], file)
            view.depth_unit = float(frames[0].get("integer_depth_scale", view.depth_unit))
        lenses = [_lens(file, frame) for frame in frames]
        return Scene(file, _key(file, listed), [undistort(view, lenses, file)], float(frames[0].get("fps", 0)))
