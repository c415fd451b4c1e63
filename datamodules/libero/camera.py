"""LIBERO's `world_to_camera`, and the way from it to a `Camera`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from datamodules.tensors.camera import Camera


def is_rigid(matrix: np.ndarray) -> bool:
    """Whether a camera matrix is an extrinsic, which gives metres, and not a projection, which gives pixels."""
    return bool(np.abs(matrix[:3, :3] @ matrix[:3, :3].T - np.eye(3)).max() <= 1e-2)


def to_camera(world_to_camera: Tensor, hw: Sequence[int]) -> Camera:
    """The `Camera` that sees what a batch's `world_to_camera`, `(..., 4, 4)`, does in images of size `hw`.

    `world_to_camera` measures pixels from the image's corner, so the centre of the first pixel is at 0.5. `Camera` has
    it at 0, so its pixels are half a pixel less. Where the matrix is a rigid extrinsic, only the pose has a meaning.
    Where `camera_valid` is false, nothing has.
    """
    matrix = world_to_camera[..., :3, :].to(torch.promote_types(world_to_camera.dtype, torch.float32))
    columns, rows, depths = (matrix / matrix[..., 2:, :3].norm(dim=-1, keepdim=True)).unbind(-2)

    def along(a: Tensor, b: Tensor) -> Tensor:
        return (a[..., :3] * b[..., :3]).sum(-1, keepdim=True)

    # The matrix is K [R | t] with K upper triangular, so the rows of [R | t] come out one by one, from the last.
    cx, cy = along(columns, depths), along(rows, depths)
    down = rows - cy * depths
    down = down / (fy := along(down, down).sqrt())
    skew = along(columns, down)
    right = columns - cx * depths - skew * down
    right = right / (fx := along(right, right).sqrt())
    zero, one = torch.zeros_like(fx), torch.ones_like(fx)
    K = torch.cat([fx, skew, cx - 0.5, zero, fy, cy - 0.5, zero, zero, one], -1).unflatten(-1, (3, 3))
    extrinsic = torch.stack([right, down, depths], -2)
    axes = extrinsic[..., :3].mT
    position = -(axes * extrinsic[..., None, :, 3]).sum(-1, keepdim=True)
    last_row = torch.cat([zero, zero, zero, one], -1)[..., None, :]
    return Camera(K, torch.cat([torch.cat([axes, position], -1), last_row], -2), hw)
