"""A COLMAP reconstruction: `images/` beside `sparse/0/` or `sparse/`. The cameras of a rig are views."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np
from natsort import natsorted
from scipy.spatial.transform import Rotation

from datamodules.core.errors import DataError, log
from datamodules.core.splitting.recordings import recording_key
from datamodules.multiview.formats.colmap_model import (
    ModelCamera,
    ModelImage,
    RigFrame,
    read_cameras,
    read_frames,
    read_images,
)
from datamodules.multiview.formats.files import downscaled_folders, is_file, names_in, read_text, report_missing
from datamodules.multiview.scene import StoredScene, View, pinhole

MODEL_FOLDERS = ("sparse/0", "sparse", "colmap/sparse/0", ".")
SUFFIXES = (".bin", ".txt")
MODEL_FILES = tuple(name + suffix for name in ("cameras", "images", "points3D") for suffix in SUFFIXES)
UNKNOWN_POSE = (math.nan,) * 7
SPLIT_LISTS = {"train_list.txt": "train", "val_list.txt": "val", "validation_list.txt": "val", "test_list.txt": "test"}
"""nerfstudio's files of image names, beside `images/`."""

Sequences = dict[str, list[ModelImage]]
"""The images of each view, frame by frame."""


def _suffix(model: Path) -> str | None:
    """The form that the model in a folder has. Like COLMAP, this prefers the binary one."""
    return next((x for x in SUFFIXES if is_file(model, f"cameras{x}") and is_file(model, f"images{x}")), None)


def _model_in(folder: Path) -> Path | None:
    return next((folder / name for name in MODEL_FOLDERS if _suffix(folder / name)), None)


def _image_folders(capture: Path) -> list[str]:
    return [name for name in ("images", *downscaled_folders(capture, "images")) if (capture / name).is_dir()]


def is_scene(folder: Path, names: Collection[str]) -> bool:
    """Whether `folder` is a capture with its images, or is itself a model."""
    if "sparse" in names or "colmap" in names:
        return bool(_image_folders(folder) and _model_in(folder))
    return any(name in names for name in MODEL_FILES) and bool(_suffix(folder))


def _capture_of(model: Path) -> Path:
    for folder in [model, *model.parents[:3]]:
        if _image_folders(folder):
            return folder
    raise DataError(f"{model}: is a COLMAP model with no images/ folder in it or in the three folders above it.")


def _rig_from_frames(images: list[ModelImage], frames: list[RigFrame]) -> list[dict[str, ModelImage]]:
    """Each moment's images by view, if the model states one rig of several cameras."""
    if len({frame.rig for frame in frames}) != 1 or all(len(frame.images) < 2 for frame in frames):
        return []
    folders = {image.camera: posixpath.dirname(image.name) for image in images}
    by_folder = len(set(folders.values())) == len(folders) and all(folders.values())
    names = folders if by_folder else {camera: str(camera) for camera in folders}
    by_id = {image.id: image for image in images}
    return [{names[by_id[x].camera]: by_id[x] for x in frame.images if x in by_id} for frame in frames]


def _rig_from_folders(images: list[ModelImage]) -> list[dict[str, ModelImage]]:
    """Each moment's images by view, if every camera has a folder and the folders mostly hold the same names."""
    pairs = {(posixpath.dirname(image.name), image.camera) for image in images}
    folders, cameras = ({pair[part] for pair in pairs} for part in (0, 1))
    if not 1 < len(pairs) == len(folders) == len(cameras):
        return []
    moments: defaultdict[str, dict[str, ModelImage]] = defaultdict(dict)
    for image in images:
        moments[posixpath.basename(image.name)][posixpath.dirname(image.name)] = image
    complete = sum(len(moment) == len(folders) for moment in moments.values())
    return list(moments.values()) if 2 * complete >= len(moments) else []


def _sequences(listing: Path, images: list[ModelImage], frames: list[RigFrame], folder: Path) -> Sequences:
    """A rig's cameras side by side, or else all images as one view, in the order of their names."""
    moments = list(filter(None, _rig_from_frames(images, frames) or _rig_from_folders(images)))
    if not moments:
        if any(len(frame.images) > 1 for frame in frames):
            log.warning("%s: has several rigs, so all of its images are read as one view.", listing)
        return {"0": natsorted(images, key=lambda image: image.name)}
    cameras = {view: image.camera for moment in moments for view, image in moment.items()}
    views = natsorted(cameras)
    for moment in moments:  # an image that was not registered still serves, without a pose
        file_name = posixpath.basename(next(iter(moment.values())).name)
        for view in cameras.keys() - moment.keys():
            if is_file(folder, f"{view}/{file_name}"):
                moment[view] = ModelImage(-1, f"{view}/{file_name}", cameras[view], UNKNOWN_POSE)
    complete = natsorted((x for x in moments if len(x) == len(views)), key=lambda moment: moment[views[0]].name)
    if not complete:
        raise DataError(f"{listing}: no frame of its rig has an image from every camera.")
    if len(complete) < len(moments):
        log.warning(
            "%s: %d frame(s) lack one of the rig's cameras, and are left out.", listing, len(moments) - len(complete)
        )
    return {view: [moment[view] for moment in complete] for view in views}


def _poses(images: list[ModelImage]) -> np.ndarray:
    """Camera to world."""
    table = np.array([image.pose for image in images])
    known = np.isfinite(table).all(1) & table[:, :4].any(1)
    poses = np.full((len(images), 4, 4), np.nan)
    if known.any():
        to_world = Rotation.from_quat(table[known, :4], scalar_first=True).inv()
        poses[known] = np.eye(4)
        poses[known, :3, :3] = to_world.as_matrix()
        poses[known, :3, 3] = -to_world.apply(table[known, 4:])
    return poses


def _intrinsics(camera: ModelCamera) -> list[float]:
    """`fx fy cx cy`. COLMAP has pixel centres on halves."""
    values = camera.parameters
    fx, fy = (values["f"], values["f"]) if "f" in values else (values["fx"], values["fy"])
    return [fx, fy, values["cx"] - 0.5, values["cy"] - 0.5]


def _distortion(camera: ModelCamera) -> list[float]:
    order = "k1 k2 k3 k4" if "FISHEYE" in camera.model else "k1 k2 p1 p2 k3 k4 k5 k6"
    coefficients = [camera.parameters.get(name, 0.0) for name in order.split()]
    return coefficients + [0.0] * (8 - len(coefficients))


def _mask(capture: Path, image: str) -> str | None:
    """COLMAP adds `.png` to the image's whole name, and nerfstudio puts it in the place of the suffix."""
    candidates = (f"masks/{image}.png", f"masks/{posixpath.splitext(image)[0]}.png")
    return next((name for name in candidates if is_file(capture, name)), None)


def _view(name: str, images: list[ModelImage], cameras: dict[int, ModelCamera], capture: Path, folder: str) -> View:
    used = [cameras[image.camera] for image in images]
    return View(
        [f"{folder}/{image.name}" for image in images],
        _poses(images),
        pinhole(*np.array([_intrinsics(camera) for camera in used]).T),
        name=name,
        size=[(camera.height, camera.width) for camera in used],
        distortion=[_distortion(camera) for camera in used],
        fisheye=["FISHEYE" in camera.model for camera in used],
        masks=[_mask(capture, image.name) for image in images] if (capture / "masks").is_dir() else None,
    )


def _splits(capture: Path, frames: list[list[str]]) -> tuple[list[str | None], list[bool]]:
    """Given the images of each frame: the split that lists any of them, and whether the train list leaves it out."""
    splits: list[str | None] = [None] * len(frames)
    barred = [False] * len(frames)
    for name, split in SPLIT_LISTS.items():  # test comes last, and so wins
        if not is_file(capture, name):
            continue
        lines = filter(None, map(str.strip, read_text(capture / name).splitlines()))
        listed = {posixpath.normpath(line.replace("\\", "/")) for line in lines}
        # A list may name images that COLMAP could not register, but not ones that do not exist.
        unknown = sorted(listed.difference(*frames))
        folders = _image_folders(capture)
        if stray := next((x for x in unknown if not any(is_file(capture / folder, x) for folder in folders)), None):
            raise DataError(f"{capture / name}: lists {stray}, which is neither in the model nor in {folders[0]}/.")
        for frame, images in enumerate(frames):
            if not listed.isdisjoint(images):
                splits[frame] = split
            if split == "train":
                barred[frame] = not listed.issuperset(images)
    return splits, barred


def read_scene(path: Path, skip_missing: bool) -> StoredScene:
    model = _model_in(path) or path
    capture, suffix = _capture_of(model), _suffix(model)
    calibration, listing, rig = (model / f"{name}{suffix}" for name in ("cameras", "images", "frames"))
    cameras, images = read_cameras(calibration), read_images(listing)
    if not images:
        raise DataError(f"{listing}: lists no registered image.")
    if stray := next((image for image in images if image.camera not in cameras), None):
        raise DataError(f"{listing}: {stray.name} has camera {stray.camera}, which {calibration.name} does not list.")
    if model != path and model.name == "0" and "1" in names_in(model.parent):
        log.warning("%s: holds several models, and the first is read. Pass another's folder as path.", model.parent)

    folders = _image_folders(capture)
    folder = next((x for x in folders if any(is_file(capture, f"{x}/{image.name}") for image in images)), None)
    if folder is None:
        raise DataError(f"{listing}: none of its images is in {capture / folders[0]}, such as {images[0].name}.")
    sequences = _sequences(listing, images, read_frames(rig), capture / folder)
    first = next(iter(sequences.values()))
    key = recording_key(capture.resolve().name, _poses(first), capture / folder / first[0].name)

    missing = {image.name for image in images if not is_file(capture, f"{folder}/{image.name}")}
    report_missing(listing, [f"{folder}/{name}" for name in natsorted(missing)], skip_missing)
    kept = [x for x in range(len(first)) if all(view[x].name not in missing for view in sequences.values())]
    if not kept:
        raise DataError(f"{listing}: no frame has all of its images.")
    splits, barred = _splits(capture, [[view[x].name for view in sequences.values()] for x in range(len(first))])
    beside_images = [capture / name for name in ("masks", *folders, *SPLIT_LISTS)]
    return StoredScene(
        [_view(name, [view[x] for x in kept], cameras, capture, folder) for name, view in sequences.items()],
        splits=[splits[x] for x in kept],
        barred=[barred[x] for x in kept],
        folder=capture,
        calibration=calibration,
        key=key,
        sources=[listing, rig, *(path / name for name in MODEL_FOLDERS), *beside_images],
    )
