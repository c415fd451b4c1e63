"""The window, cameras and depth settings for batches that are keyed by `(time, cam)` or by time."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from datamodules.tensors.camera import Camera, sanitize_intrinsics, sanitize_poses
from datamodules.tensors.depth import adjust_depths
from datamodules.tensors.window import strided_fps, temporal_window
from transforms.timeline import FRAME_ENTRIES, Timeline, camera_of, clip_times, is_mapping, key_at, time_of

LATENT_PIXELS = 8
EGO = "ego"

Size = tuple[int, int]

log = logging.getLogger("transforms")


@dataclass(frozen=True)
class DataTransforms:
    """Prepares a collated batch.

    Attributes:
        temporal_ratio: Clips are cut to `k * temporal_ratio + 1` frames.
        reference_camera: If set, `cams` are re-anchored on this camera's first kept frame.
        scale_scene: If set, depth and the positions in `cams` are multiplied by it.
        static: Names of entries that do not run over time, however they look.
    """

    temporal_ratio: int = 4
    reference_camera: Hashable = None
    scale_scene: float | None = None
    static: Collection[str] = ()

    def prepare_batch(
        self,
        batch: dict,
        fps: Any = None,
        frame_stride: int = 1,
        frame_trim: int = 0,
        frame_offset: float = 0.0,
        clip_depth: float | None = None,
        scale_depth: float | None = None,
    ) -> tuple[dict, Any]:
        """Returns a new batch and its frame rate. A prepared batch comes back as it is, with the same rate.

        The window is that of `temporal_window`. Depth is clipped first, then scaled.
        """
        prepared = batch.get("prepared", False)
        if prepared is True or (prepared is not False and torch.as_tensor(prepared).all()):
            return dict(batch), batch.get("prepared_fps", fps)
        for name in (*FRAME_ENTRIES, "intrinsics"):
            if batch.get(name) is not None and not is_mapping(type(batch[name])):
                raise ValueError(
                    f"batch[{name!r}] must be a dict keyed by (time, cam), not a {type(batch[name]).__name__}. "
                    "Do all rows of the batch have it?"
                )
        stride = frame_stride or 1
        batch = self._window(batch, stride, max(frame_trim or 0, 0), frame_offset)
        if batch.get("cams") is None and batch.get("extrinsics") is not None:
            self._add_cameras(batch)
        for limit, factor in ((clip_depth, scale_depth), (None, self.scale_scene)):
            if (limit, factor) != (None, None) and (depths := batch.get("depth")):
                batch["depth"] = dict(zip(depths, adjust_depths([*depths.values()], limit, factor), strict=True))
        if self.scale_scene is not None and batch.get("cams"):
            batch["cams"] = {key: camera.scaled(self.scale_scene) for key, camera in batch["cams"].items()}
        batch["prepared"] = True
        if fps is not None:
            batch["prepared_fps"] = fps = strided_fps(fps, stride)
        return batch, fps

    def _window(self, batch: dict, stride: int, trim: int, offset: float) -> dict:
        temporal = {name: entry for name, entry in batch.items() if name not in self.static} if self.static else batch
        times = clip_times(temporal)
        window = temporal_window(len(times), stride, trim, offset, self.temporal_ratio)
        kept = times[window.start : window.stop : window.step]
        if not times:
            return dict(batch)
        if len(kept) < trim or (len(kept) == 1 < len(times) and trim != 1):
            log.warning("frame_stride=%s and frame_trim=%s keep %d of %d frames.", stride, trim, len(kept), len(times))
        changed = Timeline(times, kept, self.temporal_ratio).apply(temporal)
        if "fps" in temporal:
            changed["fps"] = strided_fps(changed["fps"], stride)
        return {**batch, **changed, "frame_indices": list(kept)}

    def _add_cameras(self, batch: dict) -> None:
        poses, intrinsics = batch.pop("extrinsics"), batch.pop("intrinsics", None) or {}
        if not poses:
            raise ValueError("batch['extrinsics'] holds no pose at any of the kept times.")
        cameras, batch["pose_valid"], batch["intrinsics_valid"] = _cameras(batch, poses, intrinsics)
        batch["cams"] = cameras
        if batch.get("extrinsics_orig"):
            batch["cams_orig"] = _cameras(batch, batch["extrinsics_orig"], intrinsics)[0]
        if self.reference_camera is None:
            return
        if (anchor := (0, self.reference_camera)) not in cameras:
            raise ValueError(f"reference_camera {self.reference_camera!r} has no pose in this batch.")
        valid = batch["pose_valid"] = {key: ok & batch["pose_valid"][anchor] for key, ok in batch["pose_valid"].items()}
        batch.setdefault("cams_orig", cameras)
        batch["cams"] = {key: camera.relative_to(cameras[anchor], valid[key]) for key, camera in cameras.items()}


def _cameras(batch: dict, poses: Mapping[Any, Tensor], intrinsics: Mapping[Any, Tensor]) -> tuple[dict, dict, dict]:
    """Cameras, and which of their poses and intrinsics are real. A frame with no pose gets an invalid one."""
    examples = {camera_of(key): pose for key, pose in poses.items()}
    poses = dict(poses)
    for key in batch.get("rgb") or batch.get("lat_rgb") or batch.get("depth") or ():
        if key not in poses and camera_of(key) in examples:
            poses[key] = torch.zeros_like(examples[camera_of(key)])
    poses = {key: poses[key] if poses[key].dim() > 2 else poses[key][None] for key in sorted(poses, key=time_of)}  # type: ignore[arg-type]
    sizes, given = _image_sizes(batch, poses), {}
    for key, pose in poses.items():
        K = None if camera_of(key) == EGO else intrinsics.get(key if key in intrinsics else key_at(0, camera_of(key)))
        given[key] = pose.new_zeros(1, 3, 3) if K is None else K
    Ks, K_valid = _in_bulk(sanitize_intrinsics, given, sizes)
    Ts, T_valid = _in_bulk(lambda stack, _: sanitize_poses(stack), poses, sizes)
    return {key: Camera(Ks[key], Ts[key], sizes[key]) for key in poses}, T_valid, K_valid


def _image_sizes(batch: dict, keys: Collection[Any]) -> dict[Any, Size]:
    """Each frame's own size; else its camera's; else, for a camera with no images, the one size there is."""
    known: dict[Any, Size] = {}
    for name, factor in (("rgb", 1), ("lat_rgb", LATENT_PIXELS), ("depth", 1)):
        if entry := batch.get(name):
            known = {key: (x.shape[-2] * factor, x.shape[-1] * factor) for key, x in entry.items()}
            break
    if all(key in known and camera_of(key) != EGO for key in keys):
        return known
    by_camera = {camera_of(key): size for key, size in known.items()}
    only = next(iter(known.values())) if len(set(known.values())) == 1 else None
    sizes = {}
    for key in keys:
        size = (1, 1) if camera_of(key) == EGO else known.get(key) or by_camera.get(camera_of(key)) or only
        if size is None:
            raise ValueError(
                f"Camera {camera_of(key)!r} has poses but no rgb, lat_rgb or depth, and the batch has no "
                "single image size to give it. Add an image for it, or leave out its poses."
            )
        sizes[key] = size
    return sizes


def _in_bulk(
    sanitize: Callable[[Tensor, Size], tuple[Tensor, Tensor]], matrices: dict[Any, Tensor], sizes: dict[Any, Size]
) -> tuple[dict, dict]:
    """Sanitises all matrices of one shape in one call."""
    alike = defaultdict(list)
    for key, matrix in matrices.items():
        alike[sizes[key], matrix.shape, matrix.dtype, matrix.device].append(key)
    clean: dict[Any, Tensor] = {}
    valid: dict[Any, Tensor] = {}
    for (size, *_), keys in alike.items():
        for results, stack in zip(
            (clean, valid), sanitize(torch.stack([matrices[key] for key in keys]), size), strict=True
        ):
            results.update(zip(keys, stack.unbind(), strict=True))
    return clean, valid
