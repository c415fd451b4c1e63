"""The continuous six-number form of a rotation (Zhou et al., CVPR 2019): its first two columns."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


def rotation_to_6d(matrix: Tensor) -> Tensor:
    """`(..., 3, 3)` to `(..., 6)`: the first column, then the second."""
    return torch.cat([matrix[..., 0], matrix[..., 1]], -1)


def rotation_from_6d(six: Tensor) -> Tensor:
    """`(..., 6)` to `(..., 3, 3)`. Any two independent vectors give a rotation, so this suits a model's output."""
    x, y = normalize(six[..., :3], dim=-1), six[..., 3:]
    y = normalize(y - (x * y).sum(-1, keepdim=True) * x, dim=-1)
    return torch.stack([x, y, torch.linalg.cross(x, y)], -1)
