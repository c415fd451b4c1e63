"""`transforms.json`, in the nerfstudio, instant-ngp and Blender dialects. Each file is one camera's sequence."""

import math
import os
import posixpath
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from natsort import natsort_keygen

from datamodules.core.errors import DataError, log, reading
from datamodules.core.sides import SIDES
from datamodules.core.splitting.recordings import recording_key
from datamodules.core.storage.paths import in_order
from datamodules.media.images import IMAGE_SUFFIXES, read_header
from datamodules.multiview.formats.files import (
    as_poses,
    depth_files,
    downscaled_folders,
    is_file,
    names_in,
    read_json,
    report_missing,
)
from datamodules.multiview.scene import StoredScene, View, pinhole

_FILE = re.compile(r"transforms(?:_(train|val|test))?\.json", re.IGNORECASE)
_PERSPECTIVE = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")
_OTHER_LENSES = ("latlong", "equirectangular", "orthographic", "ftheta_p0")
_COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")

Frame = dict[str, Any]


def _parts(folder: Path, names: Collection[str]) -> list[Path]:
    return in_order(folder / name for name in names if _FILE.fullmatch(name))


def files_in(folder: Path, names: Collection[str]) -> list[Path]:
    """`transforms.json` if there is one, since it lists every frame; else Blender's files for each part."""
    files = _parts(folder, names)
    return [file for file in files if "_" not in file.name] or files


def _split_of(file: Path) -> str | None:
    """The split that a Blender file's name gives."""
    match = _FILE.fullmatch(file.name)
    return match[1].lower() if match and match[1] else None


@dataclass
class _Listing:
    """A file's own keys, and its frames in order. Each frame also has the file's keys that it does not set itself."""

    file: Path
    content: dict[str, Any]
    frames: list[Frame]

    def poses(self) -> np.ndarray:
        poses = as_poses(self.file, [frame.get("transform_matrix") for frame in self.frames], len(self.frames))
        poses[:, :3, 1:3] *= -1  # OpenGL to OpenCV
        return poses

    def images(self) -> list[str | None]:
        """The image of each frame, or None where it is missing."""
        return _locate(self.file.parent, [frame["file_path"] for frame in self.frames], ("", *IMAGE_SUFFIXES))

    def identities(self) -> list[str]:
        return [_identity(self.file, frame["file_path"]) for frame in self.frames]


def _read_listing(file: Path) -> _Listing:
    content = {key: value for key, value in read_json(file).items() if value is not None}
    listed = content.pop("frames", None)
    if not isinstance(listed, list) or not listed:
        raise DataError(f'{file}: has no list of "frames".')
    frames = []
    for number, frame in enumerate(listed):
        named = isinstance(frame, dict) and isinstance(frame.get("file_path"), str)
        if not named or "transform_matrix" not in frame:
            raise DataError(f'{file}: frame {number} needs a "file_path" and a "transform_matrix".')
        frames.append(content | {key: value for key, value in frame.items() if value is not None})
    natural = natsort_keygen()
    frames.sort(key=lambda frame: natural(posixpath.normpath(_slashed(frame["file_path"]))))
    if all(isinstance(frame.get("time"), int | float) for frame in listed):
        frames.sort(key=lambda frame: frame["time"])
    return _Listing(file, content, frames)


def _slashed(name: str) -> str:
    return name.replace("\\", "/")


def _identity(file: Path, name: str) -> str:
    """One spelling for the ways in which files name one image: Blender leaves off the suffix, and adds `./`."""
    path = os.path.normpath(os.path.join(file.parent, _slashed(name)))  # noqa: PTH118 (one call a frame)
    stem, dot, suffix = path.rpartition(".")
    return stem if dot + suffix.lower() in IMAGE_SUFFIXES else path


def _locate(folder: Path, listed: Sequence[str | None], suffixes: Sequence[str] = ("",)) -> list[str | None]:
    """The file for each listed name, or None. If there is none at all, a downscaled copy of their folder serves."""

    def existing(rename: Callable[[str], str]) -> list[str | None]:
        candidates = ([rename(_slashed(name)) + suffix for suffix in suffixes] if name else [] for name in listed)
        return [next((name for name in names if is_file(folder, name)), None) for names in candidates]

    found = existing(lambda name: name)
    if any(found):
        return found
    parts = _slashed(next(filter(None, listed))).split("/")
    for depth in range(len(parts) - 1):
        above = "".join(f"{part}/" for part in parts[:depth])
        for smaller in downscaled_folders(folder / above, parts[depth]):
            old, new = f"{above}{parts[depth]}/", f"{above}{smaller}/"
            found = existing(lambda name, old=old, new=new: name.replace(old, new, 1))  # type: ignore[misc]
            if any(found):
                return found
    return found


def _companions(file: Path, frames: list[Frame], *keys: str) -> list[str | None] | None:
    """Each frame's depth or mask, under any of `keys`. One that is missing keeps its name, to be reported."""
    listed = [next((frame[key] for key in keys if frame.get(key)), None) for frame in frames]
    if not any(listed):
        return None
    found = _locate(file.parent, listed)
    return [located or (name and _slashed(name)) for name, located in zip(listed, found, strict=True)]


def _focal(frame: Frame, axis: str, extent: float) -> float | None:
    for key in (f"fl_{axis}", f"f{axis}"):
        if key in frame:
            return float(frame[key])
    angle = math.radians(float(frame[f"{axis}_fov"])) if f"{axis}_fov" in frame else frame.get(f"camera_angle_{axis}")
    return None if angle is None else extent / 2 / math.tan(float(angle) / 2)


def _downscaling(listed: str, found: str) -> int:
    """The factor in the name of a folder such as `images_4`, if that stands in for the listed one."""
    folders = zip(_slashed(listed).split("/")[:-1], found.split("/"), strict=False)
    return next((int(other.rpartition("_")[2]) for folder, other in folders if other != folder), 1)


def _size(frame: Frame, folder: Path, image: str) -> tuple[float, float]:
    """The size that the frame's intrinsics are for. Where the file is silent, that is the listed image's own."""
    if "h" in frame and "w" in frame:
        return float(frame["h"]), float(frame["w"])
    height, width = (side * _downscaling(frame["file_path"], image) for side in read_header(folder / image).size)
    return float(frame.get("h", height)), float(frame.get("w", width))


def _intrinsics(frame: Frame, height: float, width: float) -> tuple[float, float, float, float]:
    """`fx fy cx cy`. The file has pixel centres on halves."""
    fx, fy = _focal(frame, "x", width), _focal(frame, "y", height)
    cx, cy = float(frame.get("cx", width / 2)), float(frame.get("cy", height / 2))
    return fx or fy or math.nan, fy or fx or math.nan, cx - 0.5, cy - 0.5


def _lens(file: Path, frame: Frame) -> tuple[list[float], bool]:
    """The distortion coefficients in OpenCV's order, and whether they are a fisheye's."""
    model = str(frame.get("camera_model", "OPENCV")).upper()
    k1, k2, k3, k4, p1, p2 = map(float, frame.get("distortion_params") or [frame.get(k, 0) for k in _COEFFICIENTS])
    if model == "OPENCV_FISHEYE" or frame.get("is_fisheye"):
        return [k1, k2, k3, k4, 0], True
    unsupported = [key for key in _OTHER_LENSES if frame.get(key)]
    if k4:
        unsupported.append("k4")
    if model not in _PERSPECTIVE:
        unsupported.append(model)
    if unsupported:
        raise DataError(
            f"{file}: the lens distortion {unsupported[0]!r} cannot be removed here. Undistort the images first."
        )
    return [k1, k2, p1, p2, k3], False


def _view(file: Path, frames: list[Frame], images: list[str], poses: np.ndarray) -> View:
    folder = file.parent
    sizes = [_size(frame, folder, image) for frame, image in zip(frames, images, strict=True)]
    K = pinhole(*np.array([_intrinsics(frame, *size) for frame, size in zip(frames, sizes, strict=True)]).T)
    distortion, fisheye = zip(*(_lens(file, frame) for frame in frames), strict=True)
    view = View(images, poses, K, distortion=distortion, fisheye=fisheye, on_white=True)
    downscaled = _downscaling(frames[0]["file_path"], images[0]) > 1
    if downscaled or any("h" in frame or "w" in frame or "cx" not in frame or "cy" not in frame for frame in frames):
        view.size = sizes
    view.masks = _companions(file, frames, "mask_path")
    view.depth = depth = _companions(file, frames, "depth_file_path", "depth_path")
    if depth and "integer_depth_scale" in frames[0] and not depth_files(folder, depth).is_float:
        view.depth_unit = float(frames[0]["integer_depth_scale"])
    return view


def _named_frames(listing: _Listing, split: str, known: set[str]) -> set[str]:
    """The images in the file's `train_filenames`, `val_filenames` or `test_filenames`."""
    names = listing.content.get(f"{split}_filenames", [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise DataError(f'{listing.file}: "{split}_filenames" must be a list of file names.')
    named = {_identity(listing.file, name): name for name in names}
    if unknown := named.keys() - known:
        raise DataError(
            f'{listing.file}: "{split}_filenames" has {named[min(unknown)]}, which is the "file_path" of no frame.'
        )
    return set(named)


def _splits(listing: _Listing, others: list[_Listing]) -> tuple[list[str | None], list[bool]]:
    """The split that each frame is assigned to, and whether the capture's files keep it from training.

    A Blender file's name assigns its frames. If the val or test file lists one of the training file's images too,
    that image is in both splits, which is for the leak check to report.
    """
    own = _split_of(listing.file)
    if not others and not any(f"{split}_filenames" in listing.content for split in SIDES):
        return [own] * len(listing.frames), [False] * len(listing.frames)
    images = listing.identities()
    named = {split: _named_frames(listing, split, set(images)) for split in SIDES}
    elsewhere = {_split_of(other.file): set(other.identities()) for other in others}
    held_out = {split: named[split] | elsewhere.get(split, set()) for split in ("val", "test")}
    assigned = dict.fromkeys(images, own)
    for split, members in (named if own else named | held_out).items():  # test comes last, and so wins
        assigned |= dict.fromkeys(members, split)
    barred = held_out["val"] | held_out["test"]
    if named["train"]:
        barred |= set(images) - named["train"]
    return [assigned[image] for image in images], [image in barred for image in images]


def read_scene(file: Path, skip_missing: bool) -> StoredScene | None:
    """None for a Blender part whose images were never written, if `skip_missing` allows that."""
    listing, folder = _read_listing(file), file.parent
    found = listing.images()
    kept = [number for number, image in enumerate(found) if image]
    names = names_in(folder)
    siblings = _parts(folder, names)
    if not kept and skip_missing:
        if _split_of(file) is None or len(siblings) == 1:
            raise DataError(f"{file}: none of its images exists.")
        log.warning("%s: none of its images exists, so it is left out.", file)
        return None
    missing = [frame["file_path"] for frame, image in zip(listing.frames, found, strict=True) if not image]
    report_missing(file, missing, skip_missing)

    # The files of one folder show one scene, which its main file, or else its training file, stands for.
    main_file = min(files_in(folder, names), key=lambda other: _split_of(other) != "train", default=file)
    main = listing if main_file == file else _read_listing(main_file)
    first_image = (found if main is listing else main.images())[0]
    key = recording_key(file.resolve().parent.name, main.poses(), first_image and folder / first_image)

    held_out = [_read_listing(other) for other in siblings if other != file and _split_of(other) in ("val", "test")]
    splits, barred = _splits(listing, held_out)
    frames = [listing.frames[number] for number in kept]
    with reading(file, "camera settings", TypeError, AttributeError, ArithmeticError):
        view = _view(file, frames, list(filter(None, found)), listing.poses()[kept])
        fps = float(frames[0].get("fps", 0))
    return StoredScene(
        [view],
        fps=fps,
        splits=[splits[number] for number in kept],
        barred=[barred[number] for number in kept],
        folder=folder,
        calibration=file,
        key=key,
        sources=[*siblings, *(folder / _slashed(name) for name in filter(None, [first_image, *missing]))],
    )
