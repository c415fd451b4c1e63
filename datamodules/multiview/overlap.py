"""A choice of frames by how much their cameras see of one another, for `select_frames`."""

import numpy as np

HALF_VIEW = 0.6  # the tangent of half the field of view that every camera is taken to have, which is 62 degrees
_GRID = np.linspace(-HALF_VIEW, HALF_VIEW, 11)[1::2]
_POINTS = np.stack([*np.meshgrid(_GRID, _GRID), np.ones((5, 5))], -1).reshape(-1, 3)


def pose_overlap(poses: np.ndarray, anchor: int, depth: float | None = None) -> np.ndarray:
    """For each of the camera-to-world `poses` (N, 4, 4), how much of frame `anchor`'s view it shares, from 0 to 1.

    Points fill the anchor's view at `depth`. The overlap is the share of them that a camera sees, times the cosine
    of the angle between the two viewing directions. It is 0 for a pose that is NaN. Unset, `depth` is the cameras'
    median distance from their centre, so the result does not depend on the scale of the world.
    """
    rotations, positions = poses[:, :3, :3], poses[:, :3, 3]
    known = np.isfinite(poses).all((1, 2))
    if not known[anchor]:
        return np.zeros(len(poses))
    if depth is None:
        depth = float(np.median(np.linalg.norm(positions[known] - positions[known].mean(0), axis=1))) or 1.0
    points = depth * _POINTS @ rotations[anchor].T + positions[anchor]
    x, y, z = np.moveaxis((points - positions[:, None]) @ rotations, -1, 0)
    seen = (np.maximum(np.abs(x), np.abs(y)) < HALF_VIEW * z).mean(1)
    directions = rotations[:, :, 2] / np.linalg.norm(rotations[:, :, 2], axis=1, keepdims=True)
    return np.where(known, seen * (directions @ directions[anchor]).clip(0, 1), 0)


def select_by_overlap(
    poses: np.ndarray,
    num_frames: int,
    rng: np.random.Generator,
    anchor: int | None = None,
    least: float = 0.5,
    depth: float | None = None,
) -> np.ndarray:
    """An anchor frame, followed in order by frames that are drawn from those which overlap it.

    Args:
        poses: Camera-to-world matrices (N, 4, 4). Those that are NaN are used only if too few others exist.
        num_frames: How many frames to choose, the anchor included.
        rng: The source of randomness.
        anchor: The first frame, or if it has no pose, the nearest one that has. Drawn if unset.
        least: The `pose_overlap` that a frame needs. If too few have it, those with the most are taken.
        depth: About how far the scene is from the cameras, in the units of the poses.
    """
    known = np.isfinite(poses).all((1, 2))
    wanted = int(rng.integers(len(poses))) if anchor is None else anchor
    distance = np.abs(np.arange(len(poses)) - wanted)
    anchor = int(np.where(known, distance, len(poses) + distance).argmin())
    overlap = np.where(known, pose_overlap(poses, anchor, depth), -1)
    ranked = np.lexsort((distance, -overlap))
    others = ranked[ranked != anchor]
    candidates = others[: max(num_frames - 1, int((overlap[others] >= least).sum()))]
    return np.concatenate([[anchor], np.sort(rng.choice(candidates, num_frames - 1, replace=False))])
