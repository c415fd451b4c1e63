"""Depth maps, in which 0 means unknown."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from datamodules.tensors.buffers import empty_floats
from datamodules.tensors.camera import Camera
from datamodules.tensors.images import (
    Block,
    Call,
    as_arrays,
    blocks_and_targets,
    reciprocal,
    run_calls,
    scaling,
)

WORDS = (np.dtype(np.uint16), torch.uint16)
SMALL_VALUES = 1 << 15  # maps this small cost less to stack than to work on one by one


def adjust_depths(depths: Sequence[Tensor], limit: float | None, factor: float | None) -> list[Tensor]:
    """Copies in which non-finite and negative depth is 0, capped at `limit` and then multiplied by `factor`."""
    for name, setting in (("clip_depth", limit), ("scale_depth and scale_scene", factor)):
        if setting is not None and not 0 < setting < math.inf:
            raise ValueError(f"{name} must be a finite number above 0, not {setting!r}.")

    def adjust(depth: Tensor, out: Tensor | None = None) -> Tensor:
        floats = depth if depth.is_floating_point() else depth.float()
        known = torch.nan_to_num(floats, 0, 0, 0, out=out).clamp_(0, limit)
        return known if factor is None else known.mul_(factor)

    first = depths[0]
    forms = {(depth.shape, depth.device, depth.dtype, depth.requires_grad) for depth in depths}
    if forms != {(first.shape, first.device, torch.float32, False)}:
        return [adjust(depth) for depth in depths]
    out = empty_floats((len(depths), *first.shape), first.device)
    if first.numel() < SMALL_VALUES or not first.is_cpu:
        return list(adjust(torch.stack(list(depths), out=out), out).unbind())
    return [adjust(depth, target) for depth, target in zip(depths, out.unbind(), strict=True)]


def clip_depth(depth: Tensor, limit: float) -> Tensor:
    """Depth beyond `limit` becomes `limit`. Non-finite and negative depth becomes 0."""
    return adjust_depths([depth], limit, None)[0]


def scale_depth(depth: Tensor, factor: float) -> Tensor:
    """Depth times `factor`, with the cameras left as they are. Non-finite and negative depth becomes 0."""
    return adjust_depths([depth], None, factor)[0]


def scale_scene(depth: Tensor, cameras: Camera, factor: float) -> tuple[Tensor, Camera]:
    """Scales depth and camera positions together, so that they still agree."""
    return scale_depth(depth, factor), cameras.scaled(factor)


def depth_in_metres(
    blocks: Sequence[Block], size: Sequence[int], units: Tensor, limits: Tensor | None, *, divide: bool = False
) -> Tensor:
    """Stored depth as float32 `(frames, 1, H, W)`, enlarged to `size` by nearest neighbour.

    Each block is `(n, 1, h, w)`, finite, in any number type. Frame `i` is multiplied by `units[i]` and
    then capped at `limits[i]`. With `divide`, `units` are stored steps a metre, and divide it instead. That makes
    1500 millimetres exactly 1.5.
    """
    out = empty_floats((len(units), 1, *size), units.device)
    large = out.is_cpu and out.shape[1:].numel() >= SMALL_VALUES
    if large and all(block.dtype in WORDS and block.shape[1:] == out.shape[1:] for block in blocks):
        _convert_large_maps(blocks, out, units, limits, divide)
        return out
    for block, target, frames in blocks_and_targets(blocks, out):
        if block.shape[2:] == (1, 1) or block.shape == target.shape:
            target.copy_(block)
        else:
            target.copy_(interpolate(block.float(), tuple(size), mode="nearest-exact"))
        (target.div_ if divide else target.mul_)(units[frames, None, None, None])
        if limits is not None:
            target.clamp_(max=limits[frames, None, None, None])
    return out


def _convert_large_maps(
    blocks: Sequence[Block], out: Tensor, units: Tensor, limits: Tensor | None, divide: bool
) -> None:
    """The common case on the CPU: each map is scaled in one pass, and capped while it is in the cache."""
    import cv2

    maps = (frame[0] for block in as_arrays(blocks) for frame in block)
    caps = [math.inf] * len(out) if limits is None else limits.tolist()
    calls: list[Call] = []
    for stored, target, unit, cap in zip(maps, out.numpy()[:, 0], units.tolist(), caps, strict=True):
        scale, remainder = reciprocal(unit) if divide else (unit, 0)
        calls.append(scaling(target, stored, scale, remainder=remainder))
        if cap < math.inf:
            calls.append(partial(cv2.threshold, target, cap, 0, cv2.THRESH_TRUNC, target))
    run_calls(calls)
