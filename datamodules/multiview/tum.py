"""TUM RGB-D: colour, depth and poses on three clocks, matched by their float64 timestamps."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from datamodules.core.errors import DataError, reading
from datamodules.core.splitting.recordings import recording_key
from datamodules.media.tracks import ImageFiles, Size
from datamodules.multiview.lens import Lens, undistort
from datamodules.multiview.scene import DepthFiles, Scene, View, pinhole

TOLERANCE = 0.02  # seconds
DEPTH_UNIT = 1 / 5000
SENSOR_SIZE = (480, 640)
GENERIC = (525.0, 525.0, 319.5, 239.5)
FREIBURG = {"1": (517.3, 516.5, 318.6, 255.3), "2": (520.9, 521.0, 325.1, 249.7), "3": (535.4, 539.2, 320.1, 247.6)}


def _lines(file: Path, numbers: range, names: int = 0) -> Iterator[tuple[list[float], list[str]]]:
    """Each line's leading numbers, and the `names` fields after them."""
    with reading(file, "UTF-8 text"):
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    for number, line in enumerate(lines, 1):
        fields = re.findall(r"[^\s,;]+", line)
        if fields and not fields[0].startswith("#"):
            with reading(f"{file}: line {number}", f"{numbers[0]} number(s){' and a file name' * names}"):
                if (count := len(fields) - names) not in numbers:
                    raise ValueError(f"it has {len(fields)} fields")
                yield [float(field) for field in fields[:count]], fields[count:]


def _listing(file: Path) -> tuple[np.ndarray, list[str]]:
    rows = sorted({(time, name.replace("\\", "/")) for (time,), (name,) in _lines(file, range(1, 2), 1)})
    return np.array([time for time, _ in rows]), [name for _, name in rows]


def _nearest(times: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each time, the place of the nearest of the sorted `others`; -1 if none is within the tolerance."""
    if not len(others):
        return np.full(len(times), -1)
    nearest = np.searchsorted((others[1:] + others[:-1]) / 2, times)
    return np.where(np.abs(others[nearest] - times) <= TOLERANCE, nearest, -1)


def _poses(file: Path, times: np.ndarray) -> np.ndarray:
    poses = np.full((len(times), 4, 4), np.nan)
    table = np.array([row for row, _ in _lines(file, range(8, 9))] if file.exists() else []).reshape(-1, 8)
    table = table[np.isfinite(table).all(1) & table[:, 4:].any(1)]
    table = table[np.argsort(table[:, 0])]
    nearest = _nearest(times, table[:, 0])
    if (matched := nearest >= 0).any():
        rows = table[nearest[matched]]
        poses[matched] = np.eye(4)
        poses[matched, :3, :3], poses[matched, :3, 3] = (Rotation.from_quat(rows[:, 4:]).as_matrix(), rows[:, 1:4])
    return poses


def _calibration(folder: Path, size: Size) -> tuple[tuple[float, ...], Size, bool]:
    """`fx fy cx cy` and any distortion, the image size that they are for, and whether they are known."""
    if (file := folder / "calibration.txt").exists():
        rows = [row for row, _ in _lines(file, range(4, 10, 5))]
        if len(rows) != 1:
            raise DataError(f"{file}: must hold one line: fx fy cx cy, then optionally k1 k2 p1 p2 k3.")
        return tuple(rows[0]), size, True
    camera = re.search(r"(?:freiburg|\bfr)([123])", folder.resolve().name, re.IGNORECASE)
    return FREIBURG[camera[1]] if camera else GENERIC, SENSOR_SIZE, bool(camera)


def read_scene(folder: Path) -> Scene:
    times, names = _listing(folder / "rgb.txt")
    if not names:
        raise DataError(f"{folder / 'rgb.txt'}: lists no image.")
    colour, poses = ImageFiles(folder, names), _poses(folder / "groundtruth.txt", times)
    calibration, size, known = _calibration(folder, colour.size)
    view = View(
        "0", colour, np.tile(pinhole(*calibration[:4]), (len(times), 1, 1)), size, poses, None, DEPTH_UNIT, known
    )
    if (listing := folder / "depth.txt").exists():
        depth_times, depths = _listing(listing)
        if any(files := [folder / depths[at] if at >= 0 else None for at in _nearest(times, depth_times)]):
            view.depth = DepthFiles(files, listing, folder / "rgb.txt")
    view = undistort(view, [Lens(calibration[4:])] * len(times), folder / "calibration.txt")
    interval = np.median(np.diff(times)) if len(times) > 1 else 0
    return Scene(
        folder,
        recording_key(folder.resolve().name, poses, folder / names[0]),
        [view],
        1 / interval if interval else 0.0,
    )
