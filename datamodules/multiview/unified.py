"""Unified multi-camera episodes: `metadata.json`, with frames or one video a camera."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules.core.errors import DataError, log, reading
from datamodules.core.splitting.recordings import recording_key
from datamodules.core.storage.mapped import load_npz
from datamodules.media.tracks import ImageFiles, Track, Video
from datamodules.multiview.scene import DepthFiles, Scene, View, as_poses, read_json
from datamodules.tensors.camera import sanitize_poses

MAX_FRAMES = 10_000_000


def _setting(metadata: Mapping[str, Any], section: str, key: str, default: Any) -> Any:
    return (metadata.get(section) or {}).get(key) or default


def _cameras(files: list[Path], count: int, inverted: bool) -> tuple[np.ndarray, np.ndarray]:
    """K and poses, from one file a frame or one file for all frames."""
    Ks, poses = [], []
    for file in files:
        arrays = load_npz(file, "intrinsics", "extrinsics", optional=["distortion"])
        K, pose = (array if array.ndim == 3 else array[None] for array in arrays[:2])
        if K.shape != (count // len(files), 3, 3):
            raise DataError(
                f"{file}: has intrinsics of shape {K.shape}, where ({count // len(files)}, 3, 3) is needed."
            )
        if any(np.any(distortion) for distortion in arrays[2:]):
            raise DataError(f"{file}: has lens distortion of an unstated model. Undistort the images first.")
        Ks.append(K.astype(np.float64))
        poses.append(as_poses(file, pose, len(K)))
    joined = np.concatenate(poses)
    if inverted:
        clean, valid = sanitize_poses(torch.from_numpy(joined))
        joined = np.where(valid[:, None, None], torch.linalg.inv_ex(clean).inverse, np.nan)
    return np.concatenate(Ks), joined


def _view(folder: Path, metadata: Mapping[str, Any], name: str, count: int) -> View | None:
    """None for a camera that has no images, such as a target to be rendered."""
    suffix = _setting(metadata, "rgb", "extension", "jpg").lstrip(".")
    videos = _setting(metadata, "info", "storage", "videos" if suffix.lower() == "mp4" else "frames") == "videos"
    images = folder / "rgb" / (f"{name}.mp4" if videos else name)
    if not images.exists():
        return None
    stems = [f"{frame:010}" for frame in range(count)]
    colour: Track = Video(images) if videos else ImageFiles(images, [f"{stem}.{suffix}" for stem in stems])
    if colour.count != count:
        raise DataError(f"{images}: has {colour.count:,} frames, but metadata.json gives num_frames {count:,}.")
    direction = _setting(metadata, "extrinsics", "transform", "cam2world").lower()
    if direction not in ("cam2world", "world2cam"):
        raise ValueError(f"extrinsics.transform is {direction!r}, not cam2world or world2cam")
    lowdim = [f"{name}.npz"] if videos else [f"{name}/{stem}.npz" for stem in stems]
    K, poses = _cameras([folder / "lowdim" / file for file in lowdim], count, direction == "world2cam")
    stated = metadata.get("resolution")
    height, width = (stated.get(name) if isinstance(stated, dict) else stated) or colour.size
    view = View(name, colour, K, (int(height), int(width)), poses)
    files = [folder / "depth" / name / f"{stem}.npz" for stem in stems] if (folder / "depth" / name).is_dir() else []
    if any(present := [file if file.exists() else None for file in files]):
        view.depth = DepthFiles(present)
        view.depth_unit = 1.0 if view.depth.dtype.kind == "f" else 0.001
    elif files or (folder / "depth" / f"{name}.zarr").exists():
        log.warning("%s: the depth of camera %s is not one .npz a frame, so it is not read.", folder, name)
    return view


def read_scene(folder: Path) -> Scene:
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
        views = [view for name in names if (view := _view(folder, metadata, str(name), int(count)))]
        fps = float(metadata.get("framerate") or 0)
    if not views:
        raise DataError(f"{folder / 'rgb'}: holds images for none of the cameras {names}.")
    key = recording_key(folder.resolve().name, views[0].poses, next(views[0].colour.files()))
    return Scene(folder, key, views, fps)
