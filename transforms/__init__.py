"""Hooks to pass as `transform=`, and the tensor functions that the built-in hooks use. All work on any device."""

from datamodules.drop7.planes import expand_records
from datamodules.tensors.camera import Camera, resize_intrinsics, sanitize_intrinsics, sanitize_poses
from datamodules.tensors.depth import clip_depth, depth_in_metres, scale_depth, scale_scene
from datamodules.tensors.images import IMAGENET_MEAN, IMAGENET_STD, normalize_images
from datamodules.tensors.ragged import pad_events, pad_packed
from datamodules.tensors.rotations import rotation_from_6d, rotation_to_6d
from datamodules.tensors.voxels import in_volume, voxel_center, voxel_index
from datamodules.tensors.window import strided_fps, temporal_window, valid_length
from transforms.keyed import DataTransforms
from transforms.picture_hooks.augmentation import Compose
from transforms.picture_hooks.crop import RandomResizedCrop
from transforms.picture_hooks.jitter import ColorJitter

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "Camera",
    "ColorJitter",
    "Compose",
    "DataTransforms",
    "RandomResizedCrop",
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
