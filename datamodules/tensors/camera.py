"""A pinhole camera with any leading dimensions, and the repair of bad intrinsics and poses.

Axes are OpenCV's: x right, y down, z forward. Depth is z, and pixel centres lie on integers. Products
are written out elementwise, because autocast and TF32 lower the precision of `matmul`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from datamodules.tensors.devices import upload

Length = float | Tensor
"""A number of pixels: the same for all cameras, or one for each."""


def _precise(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def _product(a: Tensor, b: Tensor) -> Tensor:
    return (a[..., :, :, None] * b[..., None, :, :]).sum(-2)


def _apply(matrix: Tensor, points: Tensor, leading: int) -> Tensor:
    """A 3x3 matrix, or the top of a 4x4 one, on points with more dimensions than the `leading` ones."""
    matrix = matrix.reshape(*matrix.shape[:-2], *[1] * (points.dim() - 1 - leading), *matrix.shape[-2:])
    x, y, z = points[..., None].unbind(-2)
    result = x * matrix[..., :3, 0] + y * matrix[..., :3, 1] + z * matrix[..., :3, 2]
    return result + matrix[..., :3, 3] if matrix.shape[-1] == 4 else result


def _inverse(matrix: Tensor) -> Tensor:
    return torch.linalg.inv_ex(matrix).inverse


def _invertible(matrix: Tensor) -> Tensor:
    """Whether 3x3 matrices are far from singular, whatever their scale. False if a value is not finite."""
    rows = matrix / matrix.abs().amax(-1, keepdim=True)
    return (torch.linalg.cross(rows[..., 0, :], rows[..., 1, :]) * rows[..., 2, :]).sum(-1).abs() > 1e-6


def sanitize_poses(poses: Tensor) -> tuple[Tensor, Tensor]:
    """`(..., 4, 4)` poses with the identity for each non-finite or singular one, and which were valid.

    `(..., 3, 4)` poses are accepted too.
    """
    if poses.shape[-2:] not in ((4, 4), (3, 4)):
        raise ValueError(f"Poses must have shape (..., 4, 4) or (..., 3, 4), not {tuple(poses.shape)}.")
    poses = _precise(poses)
    identity = torch.eye(4, dtype=poses.dtype, device=poses.device)
    if poses.shape[-2] == 3:
        poses = torch.cat([poses, identity[3:].expand(*poses.shape[:-2], 1, 4)], -2)
    valid = poses.isfinite().flatten(-2).all(-1) & _invertible(poses[..., :3, :3]) & (poses[..., 3, 3] != 0)
    return torch.where(valid[..., None, None], poses, identity), valid


def sanitize_intrinsics(K: Tensor, hw: Sequence[int]) -> tuple[Tensor, Tensor]:
    """`(..., 3, 3)` intrinsics with a default for each non-finite or singular one, and which were valid.

    The default is made up: a focal length of one image width, and the centre at half the size.
    """
    if K.shape[-2:] != (3, 3):
        raise ValueError(f"Intrinsics must have shape (..., 3, 3), not {tuple(K.shape)}.")
    K, (height, width) = _precise(K), hw
    default = upload([[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]], K.device, K.dtype)
    valid = _invertible(K)
    return torch.where(valid[..., None, None], K, default), valid


def crop_projection(
    matrix: Tensor, top: Length, left: Length, height: Length, width: Length, size: Sequence[int], centre: float = 0.0
) -> Tensor:
    """A matrix that projects into an image, changed to project into a box of that image, resized to `size`.

    Args:
        matrix: Intrinsics, or a whole projection. Its first three rows give (column, row, 1) times the depth.
        top: The box's upper edge, in pixels from the image's upper edge. Like the other three measures, it may
            be a tensor that broadcasts against the leading dimensions of `matrix`.
        left: The box's left edge.
        height: The box's height.
        width: The box's width.
        size: The (H, W) that the box is resized to.
        centre: The coordinate that `matrix` gives the centre of the first pixel: 0, as in `Camera`, or 0.5.
    """
    columns, rows, depths, *others = matrix.unbind(-2)

    def follow(coordinates: Tensor, start: Length, old: Length, new: int) -> Tensor:
        start, old = (x[..., None].to(matrix.dtype) if isinstance(x, Tensor) else x for x in (start, old))
        scale, edge = new / old, 0.5 - centre
        return scale * coordinates + (scale * (edge - start) - edge) * depths

    changed = follow(columns, left, width, size[1]), follow(rows, top, height, size[0]), depths, *others
    return torch.stack(torch.broadcast_tensors(*changed), -2)


def resize_intrinsics(K: Tensor, old_hw: Sequence[int], new_hw: Sequence[int]) -> Tensor:
    """Intrinsics for the resized image. Its edges stay put, so a centre moves to `(c + 0.5) * s - 0.5`."""
    return crop_projection(K, 0, 0, old_hw[0], old_hw[1], new_hw)


class Camera:
    """Intrinsics `K` (..., 3, 3), camera-to-world poses `Tcw` (..., 4, 4) and the image size `hw`.

    Methods return new cameras. This is a plain class, not a dataclass or a tuple, so that Lightning's
    half-precision modes do not reach into it; `to` never goes below float32 either.
    """

    __slots__ = ("K", "Tcw", "hw")

    def __init__(self, K: Tensor, Tcw: Tensor, hw: Sequence[int]) -> None:
        if K.shape[-2:] != (3, 3) or Tcw.shape[-2:] != (4, 4) or len(hw) != 2:
            raise ValueError(
                f"A Camera needs K (..., 3, 3), Tcw (..., 4, 4) and hw (H, W), not {tuple(K.shape)}, "
                f"{tuple(Tcw.shape)} and {tuple(hw)}."
            )
        self.K, self.Tcw, self.hw = _precise(K), _precise(Tcw), (int(hw[0]), int(hw[1]))

    def __repr__(self) -> str:
        return f"Camera(shape={tuple(self.shape)}, hw={self.hw}, device={self.Tcw.device})"

    @property
    def shape(self) -> torch.Size:
        """The leading dimensions."""
        return torch.broadcast_shapes(self.K.shape[:-2], self.Tcw.shape[:-2])

    @property
    def position(self) -> Tensor:
        """The camera centres in the world, (..., 3)."""
        return self.Tcw[..., :3, 3]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Camera":
        """Indexes the leading dimensions."""
        shape, index = (self.shape, (*(index if isinstance(index, tuple) else [index]), slice(None), slice(None)))
        return Camera(self.K.expand(*shape, 3, 3)[index], self.Tcw.expand(*shape, 4, 4)[index], self.hw)

    @staticmethod
    def stack(cameras: Sequence["Camera"], dim: int = 0) -> "Camera":
        """Joins cameras of one image size along a new leading dimension."""
        if len(sizes := {camera.hw for camera in cameras}) != 1:
            raise ValueError(f"Cameras to be stacked must share one image size, not {sorted(sizes)}.")
        full, dim = [camera[...] for camera in cameras], dim if dim >= 0 else dim - 2
        return Camera(torch.stack([c.K for c in full], dim), torch.stack([c.Tcw for c in full], dim), *sizes)

    def to(self, *args: Any, **kwargs: Any) -> "Camera":
        """Like `Tensor.to`, except that a request for half precision leaves the precision as it is."""
        like = self.K.new_empty(0).to(*args, **kwargs)
        cast = like.dtype != self.K.dtype or any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
        dtype = like.dtype if cast and like.dtype in (torch.float32, torch.float64) else None
        K, Tcw = (x.to(like.device, dtype, kwargs.get("non_blocking", False)) for x in (self.K, self.Tcw))
        return Camera(K, Tcw, self.hw)

    def pin_memory(self) -> "Camera":
        """A copy in page-locked memory. A `DataLoader` with `pin_memory=True` calls this."""
        return Camera(self.K.contiguous().pin_memory(), self.Tcw.contiguous().pin_memory(), self.hw)

    def resize(self, hw: Sequence[int]) -> "Camera":
        """The camera of the same image resized to `hw`."""
        return Camera(resize_intrinsics(self.K, self.hw, hw), self.Tcw, hw)

    def crop(
        self, top: Length, left: Length, height: Length, width: Length, size: Sequence[int] | None = None
    ) -> "Camera":
        """The camera of `image[..., top : top + height, left : left + width]`, resized to `size` (H, W) if given.

        The box may have fractional edges. It may reach past the image, which describes padding. Each measure
        may be a tensor that broadcasts against the leading dimensions, so that every camera has its own box.
        `size` is needed unless `height` and `width` are plain whole numbers.
        """
        if any(not isinstance(side, Tensor) and not side > 0 for side in (height, width)):
            raise ValueError(f"A crop's height and width must be above 0, not {height} and {width}.")
        if size is None:
            if isinstance(height, Tensor) or isinstance(width, Tensor) or height % 1 or width % 1:
                raise ValueError("A crop needs size=(H, W), unless its height and width are plain whole numbers.")
            size = int(height), int(width)
        return Camera(crop_projection(self.K, top, left, height, width, size), self.Tcw, size)

    def relative_to(self, anchor: "Camera", valid: Tensor | None = None) -> "Camera":
        """These cameras in the frame of `anchor`, whose leading dimensions broadcast against ours.

        The work is done in float64. Where `valid` is false, the pose is the identity.
        """
        exact = torch.float32 if self.Tcw.device.type == "mps" else torch.float64
        poses = _product(_inverse(anchor.Tcw.to(exact)), self.Tcw.to(exact))
        if valid is not None:
            poses = torch.where(valid[..., None, None], poses, torch.eye(4, dtype=exact, device=poses.device))
        return Camera(self.K, poses.to(self.Tcw.dtype), self.hw)

    def scaled(self, factor: float | Tensor) -> "Camera":
        """The cameras of a world scaled about its origin. A tensor broadcasts against the leading dimensions."""
        poses = self[...].Tcw.clone()
        poses[..., :3, 3] *= factor[..., None] if isinstance(factor, Tensor) else factor
        return Camera(self.K, poses, self.hw)

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Pixels (column, row) and depths of world points, which have our leading dimensions, any more, and 3."""
        leading = len(self.shape)
        seen = _apply(self.K, _apply(_inverse(self.Tcw), points, leading), leading)
        return seen[..., :2] / seen[..., 2:], seen[..., 2]

    def _pixel_rays(self) -> Tensor:
        """For each pixel, the point at depth 1 in the camera's frame, (..., H, W, 3)."""
        rows, columns = (torch.arange(size, dtype=self.K.dtype, device=self.K.device) for size in self.hw)
        pixels = torch.stack([*torch.meshgrid(columns, rows, indexing="xy"), rows.new_ones(self.hw)], -1)
        leading = len(self.shape)
        return _apply(_inverse(self.K), pixels[(None,) * leading], leading)

    def unproject(self, depth: Tensor) -> Tensor:
        """World points (..., H, W, 3) for a depth map (..., 1, H, W)."""
        if depth.shape[-3:] != (1, *self.hw):
            raise ValueError(f"Depth must have shape (..., 1, {self.hw[0]}, {self.hw[1]}), not {tuple(depth.shape)}.")
        return _apply(self.Tcw, self._pixel_rays() * depth[..., 0, :, :, None], len(self.shape))

    def plucker(self) -> Tensor:
        """Plücker rays (..., 6, H, W): the unit direction in the world, then centre x direction."""
        direction = _apply(self.Tcw[..., :3, :3], self._pixel_rays(), len(self.shape))
        direction = direction / direction.square().sum(-1, keepdim=True).sqrt()
        moment = torch.linalg.cross(self.position[..., None, None, :].expand_as(direction), direction)
        return torch.cat([direction, moment], -1).movedim(-1, -3)


default_collate_fn_map[Camera] = lambda cameras, **_: Camera.stack(cameras)
