"""Checks a scene against its files, and puts it in one form."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules.core.errors import DataError, reading
from datamodules.core.sides import NOWHERE, SIDES, TEST, VAL
from datamodules.core.splitting.recordings import recording_key
from datamodules.core.storage.digests import digest, stamp_files
from datamodules.multiview.checked import CheckedScene, CheckedView, Names, compact
from datamodules.multiview.formats.files import as_poses
from datamodules.multiview.lens import resized_K
from datamodules.multiview.picture_checks import check_colour, check_companion
from datamodules.multiview.scene import Scene, StoredScene, View
from datamodules.tensors.camera import sanitize_poses

MILLIMETRE = 0.001


def check_scene(path: Path, scene: Scene) -> CheckedScene:
    """Checks the scene that a reader made from `path`."""
    has_views = isinstance(scene, Scene) and isinstance(scene.views, Sequence) and len(scene.views) > 0
    if not has_views or not all(isinstance(view, View) for view in scene.views):
        raise TypeError(f"A reader must return a Scene with a list of View, or None. For {path} it did not.")
    stored = scene if isinstance(scene, StoredScene) else None
    folder = stored.folder if stored else path if path.is_dir() else path.parent
    where = stored.calibration if stored else path
    views = [_check_view(where, folder, view, str(number)) for number, view in enumerate(scene.views)]
    count = len(views[0].poses)
    if other := next((view for view in views if len(view.poses) != count), None):
        raise DataError(f"{path}: camera {other.name} has {len(other.poses):,} frames, but {views[0].name} {count:,}.")
    if not 0 <= scene.fps < math.inf:
        raise DataError(f"{where}: gives a frame rate of {scene.fps}.")

    sides = _sides(path, scene.splits, count)
    trainable = (sides != VAL) & (sides != TEST)
    if stored and stored.barred is not None:
        trainable &= ~np.array(stored.barred)
    pose_files = stored.pose_files if stored else None
    return CheckedScene(
        path=str(path),
        folder=str(folder),
        key=stored.key if stored else _key(path, folder, views[0]),
        room=None if scene.room is None else str(scene.room),
        room_key=stored.room_key if stored else None,
        fps=float(scene.fps),
        views=views,
        sides=compact(sides),
        trainable=compact(trainable),
        pose_files=None if pose_files is None else Names.encode(pose_files),
        pose_stamp=stamp_files(f"{folder}/{name}" for name in pose_files or ()),
    )


def _key(path: Path, folder: Path, view: CheckedView) -> str:
    name, content = path.resolve().name, view.colour.content
    if view.colour.storage == "array":
        return f"{name}#{digest(view.poses, content[0])[:16]}"
    return recording_key(name, view.poses, folder / Names(content)[0])


def _sides(path: Path, splits: Sequence[str | None] | None, count: int) -> np.ndarray:
    if splits is None:
        return np.full(count, NOWHERE, np.uint8)
    if len(splits) != count or not set(splits) <= {*SIDES, None}:
        raise DataError(f"{path}: splits must hold one of {', '.join(SIDES)} or None for each of {count:,} frames.")
    return np.array([NOWHERE if split is None else SIDES.index(split) for split in splits], np.uint8)


def valid_poses(poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The poses with the identity for each that is not finite or is singular, and which were valid."""
    clean, valid = sanitize_poses(torch.from_numpy(poses))
    return clean.numpy(), compact(valid.numpy())


def _check_view(where: Path, folder: Path, view: View, number: str) -> CheckedView:
    with reading(where, "poses", TypeError):
        count = len(view.poses)  # type: ignore[arg-type]
    if not count:
        raise DataError(f"{where}: has no frames.")
    poses, pose_valid = valid_poses(as_poses(where, view.poses, count))
    K = _per_frame(where, "K", view.K, count, (3, 3))
    calibrated = None if view.size is None else _per_frame(where, "the image size", view.size, count, (2,))
    if calibrated is not None and (bad := ~((calibrated > 0) & (calibrated < math.inf)).all(1)).any():
        height, width = calibrated[bad][0]
        raise DataError(
            f"{where}: gives an image a height of {height:g} and a width of {width:g}. Both must be above 0."
        )

    colour, sizes = check_colour(where, folder, view.images, K, calibrated)
    if calibrated is not None:
        K = resized_K(K, calibrated, sizes)
    lenses = _lenses(where, view, count)
    if (lenses is not None or view.depth_K is not None) and not np.isfinite(K).all():
        raise DataError(f"{where}: gives lens distortion or a depth camera, but no focal length to work with.")
    depth = check_companion(where, folder, "depth", view.depth, colour, sizes)
    floats = depth is not None and np.dtype(depth.dtype).kind == "f"
    unit = (1.0 if floats else MILLIMETRE) if view.depth_unit is None else view.depth_unit
    if not 0 < unit < math.inf:
        raise DataError(f"{where}: gives depth a unit of {unit} m. It must be above 0.")
    depth_K = None if view.depth_K is None else _per_frame(where, "depth_K", view.depth_K, 1, (3, 3))[0].copy()
    if depth_K is not None and not (np.isfinite(depth_K).all() and depth_K[0, 0] and depth_K[1, 1]):
        raise DataError(f"{where}: the depth camera has no valid intrinsics.")
    return CheckedView(
        name=number if view.name is None else str(view.name),
        colour=replace(colour, on_white=bool(view.on_white)),
        depth=depth,
        masks=check_companion(where, folder, "masks", view.masks, colour, sizes),
        sizes=compact(sizes),
        K=compact(K),
        K_known=bool(view.K_known),
        lenses=lenses,
        poses=poses,
        pose_valid=pose_valid,
        depth_unit=float(unit),
        depth_K=depth_K,
    )


def _per_frame(where: Path, name: str, values: Any, count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Numbers of `shape` that are given once or for each frame, as (count, *shape)."""
    with reading(where, name, TypeError, OverflowError):
        array = np.array(values, np.float64)
    if array.shape not in (shape, (count, *shape)):
        raise DataError(f"{where}: {name} has shape {array.shape}, where {shape} or {(count, *shape)} is needed.")
    return np.broadcast_to(array, (count, *shape))


def _lenses(where: Path, view: View, count: int) -> np.ndarray | None:
    lenses = np.zeros((count, 9))
    lenses[:, 0] = _per_frame(where, "fisheye", view.fisheye, count, ())
    if view.distortion is not None:
        with reading(where, "distortion", IndexError):
            terms = np.shape(view.distortion)[-1]
        coefficients = _per_frame(where, "distortion", view.distortion, count, (terms,))
        if terms not in (4, 5, 8) or not np.isfinite(coefficients).all():
            raise DataError(f"{where}: distortion must be 4, 5 or 8 finite numbers, not {coefficients[0].tolist()}.")
        lenses[:, 1 : 1 + terms] = coefficients
    return compact(lenses) if lenses.any() else None
