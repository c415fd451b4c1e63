"""Checks a scene against its files, and puts it in one form. Of the pictures, only headers are read."""

import io
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules.core.errors import DataError, Problems, reading
from datamodules.core.sides import NOWHERE, SIDES, TEST, VAL
from datamodules.core.splitting.recordings import recording_key
from datamodules.core.storage.digests import digest, stamp_files
from datamodules.media.codecs import JPEG, PNG, image_header
from datamodules.media.images import DepthFiles, MaskFiles, read_header
from datamodules.media.pixels import Header, checked_size
from datamodules.media.video_index import open_video, reading_video, video_header, video_index
from datamodules.multiview.checked import CheckedScene, CheckedView, Names, Pictures, compact
from datamodules.multiview.formats.files import as_poses, depth_files
from datamodules.multiview.lens import resized_K
from datamodules.multiview.scene import Scene, StoredScene, View
from datamodules.tensors.camera import sanitize_poses

MILLIMETRE = 0.001
LONGEST_SHARED_HEADER = 4096


def check_scene(path: Path, scene: Scene) -> CheckedScene:
    """Checks the scene that a reader made from `path`."""
    if not isinstance(scene, Scene) or not scene.views or not all(isinstance(view, View) for view in scene.views):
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

    colour, sizes = _check_colour(where, folder, view.images, K, calibrated)
    if calibrated is not None:
        K = resized_K(K, calibrated, sizes)
    lenses = _lenses(where, view, count)
    if (lenses is not None or view.depth_K is not None) and not np.isfinite(K).all():
        raise DataError(f"{where}: gives lens distortion or a depth camera, but no focal length to work with.")
    depth = _check_companion(where, folder, "depth", view.depth, colour, sizes)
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
        masks=_check_companion(where, folder, "masks", view.masks, colour, sizes),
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


def _is_pixels(content: Any) -> bool:
    return isinstance(content, np.ndarray) and content.ndim > 1


def _check_count(where: Path, kind: str, content: Any, count: int) -> None:
    if len(content) != count:
        raise DataError(f"{where}: has {count:,} poses, but {len(content):,} frames of {kind}.")


def _check_colour(
    where: Path, folder: Path, images: Any, K: np.ndarray, calibrated: np.ndarray | None
) -> tuple[Pictures, np.ndarray]:
    """The colour pictures, and the size of each as the calibration sees it."""
    count = len(K)
    if _is_pixels(images):
        if images.ndim != 4 or images.shape[3] != 3 or images.dtype != np.uint8:
            raise DataError(f"{where}: images are {images.dtype} {images.shape}, where uint8 (N, H, W, 3) is needed.")
        _check_count(where, "colour", images, count)
        storage, content, files = "array", images, [str(where)]
        headers = [Header(checked_size(where, *images.shape[1:3]))]
    elif isinstance(images, str | os.PathLike):
        storage, content, files = "video", Names.encode([images]), [str(folder / images)]
        headers = [video_header(files[0])]
        _check_video_length(where, files[0], count)
    else:
        _check_count(where, "colour", images, count)
        storage, content = "files", Names.encode(images)
        files = [os.path.join(folder, name) for name in images]  # noqa: PTH118 (one call a frame)
        headers = _read_headers(files)

    stored = np.broadcast_to([header.size for header in headers], (count, 2))
    turned = np.broadcast_to([header.orientation > 4 for header in headers], count)
    upright_sizes = np.where(turned[:, None], stored[:, ::-1], stored)
    expected = _size_by_principal_point(K, stored) if calibrated is None else calibrated
    # Where the sides cannot tell, calibration tools see images as they are stored and videos as they are played.
    wrong_as_stored, wrong_upright = _swapped(expected, stored), _swapped(expected, upright_sizes)
    upright = not wrong_upright.any() and (storage == "video" or bool(wrong_as_stored.any()))
    if not upright and wrong_as_stored.any():
        frame = int(np.argmax(wrong_as_stored * (1 + wrong_upright)))  # best, one that is wrong either way
        raise DataError(
            f"{files[frame % len(files)]}: is {stored[frame, 0]} high and {stored[frame, 1]} wide, but {where} "
            f"calibrates it as {expected[frame, 0]:g} high and {expected[frame, 1]:g} wide. Were the images turned "
            "after the poses were solved? Turn them back."
        )
    sizes = upright_sizes if upright else stored
    height, width = sizes.max(0).tolist()
    return Pictures(storage, content, (height, width), bool((sizes != sizes[0]).any()), upright), sizes


def _swapped(sizes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Where one of two sizes is clearly portrait and the other clearly landscape."""
    ratios = np.stack([np.log(pair[..., 0] / pair[..., 1]) for pair in (sizes, others)])
    return (ratios.max(0) > 0.02) & (ratios.min(0) < -0.02)


def _size_by_principal_point(K: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """For intrinsics that state no size: the stored one, with its sides swapped where only that centres them."""
    doubled = 2 * K[:, [1, 0], 2] + 1
    fits, fits_swapped = (np.isclose(doubled, size, rtol=0.1).all(1) for size in (stored, stored[:, ::-1]))
    return np.where((fits_swapped & ~fits)[:, None], stored[:, ::-1], stored)


def _read_headers(files: Sequence[str]) -> list[Header]:
    """The header of each image. Most start with the very bytes of the one before, and need not be parsed again."""
    headers: list[Header] = []
    shared = b""
    with Problems() as problems:
        for file in files:
            if not shared or _start_of(file, len(shared)) != shared:
                with problems.collect():
                    header = read_header(file)
                    shared = _header_bytes(file)
            if not problems.found:
                headers.append(header)
    return headers


def _start_of(file: str, count: int) -> bytes:
    try:
        with open(file, "rb", buffering=0) as stream:  # noqa: PTH123 (one call a frame)
            return stream.read(count)
    except (OSError, ValueError):  # `read_header` names the cause
        return b""


def _header_bytes(file: str) -> bytes:
    """The bytes that a short PNG or JPEG header is made from, or none."""
    stream = io.BytesIO(start := _start_of(file, LONGEST_SHARED_HEADER))
    if not start.startswith((PNG, JPEG)):
        return b""
    try:
        image_header(file, stream)
    except DataError:  # the header is longer
        return b""
    return start[: stream.tell() - 8]  # a PNG's last eight give the length and the type of its first block of pixels


def _check_video_length(where: Path, file: str, count: int) -> None:
    """Counts the frames, which means reading the whole file, only if its header does not declare `count`."""
    with reading_video(file):
        container, stream = open_video(file)
        with container:
            declared = stream.frames
    if declared != count and (found := video_index(file).count) != count:
        raise DataError(f"{file}: has {found:,} frames, but {where} gives {count:,}.")


def _check_companion(
    where: Path, folder: Path, kind: str, content: Any, colour: Pictures, sizes: np.ndarray
) -> Pictures | None:
    """A view's "depth" or "masks". None if no frame has any."""
    if content is None:
        return None
    _check_count(where, kind, content, len(sizes))
    if _is_pixels(content):
        if content.ndim != 3 or content.dtype.kind not in "biuf":
            raise DataError(f"{where}: {kind} is {content.dtype} {content.shape}, where numbers (N, h, w) are needed.")
        first, file, size = 0, where, checked_size(where, *content.shape[1:])
        pictures = Pictures("array", content, size, dtype=content.dtype.name)
    else:
        if (named := next((frame for frame, name in enumerate(content) if name is not None), None)) is None:
            return None
        track = depth_files(folder, content) if kind == "depth" else MaskFiles(folder, content)
        track.check()
        first, file, size = named, folder / content[named], track.size
        integers = isinstance(track, DepthFiles) and track.dtype.kind == "f" and not track.is_float
        dtype = "int32" if integers else track.dtype.name
        pictures = Pictures(
            "files", Names.encode(content), colour.size if colour.any_size else size, colour.any_size, dtype=dtype
        )
    if _swapped(np.array(size), sizes[first]):
        raise DataError(
            f"{file}: is {size[0]} high and {size[1]} wide, but its image is {sizes[first, 0]} high and "
            f"{sizes[first, 1]} wide. Turn one of them."
        )
    return pictures
