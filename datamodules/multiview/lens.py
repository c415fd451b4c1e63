"""Where each pixel of an ideal pinhole picture lies in the picture that a real lens took."""

from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from datamodules.media.track import Size

OUTSIDE = -10  # a coordinate that `cv2.remap` blends with no pixel


def resized_K(K: np.ndarray, old: ArrayLike, new: ArrayLike) -> np.ndarray:
    """Intrinsics (..., 3, 3) for images that go from the sizes `old` to `new`, each (..., 2) as height and width."""
    scale = (np.asarray(new) / np.asarray(old))[..., ::-1, None]
    resized = np.array(K, np.float64)
    resized[..., :2, :] = scale * K[..., :2, :] + (scale - 1) / 2 * K[..., 2:, :]
    return resized


class Pinhole(NamedTuple):
    """Intrinsics, row by row, and the size of their picture, in a form that can be a cache's key."""

    K: tuple[float, ...]
    size: Size

    @staticmethod
    def of(K: np.ndarray, size: Size) -> "Pinhole":
        return Pinhole(tuple(K.ravel().tolist()), size)


@lru_cache(16)
def source_pixels(source: Pinhole, lens: tuple[float, ...], target: Pinhole) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel of `target`, its column and its row in the picture of `source`, as `cv2.remap` takes them.

    `lens` is whether the source's is a fisheye, followed by its eight coefficients. A pixel that the source did not
    see is `OUTSIDE`. Any other is kept within the outermost pixel centres, so that none is darkened.
    """
    fisheye, *coefficients = lens
    model, terms = (cv2.fisheye, coefficients[:4]) if fisheye else (cv2, coefficients)
    source_K, target_K = (np.reshape(camera.K, (3, 3)) for camera in (source, target))
    x, y = model.initUndistortRectifyMap(
        source_K, np.array(terms), np.eye(3), target_K, target.size[::-1], cv2.CV_32FC1
    )
    height, width = source.size
    seen = (np.abs(x - (width - 1) / 2) <= width / 2) & (np.abs(y - (height - 1) / 2) <= height / 2)
    if any(terms) and min(target.size) > 1:  # far from the centre, a strong polynomial turns back on itself
        (x_down, x_across), (y_down, y_across) = np.gradient(x), np.gradient(y)
        seen &= x_across * y_down > x_down * y_across
    return np.where(seen, x.clip(0, width - 1), OUTSIDE), np.where(seen, y.clip(0, height - 1), OUTSIDE)
