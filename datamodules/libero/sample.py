"""Generated pick-and-place demos: a gripper carries a ball to a plate, drawn as discs on a table."""

from pathlib import Path

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from datamodules.episodes.formats.libero.common import projection

TASKS, DEMOS_PER_TASK, SIDE = 2, 20, 96
TABLE = 0.9  # height in metres
_AXES = Rotation.from_euler("xz", [-130, 90], degrees=True).as_matrix()
CAMERA = projection(_AXES, np.array([0.7, 0, 1.6]), 45, (SIDE, SIDE))


def _disc(image: np.ndarray, point: np.ndarray, radius: float, colour: tuple[int, int, int]) -> None:
    x, y, depth = CAMERA[:3] @ [*point, 1]
    centre = round(16 * (x / depth - 0.5)), round(16 * (y / depth - 0.5))
    cv2.circle(image, centre, round(16 * radius * 1.2 * SIDE / depth), colour, -1, cv2.LINE_AA, shift=4)


def _write_demo(folder: Path, task: int, rng: np.random.Generator) -> None:
    side, lift = 1 - 2 * (task % 2), np.array([0, 0, 0.18])
    ball = np.array([rng.uniform(-0.15, 0.1), side * rng.uniform(0.08, 0.22), TABLE + 0.03])
    plate = np.array([rng.uniform(-0.15, 0.1), -side * rng.uniform(0.08, 0.22), TABLE + 0.03])
    stops = np.stack([rng.normal([-0.2, 0, 1.2], 0.02), ball + lift, ball, ball + lift, plate + lift, plate])
    phase = np.linspace(0, 5, rng.integers(40, 56))
    position = np.stack([np.interp(phase, np.arange(6), axis) for axis in stops.T], 1)
    holding, yaw = (phase >= 2) & (phase < 4.9), np.minimum(phase / 2, 1) * 2 * ball[1]
    angles = np.column_stack([np.pi + rng.normal(0, 0.01, len(phase)), np.zeros_like(yaw), yaw])
    (folder / "frames").mkdir(parents=True)
    for frame, hand in enumerate(position):
        image = np.full((SIDE, SIDE, 3), (150, 180, 205), np.uint8)
        _disc(image, plate, 0.07, (240, 240, 240))
        _disc(image, hand if phase[frame] >= 2 else ball, 0.04, (50, 50, 210))
        _disc(image, hand, 0.018 if holding[frame] else 0.028, (60, 50, 40))
        cv2.imencode(".png", image)[1].tofile(folder / "frames" / f"{frame:06}.png")
    arrays = {
        "eef_pos": position,
        "eef_quat": Rotation.from_euler("xyz", angles).as_quat(),
        "gripper": np.where(holding, 1, -1),
        "world_to_cam": CAMERA,
    }
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array.astype(np.float32))


def write(folder: Path, scale: float, seed: int) -> None:
    rng = np.random.default_rng(seed)
    for task in range(TASKS):
        for demo in range(max(3, round(DEMOS_PER_TASK * scale))):
            _write_demo(folder / "libero_spatial" / f"task_{task}" / f"demo_{demo}", task, rng)
