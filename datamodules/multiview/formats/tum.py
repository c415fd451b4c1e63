"""TUM RGB-D: colour, depth and poses on three clocks, matched by their float64 timestamps."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from datamodules.core.errors import DataError
from datamodules.core.splitting.recordings import recording_key
from datamodules.multiview.formats.files import depth_files, is_file, read_lines, report_missing
from datamodules.multiview.scene import StoredScene, View, pinhole

TOLERANCE = 0.02  # seconds
DEPTH_UNIT = 1 / 5000
SENSOR_SIZE = (480, 640)
# The benchmark's calibrations of freiburg1 and freiburg2 hold only together with their lens distortion, and its
# depth maps are already registered. So those take the sensor's default, which goes with no distortion.
DEFAULT = (525.0, 525.0, 319.5, 239.5)
FREIBURG = {"1": DEFAULT, "2": DEFAULT, "3": (535.4, 539.2, 320.1, 247.6)}  # the images of 3 are undistorted


def _table(file: Path, counts: Collection[int], named: bool = False) -> tuple[list[list[float]], list[str]]:
    """The numbers on each line, and if the lines are `named`, the file name that ends each."""
    rows, names = [], []
    for number, fields in read_lines(file):
        if named:
            names.append(fields.pop().replace("\\", "/"))
        try:
            if len(fields) not in counts:
                raise ValueError(f"it has {len(fields) + named} fields")
            rows.append([float(field) for field in fields])
        except ValueError as error:
            wanted = f"{min(counts)} number(s){' and a file name' if named else ''}"
            raise DataError(f"{file}: line {number}: cannot be read as {wanted} ({error}).") from None
    return rows, names


def _listing(file: Path) -> tuple[np.ndarray, list[str]]:
    rows = sorted({(time, name) for (time,), name in zip(*_table(file, [1], named=True), strict=True)})
    return np.array([time for time, _ in rows]), [name for _, name in rows]


def _nearest(times: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each time, the place of the nearest of the sorted `others`; -1 if none is within the tolerance."""
    if not len(others):
        return np.full(len(times), -1)
    nearest = np.searchsorted((others[1:] + others[:-1]) / 2, times)
    return np.where(np.abs(others[nearest] - times) <= TOLERANCE, nearest, -1)


def _poses(file: Path, times: np.ndarray) -> np.ndarray:
    poses = np.full((len(times), 4, 4), np.nan)
    table = np.array(_table(file, [8])[0] if file.exists() else []).reshape(-1, 8)
    table = table[np.isfinite(table).all(1) & table[:, 4:].any(1)]
    table = table[np.argsort(table[:, 0])]
    nearest = _nearest(times, table[:, 0])
    if (matched := nearest >= 0).any():
        rows = table[nearest[matched]]
        poses[matched] = np.eye(4)
        poses[matched, :3, :3] = Rotation.from_quat(rows[:, 4:]).as_matrix()
        poses[matched, :3, 3] = rows[:, 1:4]
    return poses


def _calibrated_view(folder: Path, images: list[str], poses: np.ndarray) -> View:
    if (file := folder / "calibration.txt").exists():
        rows, _ = _table(file, [4, 9])
        if len(rows) != 1:
            raise DataError(f"{file}: must hold one line: fx fy cx cy, then optionally k1 k2 p1 p2 k3.")
        return View(images, poses, pinhole(*rows[0][:4]), distortion=rows[0][4:] or None)
    camera = re.search(r"(?:freiburg|\bfr)([123])", folder.resolve().name, re.IGNORECASE)
    K = pinhole(*(FREIBURG[camera[1]] if camera else DEFAULT))
    return View(images, poses, K, size=SENSOR_SIZE, K_known=bool(camera))


def read_scene(folder: Path, skip_missing: bool) -> StoredScene:
    times, images = _listing(folder / "rgb.txt")
    if not images:
        raise DataError(f"{folder / 'rgb.txt'}: lists no image.")
    poses = _poses(folder / "groundtruth.txt", times)
    key = recording_key(folder.resolve().name, poses, folder / images[0])
    interval = np.median(np.diff(times)) if len(times) > 1 else 0
    if skip_missing:
        kept = [number for number, name in enumerate(images) if is_file(folder, name)]
        if not kept:
            raise DataError(f"{folder / 'rgb.txt'}: none of its images exists.")
        report_missing(folder / "rgb.txt", [name for name in images if not is_file(folder, name)], skip_missing)
        times, poses, images = times[kept], poses[kept], [images[number] for number in kept]

    view = _calibrated_view(folder, images, poses)
    if (folder / "depth.txt").exists():
        depth_times, depths = _listing(folder / "depth.txt")
        matched = [depths[place] if place >= 0 else None for place in _nearest(times, depth_times)]
        if any(matched):
            view.depth = matched
            view.depth_unit = None if depth_files(folder, matched).is_float else DEPTH_UNIT
    return StoredScene(
        [view],
        fps=float(1 / interval) if interval else 0.0,
        folder=folder,
        calibration=folder / "calibration.txt" if view.size is None else folder,
        key=key,
        sources=[folder / f"{name}.txt" for name in ("rgb", "depth", "groundtruth", "calibration")],
    )
