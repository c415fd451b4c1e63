"""Generated episodes in LeRobot's format: a gripper carries a ball to a plate, seen from above and from the wrist."""

from pathlib import Path

import cv2
import numpy as np

from datamodules.episodes.episode import CAMERA_PREFIX
from datamodules.robot.writer import Recording, encode, write_dataset

EPISODES, FPS, SIDE = 40, 20, 64
BALLS = {"red": (210, 50, 50), "blue": (50, 90, 210)}
TABLE, PLATE, GRIPPER = (205, 180, 150), (240, 240, 240), (40, 50, 60)

Disc = tuple[np.ndarray, float, tuple[int, int, int]]
"""A place on the table, a radius and a colour. The table spans -1 to 1."""


def _picture(discs: list[Disc], centre: np.ndarray, half_width: float) -> np.ndarray:
    picture, scale = np.full((SIDE, SIDE, 3), TABLE, np.uint8), 16 * SIDE / (2 * half_width)
    for place, radius, colour in discs:
        pixel = np.rint((place - centre + half_width) * scale).astype(int).tolist()
        cv2.circle(picture, pixel, round(radius * scale), colour, -1, cv2.LINE_AA, shift=4)
    return picture


def _record(colour: str, rng: np.random.Generator) -> Recording:
    start, ball, plate = rng.uniform(-0.75, 0.75, (3, 2))
    phase = np.linspace(0, 2.4, rng.integers(45, 60))
    stops = np.stack([start, ball, ball, plate, plate])
    path = np.stack([np.interp(phase, [0, 1, 1.2, 2.2, 2.4], axis) for axis in stops.T], 1)
    state = np.column_stack([path, (phase > 1.1) & (phase < 2.3)])
    above, wrist = [], []
    for hand, closed, done in zip(path, state[:, 2], phase, strict=True):
        discs = [(plate, 0.2, PLATE), (hand if done > 1.1 else ball, 0.13, BALLS[colour])]
        discs.append((hand, 0.05 if closed else 0.09, GRIPPER))
        above.append(_picture(discs, np.zeros(2), 1))
        wrist.append(_picture(discs, hand, 0.6))
    action = np.concatenate([state[1:], state[-1:]])  # the command is the place that the gripper reaches next
    clips = {f"{CAMERA_PREFIX}top": encode(above, FPS), f"{CAMERA_PREFIX}wrist": encode(wrist, FPS)}
    return Recording(f"put the {colour} ball on the plate", state, action, clips)


def write(folder: Path, scale: float, seed: int) -> None:
    rng, colours = np.random.default_rng(seed), list(BALLS)
    count = max(3 * len(colours), round(EPISODES * scale))
    write_dataset(folder, [_record(colours[n % len(colours)], rng) for n in range(count)], ["x", "y", "closed"], FPS)
