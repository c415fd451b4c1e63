"""Operations on one decoded picture: `(H, W, 3)` RGB, or `(H, W)` for depth and masks."""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch.nn.functional import interpolate

from datamodules.core.errors import DataError

MAX_PIXELS = 1 << 28
"""The most pixels of one picture, a little more than the largest cameras have."""

Size = tuple[int, int]


class Header(NamedTuple):
    """What a file says about a picture: its `size` (H, W) as stored, and its EXIF `orientation`, 1 if upright."""

    size: Size
    orientation: int = 1

    @property
    def upright_size(self) -> Size:
        return turned_size(self.size, self.orientation)


def checked_size(where: object, height: int, width: int) -> Size:
    """Refuses a declared size that no picture has, before anything is allocated for it."""
    if min(height, width) < 1 or int(height) * int(width) > MAX_PIXELS:
        raise DataError(f"{where}: declares pictures of {height:,} x {width:,} pixels (valid: 1 to {MAX_PIXELS:,}).")
    return int(height), int(width)


def turned_size(size: Size, orientation: int) -> Size:
    """The size after `turn`, or before it."""
    return (size[1], size[0]) if orientation > 4 else size


def turn(picture: np.ndarray, orientation: int) -> np.ndarray:
    """The upright picture, given the stored one and its EXIF orientation."""
    if orientation > 4:
        picture = cv2.transpose(picture)
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return picture if flip is None else cv2.flip(picture, flip)


def resize(picture: np.ndarray, size: Size) -> np.ndarray:
    """The picture at `size`. Colour is averaged, so that it does not alias.

    One channel takes the nearest pixel: blending depth would invent surfaces between the two sides of an edge.
    """
    height, width = picture.shape[:2]
    if (height, width) == size:
        return picture
    if picture.ndim == 2:
        return cv2.resize(picture, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    if height <= size[0] and width <= size[1]:
        return cv2.resize(picture, size[::-1], interpolation=cv2.INTER_LINEAR)
    if height % (2 * size[0]) == 0 and width % (2 * size[1]) == 0:  # OpenCV averages quickly by two alone
        return resize(cv2.resize(picture, (width // 2, height // 2), interpolation=cv2.INTER_AREA), size)
    batch = torch.from_numpy(np.require(picture, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    return interpolate(batch, size, mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()


def to_planes(picture: np.ndarray, planes: np.ndarray) -> None:
    """Writes a picture into `(C, H, W)`."""
    if picture.ndim == 2:
        planes[0] = picture
    else:
        cv2.split(picture, list(planes))
