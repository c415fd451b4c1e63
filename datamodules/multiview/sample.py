"""Generated episodes: balls in a round room, ray-cast with exact depth for several moving cameras."""

import json
from pathlib import Path

import cv2
import numpy as np
import torch

from datamodules.multiview.scene import pinhole
from datamodules.tensors.camera import Camera

SCENES, FRAMES, SIZE, FPS = 20, 26, (48, 64), 10
CAMERAS = ("left", "middle", "right")
ROOM_RADIUS, BALLS = 4.0, 5


def look_at(position: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The pose of an upright camera in a world whose z is up."""
    forward = (target - position) / np.linalg.norm(target - position)
    right = np.cross(forward, [0, 0, 1])
    right /= np.linalg.norm(right)
    return np.vstack([np.column_stack([right, np.cross(forward, right), forward, position]), [0, 0, 0, 1]])


def render(balls: np.ndarray, K: np.ndarray, pose: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """RGB and depth in metres. Each of `balls` is x, y, z, radius, red, green, blue."""
    origin = pose[:3, 3]
    rays = Camera(torch.from_numpy(K), torch.from_numpy(pose), size).unproject(torch.ones(1, *size)).numpy() - origin
    depth = np.where(rays[..., 2] < 0, -origin[2] / np.minimum(rays[..., 2], -1e-9), np.inf)
    tiles = np.floor(origin[:2] + rays[..., :2] * np.minimum(depth, 99)[..., None]).sum(-1) % 2
    colour = (0.55 + 0.25 * tiles)[..., None] * np.ones(3)
    square = (rays**2).sum(-1)
    for *centre, radius, red, green, blue in ([0, 0, 0, ROOM_RADIUS, 0.5, 0.65, 0.9], *balls):
        along, away = rays @ (centre - origin), ((centre - origin) ** 2).sum() - radius**2
        gap = along**2 - square * away
        hit = (along - np.sign(away) * np.sqrt(np.maximum(gap, 0))) / square  # from inside, the far side is seen
        nearer = (gap > 0) & (hit > 0) & (hit < depth)
        depth[nearer] = hit[nearer]
        normal_up = (origin[2] + rays[nearer, 2] * hit[nearer] - centre[2]) / radius
        colour[nearer] = (0.7 + 0.3 * normal_up[:, None]) * [red, green, blue]
    return (255 * colour * np.exp(-0.1 * depth[..., None])).round().astype(np.uint8), depth


def _write_episode(folder: Path, rng: np.random.Generator) -> None:
    radii = rng.uniform(0.25, 0.55, (BALLS, 1))
    balls = np.hstack([rng.uniform(-1.1, 1.1, (BALLS, 2)), radii, radii, rng.uniform(0.2, 1, (BALLS, 3))])
    K = pinhole(0.9 * SIZE[1], 0.9 * SIZE[1], (SIZE[1] - 1) / 2, (SIZE[0] - 1) / 2)
    heading, speed = rng.uniform(0, 2 * np.pi), rng.uniform(-0.04, 0.04)
    for number, name in enumerate(CAMERAS):
        height, distance = rng.uniform(0.8, 1.8), rng.uniform(2.3, 3.0)
        for part in ("rgb", "depth", "lowdim"):
            (folder / part / name).mkdir(parents=True)
        for frame in range(FRAMES):
            angle, stem = heading + 0.7 * number + speed * frame, f"{name}/{frame:010}"
            pose = look_at(
                np.array([distance * np.cos(angle), distance * np.sin(angle), height]), np.array([0, 0, 0.3])
            )
            rgb, depth = render(balls, K, pose, SIZE)
            cv2.imencode(".png", rgb[..., ::-1])[1].tofile(folder / f"rgb/{stem}.png")
            np.savez(folder / f"depth/{stem}.npz", depth=(1000 * depth).round().astype(np.uint16))
            np.savez(folder / f"lowdim/{stem}.npz", camera=name, timestep=frame, intrinsics=K, extrinsics=pose)
    metadata = {
        "cameras": CAMERAS,
        "num_frames": FRAMES,
        "framerate": FPS,
        "resolution": SIZE,
        "rgb": {"extension": "png"},
    }
    (folder / "metadata.json").write_text(json.dumps(metadata, indent=1))


def write(folder: Path, scale: float, seed: int) -> None:
    rng = np.random.default_rng(seed)
    for scene in range(max(3, round(SCENES * scale))):
        _write_episode(folder / f"scene_{scene}", rng)
