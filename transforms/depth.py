"""Depth maps, in which 0 means unknown."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from transforms.buffers import empty_floats
from transforms.camera import Camera
from transforms.images import blocks_and_targets


def _known(depth: Tensor, name: str, setting: float, limit: float | None = None) -> Tensor:
    """A copy in which non-finite and negative depth is 0, and none exceeds `limit`."""
    if not 0 < setting < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {setting!r}.")
    depth = depth if depth.is_floating_point() else depth.float()
    reuse = depth.dtype == torch.float32 and not depth.requires_grad
    out = empty_floats(depth.shape, depth.device) if reuse else None
    return torch.nan_to_num(depth, 0, 0, 0, out=out).clamp_(0, limit)


def clip_depth(depth: Tensor, limit: float) -> Tensor:
    """Depth beyond `limit` becomes `limit`. Non-finite and negative depth becomes 0."""
    return _known(depth, "clip_depth", limit, limit)


def scale_depth(depth: Tensor, factor: float) -> Tensor:
    """Depth times `factor`, with the cameras left as they are. Non-finite and negative depth becomes 0."""
    return _known(depth, "scale_depth", factor).mul_(factor)


def scale_scene(depth: Tensor, cameras: Camera, factor: float) -> tuple[Tensor, Camera]:
    """Scales depth and camera positions together, so that they still agree."""
    return _known(depth, "scale_scene", factor).mul_(factor), cameras.scaled(factor)


def depth_in_metres(blocks: Sequence[Tensor], size: Sequence[int], units: Tensor, limits: Tensor | None) -> Tensor:
    """Stored depth as float32 `(frames, 1, H, W)`, enlarged to `size` by nearest neighbour.

    Each block is `(n, 1, h, w)`, finite, in any number type. Frame `i` is multiplied by `units[i]` and
    then capped at `limits[i]`.
    """
    out = empty_floats((len(units), 1, *size), units.device)
    for block, target, frames in blocks_and_targets(blocks, out):
        if block.shape[2:] == (1, 1) or block.shape == target.shape:
            target.copy_(block)
        else:
            target.copy_(interpolate(block.float(), tuple(size), mode="nearest-exact"))
        target.mul_(units[frames, None, None, None])
        if limits is not None:
            target.clamp_(max=limits[frames, None, None, None])
    return out
