"""A scene after its checks: plain values and arrays, from which everything else follows without opening a file.

An array with one entry a frame that is the same for all frames is a broadcast view, and so takes no room.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.media.track import Size


class Names(Sequence[Any]):
    """File names that are kept as one array of bytes, since there can be millions. An empty one stands for None."""

    def __init__(self, encoded: np.ndarray) -> None:
        self.encoded = encoded

    @staticmethod
    def encode(names: Sequence[Any]) -> np.ndarray:
        return np.array([b"" if name is None else os.fsencode(name) for name in names], bytes)

    def __len__(self) -> int:
        return len(self.encoded)

    def __getitem__(self, frame: Any) -> Any:
        return os.fsdecode(self.encoded[frame]) or None

    def __iter__(self) -> Iterator[Any]:
        return (os.fsdecode(name) or None for name in self.encoded.tolist())


@dataclass(frozen=True)
class Pictures:
    """A view's colour, depth or masks."""

    storage: str
    """One of "files", "video" and "array"."""
    content: np.ndarray
    """The encoded `Names` of the files or of the one video, or else the pixels themselves."""
    size: Size
    """The size of the pictures. Where they differ, the greatest height and width."""
    any_size: bool = False
    upright: bool = False
    """Whether rotation flags are followed."""
    on_white: bool = False
    dtype: str = "uint8"


@dataclass(frozen=True)
class CheckedView:
    """One camera's N frames."""

    name: str
    colour: Pictures
    depth: Pictures | None
    masks: Pictures | None
    sizes: np.ndarray
    """(N, 2): the height and width of each image."""
    K: np.ndarray
    """(N, 3, 3) for images of `sizes`. NaN where it is unknown."""
    K_known: bool
    lenses: np.ndarray | None
    """(N, 9): whether the lens is a fisheye, then its eight coefficients. None if no frame is distorted."""
    poses: np.ndarray
    """(N, 4, 4) in float64, and the identity where `pose_valid` is false."""
    pose_valid: np.ndarray
    depth_unit: float
    depth_K: np.ndarray | None


@dataclass(frozen=True)
class CheckedScene:
    """`path` is the input that the scene was read from, and `folder` is what its file names are relative to."""

    path: str
    folder: str
    key: str
    room: str | None
    room_key: str | None
    fps: float
    views: Sequence[CheckedView]
    sides: np.ndarray
    """The side that the capture's files give each frame, or `NOWHERE`."""
    trainable: np.ndarray
    """For each frame, whether the capture's files allow training on it."""
    pose_files: np.ndarray | None
    """The encoded `Names` of the files, if the one view has a pose file a frame."""
    pose_stamp: str
    """The sizes and times that those files had when they were read."""

    def __len__(self) -> int:
        return len(self.sides)


def is_constant(values: np.ndarray) -> bool:
    """Whether an array that went through `compact` has the same entry for every frame."""
    return len(values) == 1 or values.strides[0] == 0


def compact(values: np.ndarray) -> np.ndarray:
    """The same values, as a broadcast view of the first if they are all equal."""
    same = np.array_equal(values, np.broadcast_to(values[:1], values.shape), equal_nan=values.dtype.kind == "f")
    return np.broadcast_to(values[:1].copy(), values.shape) if same else values
