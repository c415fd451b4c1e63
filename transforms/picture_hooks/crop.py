"""A random crop that depth, masks and cameras follow."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from datamodules.core.context import Context
from datamodules.core.errors import listed, whole
from datamodules.core.source import Batch
from datamodules.tensors.camera import Camera, crop_projection
from datamodules.tensors.devices import upload
from transforms.picture_hooks.augmentation import Augmentation, between, checked_range
from transforms.picture_hooks.pictures import (
    PROJECTION,
    as_clips,
    check_keys,
    check_nothing_is_left,
    find_cameras,
    is_colour,
    mask_of,
)
from transforms.picture_hooks.resampling import Span, resample_nearest, resample_smoothly, resample_with_mask

SMALLEST = 1e-6
"""The least scale or ratio."""


class RandomResizedCrop(Augmentation):
    """A hook that cuts a random box out of each clip and camera, and resizes it to `size`.

    All frames of a clip share the box. Colour is resized bilinearly with antialiasing. Depth and masks take the
    nearest pixel, so no depth is made up between two surfaces. Every `Camera` in the batch, and LIBERO's
    `world_to_camera`, is changed to describe the new pixels.

    Outside training the box is the largest that training can draw, in the centre, and as near to the shape of
    `size` as `ratio` allows.
    """

    def __init__(
        self,
        size: int | tuple[int, int],
        scale: float | tuple[float, float] = (0.5, 1.0),
        ratio: float | tuple[float, float] | None = None,
        *,
        keys: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Checks the arguments.

        Args:
            size: The (H, W) of the result, or one side.
            scale: The range of the box's area, as a share of the picture's. A box that would not fit is made smaller.
            ratio: The range of the box's width over its height. If unset, that of `size`, so nothing is stretched.
            keys: The pictures to crop, each with the keys of the depth, masks and cameras that follow it. If unset,
                they are found by their shapes and names.
        """
        if len(sides := listed(size)) not in (1, 2):
            raise ValueError(f"size must be one side or (H, W), not {size!r}.")
        self.size = whole("size", sides[0], 1), whole("size", sides[-1], 1)
        self.scale = checked_range("scale", scale, SMALLEST, 1)
        self.ratio = checked_range("ratio", self.size[1] / self.size[0] if ratio is None else ratio, SMALLEST)
        if not isinstance(keys, Mapping | None):
            raise ValueError(f"keys must be a dict such as {{'rgb': ['depth', 'cams']}}, not {keys!r}.")
        self.keys = None if keys is None else {main: listed(others or []) for main, others in keys.items()}
        named = Counter(key for main, others in (self.keys or {}).items() for key in (main, *others))
        if repeated := [key for key, count in named.items() if count > 1]:
            raise ValueError(f"keys names {repeated} more than once, but a value can follow only one box.")

    def __call__(self, batch: Batch, context: Context) -> Batch:
        if self.keys is None:
            cameras = find_cameras(batch)
            check_nothing_is_left(batch, cameras)
        else:
            cameras = self.keys
            check_keys(batch, set(cameras).union(*cameras.values()))
        result = dict(batch)
        for main, others in cameras.items():
            result |= self._crop_together(batch, context, main, others)
        return result

    def _crop_together(self, batch: Batch, context: Context, main: str, others: list[str]) -> Batch:
        clips = as_clips(batch[main])
        height, width = clips.shape[-2:]
        draws = self._draw(context, main, clips.shape, 4)
        boxes = upload(self._boxes(draws, height, width, context.training), clips.device)
        rows, columns = Span(boxes[0], boxes[2], height), Span(boxes[1], boxes[3], width)

        cropped: Batch = {}
        for key in (main, *others):
            value = batch[key]
            if isinstance(value, Camera):
                cropped[key] = self._crop_intrinsics(value, rows, columns)
            elif key == PROJECTION:
                cropped[key] = self._crop_projection(value, batch.get("camera_valid"), boxes)
            elif key == main and is_colour(batch, key):
                mask = mask_of(batch, value) if "mask" in others else None
                cropped[key] = self._crop_colour(value, mask, rows, columns)
            else:
                nearest = resample_nearest(as_clips(value), rows, columns, self.size)
                cropped[key] = nearest.view(*value.shape[:-2], *self.size)
        return cropped

    def _boxes(self, draws: np.ndarray, height: int, width: int, training: bool) -> np.ndarray:
        """Top, left, height and width in whole pixels, (4, B, V), from four uniform numbers for each box."""
        shape_draw, area_draw, top_draw, left_draw = draws
        # Only the ratios between these two leave room for the least area. If none is allowed, the nearest stands in.
        aspect = width / height
        tallest, widest = np.clip([aspect * self.scale[0], aspect / self.scale[0]], *self.ratio)
        if training:
            ratio = np.exp(between(np.log(tallest), np.log(widest), shape_draw))
        else:
            ratio = np.full_like(shape_draw, np.clip(self.size[1] / self.size[0], tallest, widest))
        room = np.minimum(ratio / aspect, aspect / ratio)
        least, most = np.minimum(self.scale[0], room), np.minimum(self.scale[1], room)
        area = height * width * (between(least, most, area_draw) if training else most)
        box_height = np.sqrt(area / ratio).round().clip(1, height)
        box_width = np.sqrt(area * ratio).round().clip(1, width)
        if training:
            top, left = top_draw * (height - box_height + 1), left_draw * (width - box_width + 1)
        else:
            top, left = (height - box_height) / 2, (width - box_width) / 2
        return np.stack([top, left, box_height, box_width]).astype(np.int64)

    def _crop_colour(self, pictures: Tensor, mask: Tensor | None, rows: Span, columns: Span) -> Tensor:
        if mask is None:
            floats = resample_smoothly(as_clips(pictures), rows, columns, self.size)
        else:
            floats = resample_with_mask(as_clips(pictures), as_clips(mask), rows, columns, self.size)
        if not pictures.is_floating_point():
            floats.round_()
        return floats.to(pictures.dtype).view(*pictures.shape[:-2], *self.size)

    def _crop_intrinsics(self, camera: Camera, rows: Span, columns: Span) -> Camera:
        (top, height), (left, width) = rows.on(camera.hw[0]), columns.on(camera.hw[1])
        box = torch.stack([top, left, height, width])[:, :, None]  # (4, B, 1, V), for cameras of shape (B, T, V)
        for _ in range(3 - max(1, len(camera.shape))):
            box = box.squeeze(-1)
        top, left, height, width = box
        return camera.crop(top, left, height, width, self.size)

    def _crop_projection(self, matrices: Tensor, known: Tensor | None, boxes: Tensor) -> Tensor:
        """LIBERO's matrix counts pixels from the corner. One that is rigid gives metres, and stays as it is."""
        top, left, height, width = boxes[..., 0]
        axes = matrices[:, :3, :3]
        products = (axes[:, :, None] * axes[:, None]).sum(-1)
        gives_pixels = (products - torch.eye(3, device=axes.device)).abs().amax((1, 2)) > 1e-2
        if known is not None:
            gives_pixels &= known
        cropped = crop_projection(matrices, top, left, height, width, self.size, centre=0.5)
        return torch.where(gives_pixels[:, None, None], cropped, matrices)
