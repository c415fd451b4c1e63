"""A ScanNet scan as its `SensReader` exports it: `color/`, `depth/`, `pose/` and `intrinsic/`."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from datamodules.core.errors import DataError
from datamodules.media.images import IMAGE_SUFFIXES, read_header
from datamodules.multiview.formats.files import (
    key_from_pose_files,
    names_in,
    read_intrinsics,
    read_matrix,
    read_pose_files,
    report_missing,
)
from datamodules.multiview.lens import resized_K
from datamodules.multiview.scene import StoredScene, View

_SCAN = re.compile(r"(scene\d{4,})_\d+", re.IGNORECASE)
COLOUR_SIZES = ((968, 1296), (480, 640))
DEPTH_SIZE = (480, 640)


def is_scene(names: Collection[str]) -> bool:
    return "color" in names and "pose" in names


def _numbered(folder: Path, part: str, suffixes: Collection[str]) -> dict[int, str]:
    """The files of one part by their frame number, which is not padded and can skip."""
    files = {}
    for name in sorted(names_in(folder / part)):
        stem, dot, suffix = name.partition(".")
        if stem.isdecimal() and dot + suffix.lower() in suffixes:
            files[int(stem)] = f"{part}/{name}"
    return files


def _calibrated_size(K: np.ndarray, image: Path, sensor_sizes: Collection[tuple[int, int]]) -> tuple[int, int]:
    """The size that `K` is for. Exports often resize the images, and leave the sensor's intrinsics beside them.

    The principal point tells: it lies near the centre of the picture that was calibrated.
    """
    own = read_header(image).size

    def is_centred(size: tuple[int, int]) -> bool:
        return bool(np.allclose([2 * K[1, 2], 2 * K[0, 2]], size, rtol=0.1))

    return next(filter(is_centred, [own, *sensor_sizes]), own)


def _check_one_viewpoint(folder: Path) -> None:
    files = [folder / f"intrinsic/extrinsic_{sensor}.txt" for sensor in ("color", "depth")]
    colour, depth = (read_matrix(file, (4, 4)) if file.exists() else np.eye(4) for file in files)
    if not np.allclose(colour, depth, atol=1e-4):
        raise DataError(
            f"{files[1]}: differs from {files[0].name}, so depth was taken from another viewpoint than colour. "
            "Register the depth to the colour camera first."
        )


def read_scene(folder: Path, skip_missing: bool) -> StoredScene:
    images, pose_files = _numbered(folder, "color", IMAGE_SUFFIXES), _numbered(folder, "pose", [".txt"])
    report_missing(folder, [f"pose/{number}.txt" for number in sorted(images.keys() - pose_files.keys())], skip_missing)
    numbers = sorted(images.keys() & pose_files.keys())
    if not numbers:
        raise DataError(f"{folder / 'color'}: holds no image such as 0.jpg that has a pose.")
    pose_names, first = [pose_files[number] for number in numbers], images[numbers[0]]
    poses = read_pose_files(folder, pose_names)
    calibration = folder / "intrinsic/intrinsic_color.txt"
    K = read_intrinsics(calibration)
    view = View(
        [images[number] for number in numbers], poses, K, size=_calibrated_size(K, folder / first, COLOUR_SIZES)
    )

    depths = _numbered(folder, "depth", [".png"])
    depth = [depths.get(number) for number in numbers]
    if any(depth):
        _check_one_viewpoint(folder)
        depth_K = read_intrinsics(folder / "intrinsic/intrinsic_depth.txt")
        sample = folder / next(filter(None, depth))
        view.depth = depth
        view.depth_K = resized_K(depth_K, _calibrated_size(depth_K, sample, [DEPTH_SIZE]), read_header(sample).size)

    name = folder.resolve().name
    key, key_files = key_from_pose_files(name, folder, pose_names, first)
    scan = _SCAN.search(name)
    matrices = [
        f"intrinsic/{kind}_{sensor}.txt" for kind in ("intrinsic", "extrinsic") for sensor in ("color", "depth")
    ]
    return StoredScene(
        [view],
        room=scan[1].lower() if scan else None,
        folder=folder,
        calibration=calibration,
        key=key,
        sources=[*key_files, *(folder / name for name in ("pose", "depth", *matrices))],
        pose_files=pose_names,
    )
