"""Unified multi-camera episodes: `metadata.json`, with frames or one video a camera."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules.core.errors import DataError, log, reading
from datamodules.core.splitting.recordings import recording_key
from datamodules.multiview.formats.files import as_poses, is_file, names_in, read_json
from datamodules.multiview.formats.npz import SimilarArchives
from datamodules.multiview.scene import StoredScene, View
from datamodules.tensors.camera import sanitize_poses

MAX_FRAMES = 10_000_000


def _setting(metadata: Mapping[str, Any], section: str, key: str, default: Any) -> Any:
    return (metadata.get(section) or {}).get(key) or default


def _cameras(files: list[str], count: int, inverted: bool) -> tuple[np.ndarray, np.ndarray]:
    """K and poses, from one file a frame or one file for all frames."""
    archives, per_file = SimilarArchives(["intrinsics", "extrinsics"], ["distortion"]), count // len(files)
    Ks, poses = [], []
    for file in files:
        arrays = archives.load(file)
        K, pose = (array if array.ndim == 3 else array[None] for array in arrays[:2])
        if K.shape != (per_file, 3, 3):
            raise DataError(f"{file}: has intrinsics of shape {K.shape}, where ({per_file}, 3, 3) is needed.")
        if any(np.any(distortion) for distortion in arrays[2:]):
            raise DataError(f"{file}: has lens distortion of an unstated model. Undistort the images first.")
        Ks.append(K.astype(np.float64))
        poses.append(as_poses(file, pose, per_file))
    joined = np.concatenate(poses)
    if inverted:
        clean, valid = sanitize_poses(torch.from_numpy(joined))
        joined = np.where(valid[:, None, None], torch.linalg.inv_ex(clean).inverse, np.nan)
    return np.concatenate(Ks), joined


def _depth(folder: Path, camera: str, count: int) -> list[str | None] | None:
    present = set(names_in(folder / "depth" / camera))
    names = (f"{frame:010}.npz" for frame in range(count if present else 0))
    depth = [f"depth/{camera}/{name}" if name in present else None for name in names]
    if any(depth):
        return depth
    if present or (folder / "depth" / f"{camera}.zarr").exists():
        log.warning("%s: the depth of camera %s is not one .npz a frame, so it is not read.", folder, camera)
    return None


def _view(folder: Path, metadata: Mapping[str, Any], camera: str, count: int) -> tuple[View, list[str]] | None:
    """The view and the files of its cameras. None for a camera that has no images, such as a target to be rendered."""
    suffix = _setting(metadata, "rgb", "extension", "jpg").lstrip(".")
    videos = _setting(metadata, "info", "storage", "videos" if suffix.lower() == "mp4" else "frames") == "videos"
    images: str | list[str] = f"rgb/{camera}.mp4"
    lowdim = [f"{folder}/lowdim/{camera}.npz"]
    if not (folder / "rgb" / (f"{camera}.mp4" if videos else camera)).exists():
        return None
    if not videos:
        images = []
        for frame in range(count):  # stops at the first gap, however many frames are declared
            images.append(f"rgb/{camera}/{frame:010}.{suffix}")
            if not is_file(folder, images[-1]):
                raise DataError(
                    f"{folder / images[-1]}: is missing, but {folder / 'metadata.json'} gives num_frames {count:,}."
                )
        lowdim = [f"{folder}/lowdim/{camera}/{frame:010}.npz" for frame in range(count)]
    direction = _setting(metadata, "extrinsics", "transform", "cam2world").lower()
    if direction not in ("cam2world", "world2cam"):
        raise ValueError(f"extrinsics.transform is {direction!r}, not cam2world or world2cam")
    K, poses = _cameras(lowdim, count, direction == "world2cam")
    resolution = metadata.get("resolution")
    size = (resolution.get(camera) if isinstance(resolution, dict) else resolution) or None
    return View(images, poses, K, name=camera, size=size, depth=_depth(folder, camera, count)), lowdim


def read_scene(folder: Path, skip_missing: bool) -> StoredScene:
    file = folder / "metadata.json"
    metadata = read_json(file)
    if pickled := next((folder / "lowdim").glob("*.pkl"), None):
        raise DataError(
            f"{pickled}: is a pickle, which can run code and is never loaded. Convert lowdim/ to .npz files."
        )
    names, count = metadata.get("cameras"), metadata.get("num_frames")
    if not isinstance(names, list) or not isinstance(count, int | float) or not 0 < count <= MAX_FRAMES or count % 1:
        raise DataError(f'{file}: needs "cameras", a list of names, and "num_frames", from 1 to {MAX_FRAMES:,}.')
    with reading(file, "episode metadata", TypeError, AttributeError):
        model = _setting(metadata, "intrinsics", "model", "pinhole")
        if model.lower() != "pinhole" or np.any(_setting(metadata, "intrinsics", "distortion", 0)):
            raise DataError(f"{file}: has lens distortion (model {model!r}). Undistort the images first.")
        found = list(filter(None, (_view(folder, metadata, str(name), int(count)) for name in names)))
        fps = float(metadata.get("framerate") or 0)
    if not found:
        raise DataError(f"{folder / 'rgb'}: holds images for none of the cameras {names}.")
    views = [view for view, _ in found]
    first_file = views[0].images if isinstance(views[0].images, str) else views[0].images[0]  # type: ignore[index]
    folders = [folder / "rgb", folder / "lowdim", *(folder / "depth" / str(name) for name in names)]
    return StoredScene(
        views,
        fps=fps,
        folder=folder,
        calibration=file,
        key=recording_key(folder.resolve().name, np.asarray(views[0].poses), folder / first_file),
        sources=[*folders, *(name for _, lowdim in found for name in lowdim)],
    )
