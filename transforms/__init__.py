"""Pure tensor functions that turn a compact batch into what a model takes, on any device."""

from transforms.camera import Camera, resize_intrinsics, sanitize_intrinsics, sanitize_poses
from transforms.depth import clip_depth, depth_in_metres, scale_depth, scale_scene
from transforms.drop7 import expand_records
from transforms.images import IMAGENET_MEAN, IMAGENET_STD, normalize_images
from transforms.keyed import DataTransforms
from transforms.ragged import pad_events, pad_packed
from transforms.rotations import rotation_from_6d, rotation_to_6d
from transforms.voxels import in_volume, voxel_center, voxel_index
from transforms.window import strided_fps, temporal_window, valid_length

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "Camera",
    "DataTransforms",
    "clip_depth",
    "depth_in_metres",
    "expand_records",
    "in_volume",
    "normalize_images",
    "pad_events",
    "pad_packed",
    "resize_intrinsics",
    "rotation_from_6d",
    "rotation_to_6d",
    "sanitize_intrinsics",
    "sanitize_poses",
    "scale_depth",
    "scale_scene",
    "strided_fps",
    "temporal_window",
    "valid_length",
    "voxel_center",
    "voxel_index",
]
