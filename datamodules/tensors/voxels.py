"""A box cut into `grid = (nx, ny, nz)` cells, with flat index `(ix * ny + iy) * nz + iz`.

`bounds` is `(..., 2, 3)`, the low corner and then the high one. Its leading dimensions broadcast
against those of the points.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from datamodules.tensors.devices import upload

Bounds = Tensor | Sequence[Sequence[float]]


def _corners(bounds: Bounds, like: Tensor) -> tuple[Tensor, ...]:
    return upload(bounds, like.device, torch.promote_types(like.dtype, torch.float32)).unbind(-2)


def voxel_index(points: Tensor, bounds: Bounds, grid: Sequence[int]) -> Tensor:
    """The cell of each point `(..., 3)`. A point outside gets the nearest cell; see `in_volume`."""
    low, high = _corners(bounds, points)
    cells = upload(grid, low.device, low.dtype)
    ix, iy, iz = ((points - low) / (high - low) * cells).clamp(min=0).minimum(cells - 1).long().unbind(-1)
    return (ix * grid[1] + iy) * grid[2] + iz


def voxel_center(index: Tensor, bounds: Bounds, grid: Sequence[int]) -> Tensor:
    """The centre `(..., 3)` of each cell."""
    low, high = _corners(bounds, index)
    cell = torch.stack([index // (grid[1] * grid[2]), index // grid[2] % grid[1], index % grid[2]], -1)
    return low + (cell + 0.5) / upload(grid, low.device, low.dtype) * (high - low)


def in_volume(points: Tensor, bounds: Bounds) -> Tensor:
    """Whether each point lies in the box, its faces included."""
    low, high = _corners(bounds, points)
    return ((points >= low) & (points <= high)).all(-1)
