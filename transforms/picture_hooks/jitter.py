"""Random changes of colour, made in one pass over the pixels."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from datamodules.core.context import Context
from datamodules.core.errors import listed
from datamodules.core.source import Batch
from datamodules.tensors.buffers import empty_floats
from datamodules.tensors.devices import upload
from datamodules.tensors.images import IMAGENET_MEAN, IMAGENET_STD
from transforms.picture_hooks.augmentation import Augmentation, Range, between, checked_range
from transforms.picture_hooks.pictures import (
    PROJECTION,
    as_clips,
    check_keys,
    find_cameras,
    has_three_channels,
    is_colour,
    mask_of,
)

LUMA = np.array([0.299, 0.587, 0.114])
"""The shares of red, green and blue in a colour's grey level (ITU-R BT.601)."""

ONTO_GREY = np.full((3, 3), 1 / 3)
AROUND_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
"""The projection onto the axis of greys, and the cross product with it. They make up a rotation about it."""


def _range_around(name: str, value: float | Sequence[float], neutral: float, least: float, most: float) -> Range:
    """An argument that is `(low, high)`, or the distance from `neutral` to either end."""
    if not isinstance(value, Real):
        return checked_range(name, value, least, most)
    distance, _ = checked_range(name, value, 0, most)
    return max(least, neutral - distance), neutral + distance


class ColorJitter(Augmentation):
    """A hook that changes brightness, contrast, saturation and hue at random, in that order, in training only.

    There is one draw for each clip and camera, so a colour changes alike in all frames of a clip. Pixels that
    the batch's `mask` marks as invalid stay as they are. Normalised pictures stay normalised.

    The arguments mean what they do in torchvision, and the four changes are joined into one affine map of each
    pixel. So colours are clamped once, at the end, contrast turns about the mean grey of the whole clip, and hue
    is a rotation about the axis of greys.
    """

    def __init__(
        self,
        brightness: float | tuple[float, float] = 0.0,
        contrast: float | tuple[float, float] = 0.0,
        saturation: float | tuple[float, float] = 0.0,
        hue: float | tuple[float, float] = 0.0,
        *,
        keys: Sequence[str] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        """Checks the arguments.

        Args:
            brightness: The range of the factor on every colour. A number x means (1 - x, 1 + x).
            contrast: Likewise for the factor on a colour's distance from the clip's mean grey.
            saturation: Likewise for the factor on a colour's distance from its own grey.
            hue: The range of the turn of the colour wheel, from -0.5 to 0.5. A number x means (-x, x).
            keys: The pictures to change. All colour pictures if unset.
            mean: With `std`, how the pictures were normalised from 0..1, one number a channel. If unset, floats
                run from 0 to 1, bytes from 0 to 255, and LIBERO's pictures have ImageNet's normalisation.
            std: See `mean`.
        """
        self.brightness = _range_around("brightness", brightness, 1, 0, math.inf)
        self.contrast = _range_around("contrast", contrast, 1, 0, math.inf)
        self.saturation = _range_around("saturation", saturation, 1, 0, math.inf)
        self.hue = _range_around("hue", hue, 0, -0.5, 0.5)
        self.keys = None if keys is None else listed(keys)
        self.mean, self.std = (None if x is None else tuple(map(float, listed(x))) for x in (mean, std))
        if (self.mean or self.std) and not (len(self.mean or ()) == len(self.std or ()) == 3 and min(listed(std)) > 0):
            raise ValueError(f"mean and std must be three numbers each, with std above 0, not {mean!r} and {std!r}.")

    def __call__(self, batch: Batch, context: Context) -> Batch:
        result = dict(batch)
        if not context.training:
            return result
        keys = _colour_keys(batch) if self.keys is None else self.keys
        check_keys(batch, keys)
        for key in keys:
            if not has_three_channels(batch[key]):
                raise ValueError(f"batch[{key!r}] is not a picture with three channels of floats or bytes.")
            result[key] = self._jitter(batch, context, key)
        return result

    def _normalisation(self, batch: Batch, key: str) -> tuple[np.ndarray, np.ndarray]:
        """`mean` and `std` such that `batch[key] * std + mean` runs from 0 to 1."""
        if self.mean is not None:
            return np.array(self.mean), np.array(self.std)
        if batch[key].dtype == torch.uint8:
            return np.zeros(3), np.full(3, 1 / 255)
        if key == "rgb" and PROJECTION in batch:
            return np.array(IMAGENET_MEAN), np.array(IMAGENET_STD)
        return np.zeros(3), np.ones(3)

    def _maps(self, draws: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        """For each clip and view, a matrix (3, 7) that gives a new pixel from (the old pixel, the clip's mean, 1)."""
        ranges = (self.brightness, self.contrast, self.saturation, self.hue)
        brightness, contrast, saturation, hue = (
            between(*ends, draw)[..., None, None] for ends, draw in zip(ranges, draws, strict=True)
        )
        to_grey, angle = np.tile(LUMA, (3, 1)), 2 * math.pi * hue
        saturate = saturation * np.eye(3) + (1 - saturation) * to_grey
        turn = np.eye(3) + (1 - np.cos(angle)) * (ONTO_GREY - np.eye(3)) + np.sin(angle) * AROUND_GREY
        of_pixel, of_mean = brightness * contrast * (turn @ saturate), brightness * (1 - contrast) * to_grey
        # The same map between normalised colours: undo the normalisation, apply the map, and normalise again.
        constant = (of_pixel + of_mean) @ mean - mean
        return np.concatenate([of_pixel * std, of_mean * std, constant[..., None]], -1) / std[:, None]

    def _jitter(self, batch: Batch, context: Context, key: str) -> Tensor:
        pictures, mask = batch[key], mask_of(batch, batch[key])
        clips, valid = as_clips(pictures).float(), None if mask is None else _as_weights(as_clips(mask))
        mean, std = self._normalisation(batch, key)
        maps = upload(self._maps(self._draw(context, key, clips.shape, 4), mean, std), clips.device, torch.float32)
        of_pixel, of_mean, offset = maps[..., :3], maps[..., 3:6], maps[..., 6]
        if self.contrast != (1, 1):
            offset = offset + (of_mean * _mean_colour(clips, valid)[..., None, :]).sum(-1)

        # Torch vectorises only one broadcast operand, so the offset is spelled out along a line of pixels.
        offset = offset[:, None, :, :, None, None].repeat(1, 1, 1, 1, 1, clips.shape[-1])
        of_red, of_green, of_blue = of_pixel[:, None, :, :, None, None].unbind(-1)
        red, green, blue = clips.split(1, 3)
        out = torch.addcmul(offset, of_red, red, out=empty_floats(clips.shape, clips.device))
        out.addcmul_(of_green, green).addcmul_(of_blue, blue)
        for channel, black, white in zip(out.unbind(3), -mean / std, (1 - mean) / std, strict=True):
            channel.clamp_(float(black), float(white))
        if valid is not None:
            torch.lerp(clips, out, valid, out=out)  # as exact as `where`, and faster
        if not pictures.is_floating_point():
            out.round_()
        return out.to(pictures.dtype).view(pictures.shape)


def _colour_keys(batch: Batch) -> list[str]:
    pictures = list(find_cameras(batch))
    if keys := [key for key in pictures if is_colour(batch, key)]:
        return keys
    raise ValueError(f"The batch holds no colour picture, only {pictures}. Name any with three channels in keys=.")


def _as_weights(mask: Tensor) -> Tensor:
    return empty_floats(mask.shape, mask.device).copy_(mask.view(torch.uint8))  # bytes convert several times faster


def _mean_colour(clips: Tensor, valid: Tensor | None) -> Tensor:
    """The mean of the valid pixels of each clip and view, (B, V, 3)."""

    def total(values: Tensor) -> Tensor:
        """Sums along the last axis alone, which gives a row the same bits whatever else is in its batch."""
        return values.sum(-1).movedim(1, -2).flatten(-2).contiguous().sum(-1)

    if valid is None:
        return total(clips) / (clips.shape[1] * clips.shape[-2] * clips.shape[-1])
    valid_colour = torch.mul(clips, valid, out=empty_floats(clips.shape, clips.device))
    return total(valid_colour) / total(valid).clamp(min=1)
