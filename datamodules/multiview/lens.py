"""Removes lens distortion as frames are decoded, so that a pinhole camera with the same K describes them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import torch

from datamodules.core.errors import DataError
from datamodules.media.tracks import Size, Track
from datamodules.multiview.scene import View, pinhole
from datamodules.tensors.camera import resize_intrinsics


@dataclass(frozen=True)
class Lens:
    """OpenCV's coefficients: `k1 k2 p1 p2 k3`, or for a fisheye `k1 k2 k3 k4`."""

    coefficients: tuple[float, ...]
    fisheye: bool = False


@lru_cache(8)
def _maps(lens: Lens, intrinsics: tuple[float, ...], size: Size) -> tuple[np.ndarray, np.ndarray]:
    K, model = pinhole(*intrinsics), cv2.fisheye if lens.fisheye else cv2
    return model.initUndistortRectifyMap(K, np.array(lens.coefficients), np.eye(3), K, size[::-1], cv2.CV_32FC1)


class Undistorted(Track):
    """Pixels that the lens did not see are black, and have unknown depth."""

    def __init__(self, track: Track, view: View, lenses: Sequence[Lens], calibration: Path) -> None:
        self.track, self.lenses, self.calibration = track, lenses, calibration
        self.count, self.size, self.channels, self.dtype = (track.count, track.size, track.channels, track.dtype)
        K = resize_intrinsics(torch.from_numpy(view.K), view.K_size, track.size).numpy()
        self.intrinsics = K[:, [0, 1, 0, 1], [0, 1, 2, 2]]

    def files(self) -> Iterator[str | Path]:
        yield from (self.calibration, *self.track.files())

    def decode(self, frames: Sequence[int]) -> Iterator[np.ndarray]:
        method = cv2.INTER_LINEAR if self.channels == 3 else cv2.INTER_NEAREST
        for frame, image in zip(frames, self.track.decode(frames), strict=True):
            yield cv2.remap(image, *_maps(self.lenses[frame], tuple(self.intrinsics[frame]), self.size), method)


def undistort(view: View, lenses: Sequence[Lens], calibration: Path) -> View:
    if any(lens.fisheye or any(lens.coefficients) for lens in lenses):
        if not np.isfinite(view.K).all():
            raise DataError(f"{calibration}: gives lens distortion, but no focal length to remove it with.")
        view.colour = Undistorted(view.colour, view, lenses, calibration)
        view.depth = view.depth and Undistorted(view.depth, view, lenses, calibration)
    return view
