"""Finds the pictures in a batch, and which of them one camera took."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from datamodules.core.source import Batch
from datamodules.tensors.camera import Camera

PROJECTION = "world_to_camera"
"""The key of LIBERO's projection, by which its batches are known."""

LARGEST_MATRIX = 4
"""A value with a side this short is taken for matrices or points, unless its key calls it a picture."""

COLOUR_WORDS = frozenset({"rgb", "color", "colour"})
MEASUREMENT_WORDS = frozenset({"depth", "disparity", "mask", "seg", "segmentation"})
"""Words for pictures whose values must be neither blended nor recoloured. Videos store those in three channels too."""

PICTURE_WORDS = COLOUR_WORDS | MEASUREMENT_WORDS | {"image", "images", "video"}
GENERAL_WORDS = PICTURE_WORDS | {"observation", "observations", "obs", "cam", "cams", "camera"}


def as_clips(pictures: Tensor) -> Tensor:
    """A view of shape (B, T, V, C, H, W). Pictures that lack an axis of views, or of time too, get one of size 1."""
    if pictures.dim() not in (4, 5, 6):
        raise ValueError(
            "Pictures must have shape (B, C, H, W), (B, T, C, H, W) or (B, T, V, C, H, W), "
            f"not {tuple(pictures.shape)}."
        )
    while pictures.dim() < 6:
        pictures = pictures.unsqueeze(-4)
    return pictures


def has_three_channels(value: Any) -> bool:
    """Whether a value has three channels of floats or bytes."""
    if not isinstance(value, Tensor) or value.dim() < 4:
        return False
    return value.shape[-3] == 3 and (value.is_floating_point() or value.dtype == torch.uint8)


def is_colour(batch: Batch, key: str) -> bool:
    """Whether a value has three channels, and its key does not call it depth or a mask."""
    words = _words(key)
    is_measurement = COLOUR_WORDS.isdisjoint(words) and not MEASUREMENT_WORDS.isdisjoint(words)
    return has_three_channels(batch[key]) and not is_measurement


def mask_of(batch: Batch, pictures: Tensor) -> Tensor | None:
    """The batch's `mask`, if it says which pixels of these pictures are valid."""
    mask = batch.get("mask")
    shape = (*pictures.shape[:-3], 1, *pictures.shape[-2:])
    return mask if isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == shape else None


def find_cameras(batch: Batch) -> dict[str, list[str]]:
    """For each camera, the key of its main picture, and the keys of the values that must stay in step with it.

    In clips and LIBERO, everything goes with `rgb`. Elsewhere each colour picture is a camera, and any other
    picture goes with the camera that its key names, as `observation.depth.top` does with `observation.images.top`.
    """
    if not isinstance(batch, Mapping):
        raise ValueError(f"Pictures are found in a batch that is a dict, not a {type(batch).__name__}.")
    pictures = [key for key in batch if _is_picture(batch, key)]
    if not pictures:
        raise ValueError(
            f"The batch holds no picture of shape (B, ..., C, H, W) with 1 or 3 channels. Its keys are {list(batch)}."
        )
    geometry = [key for key, value in batch.items() if isinstance(value, Camera) or key == PROJECTION]
    if "rgb" in pictures and geometry:
        return {"rgb": [key for key in pictures + geometry if key != "rgb"]}

    colours = [key for key in pictures if is_colour(batch, key)]
    cameras: dict[str, list[str]] = {key: [] for key in colours}
    for key in pictures + geometry:
        if key in cameras:
            continue
        name = _camera_name(key)
        if (namesake := _camera_named(name, cameras)) is not None:
            cameras[namesake].append(key)
        elif key in geometry and len(cameras) > 1:
            raise ValueError(f"Cannot tell which of {list(cameras)} batch[{key!r}] describes. Say so with keys=.")
        elif key in geometry or len(colours) == 1 or (colours and not name):
            cameras[next(iter(cameras))].append(key)
        else:
            cameras[key] = []
    return cameras


def _words(key: Any) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", str(key).lower())


def _camera_name(key: str) -> list[str]:
    return [word for word in _words(key) if word not in GENERAL_WORDS]


def _camera_named(name: list[str], cameras: Iterable[str]) -> str | None:
    """The camera of that name, or else the one with the longest name whose words are all in it."""
    names = {main: _camera_name(main) for main in cameras}
    if equal := [main for main, words in names.items() if words == name]:
        return equal[0]
    within = [main for main, words in names.items() if words and set(words) <= set(name)]
    return max(within, key=lambda main: len(names[main]), default=None)


def _is_picture(batch: Batch, key: str) -> bool:
    value = batch[key]
    has_window = f"{key}_is_pad" in batch  # so that a window of three matrices is not taken for three channels
    if not isinstance(value, Tensor) or value.dim() < 4 + has_window or value.shape[-3] not in (1, 3):
        return False
    return min(value.shape[-2:]) > LARGEST_MATRIX or not PICTURE_WORDS.isdisjoint(_words(key))


def check_keys(batch: Batch, keys: Iterable[str]) -> None:
    """Refuses `keys` that the batch lacks."""
    if missing := sorted(key for key in keys if key not in batch):
        raise ValueError(f"keys names {missing}, which the batch lacks. It has {list(batch)}.")


def check_nothing_is_left(batch: Batch, cameras: dict[str, list[str]]) -> None:
    """Refuses a value that lies over a picture pixel for pixel, but that no camera would keep in step."""
    handled = set(cameras).union(*cameras.values())
    sizes = {batch[key].shape[-2:] for key in cameras if min(batch[key].shape[-2:]) > LARGEST_MATRIX}
    for key, value in batch.items():
        if key in handled or f"{key}_is_pad" in batch or not isinstance(value, Tensor):
            continue
        if value.dim() > 2 and value.shape[-2:] in sizes:
            raise ValueError(
                f"batch[{key!r}] has shape {tuple(value.shape)}, which ends in the size of a picture. To crop it, "
                "give it an axis of channels and name it in keys=. To leave it alone, pass keys= without it."
            )
