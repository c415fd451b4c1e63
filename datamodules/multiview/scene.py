"""What every reader returns, in one convention: camera to world, OpenCV axes, pixel centres on integers."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from datamodules.core.errors import DataError, reading
from datamodules.core.storage.mapped import load_npy, load_npz
from datamodules.media.tracks import Size, Track, check_size, read_image

MAX_JSON_BYTES = 1 << 28


@dataclass
class View:
    """One camera's frames. `K` (N, 3, 3) is for images of `K_size`, and `poses` is (N, 4, 4), both float64.

    A pose or a K that is unknown is NaN. `K_known` is false where the reader had to assume K.
    """

    name: str
    colour: Track
    K: np.ndarray
    K_size: Size
    poses: np.ndarray
    depth: Track | None = None
    depth_unit: float = 0.001
    K_known: bool = True


@dataclass
class Scene:
    """Views with the same number of frames. Scenes with one `key` stay in one split. `fps` is 0 if unknown."""

    path: Path
    key: str
    views: list[View]
    fps: float = 0.0


def read_json(file: Path) -> dict[str, Any]:
    with reading(file, "JSON"):
        if file.stat().st_size > MAX_JSON_BYTES:
            raise DataError(f"{file}: is larger than the limit of {MAX_JSON_BYTES >> 20} MiB.")
        content = json.loads(file.read_bytes())
    if not isinstance(content, dict):
        raise DataError(f"{file}: must hold a JSON object.")
    return content


def as_poses(where: object, matrices: Any, count: int) -> np.ndarray:
    """`count` 4x4 or 3x4 matrices as (count, 4, 4)."""
    with reading(where, "poses", TypeError):
        poses = np.array(matrices, np.float64)
    if poses.shape not in ((count, 4, 4), (count, 3, 4)):
        raise DataError(f"{where}: has poses of shape {poses.shape}, where ({count}, 4, 4) is needed.")
    return poses if poses.shape[1] == 4 else np.concatenate([poses, np.tile([0, 0, 0, 1], (count, 1, 1))], 1)


def pinhole(fx: float, fy: float, cx: float, cy: float) -> np.ndarray:
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], np.float64)


class DepthFiles(Track):
    """One image, `.npy` or `.npz` a frame; None where a frame has no depth. Unusable values become 0."""

    channels = 1

    def __init__(self, files: Sequence[Path | None], *index: Path) -> None:
        """`index` are the files that say which depth goes with which frame."""
        self.names = [str(file) if file else None for file in files]
        self.count, self.index = len(files), index
        first = self._load(next(filter(None, self.names)))
        self.size, self.dtype = first.shape[:2], first.dtype

    @staticmethod
    def _load(name: str) -> np.ndarray:
        file = Path(name)
        loaders = {".npy": load_npy, ".npz": lambda file: load_npz(file, "depth")[0]}
        depth = loaders.get(file.suffix.lower(), read_image)(file)
        depth = depth[..., 0] if depth.ndim == 3 and depth.shape[2] == 1 else depth
        if depth.ndim != 2 or not depth.size or depth.dtype.kind not in "fiu" or depth.itemsize == 1:
            raise DataError(
                f"{file}: has shape {depth.shape} and type {depth.dtype}. Depth is one channel of 16 bits or more."
            )
        if depth.dtype == np.uint16:
            return cv2.threshold(depth, 65534, 0, cv2.THRESH_TOZERO_INV)[1]  # a saturated sensor saw nothing
        with np.errstate(over="ignore"):
            return np.nan_to_num(depth.astype(np.float32), nan=0, posinf=0, neginf=0).clip(min=0)

    def files(self) -> Iterator[str | Path]:
        yield from self.index
        yield from filter(None, self.names)

    def decode(self, frames: Sequence[int]) -> Iterator[np.ndarray]:
        for name in (self.names[frame] for frame in frames):
            depth = check_size(name, self._load(name), self.size) if name else np.zeros(self.size, self.dtype)
            if depth.dtype != self.dtype:
                raise DataError(
                    f"{name}: holds {depth.dtype} depth, but the first frame of its sequence holds {self.dtype}."
                )
            yield depth
