"""From a view's pictures to tracks that show one pinhole camera: undistorted, and cropped or padded to one size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from datamodules.core.storage.code import code_digest
from datamodules.media.codecs import as_depth
from datamodules.media.images import DepthFiles, ImageFiles, MaskFiles
from datamodules.media.track import Blank, Derived, Size, Track
from datamodules.media.video import Video
from datamodules.multiview.checked import CheckedView, Names, Pictures, is_constant
from datamodules.multiview.lens import Pinhole, resized_K, source_pixels

FITS = ("stretch", "crop", "pad")
NO_LENS = (0.0,) * 9


@dataclass(frozen=True)
class Framing:
    """How images meet the batch's `size`: each is resized, then cropped or padded about its centre."""

    size: Size
    fit: str

    def resized(self, sizes: np.ndarray) -> np.ndarray:
        """The size that each of the (N, 2) `sizes` is resized to."""
        if self.fit == "stretch":
            return np.broadcast_to(self.size, sizes.shape)
        scales = np.divide(self.size, sizes)
        scale = scales.max(1, keepdims=True) if self.fit == "crop" else scales.min(1, keepdims=True)
        return np.rint(scale * sizes).astype(np.int64).clip(min=1)

    def corner(self, resized: Any) -> np.ndarray:
        """The row and the column of a resized image at which the result starts. Padding makes them negative."""
        return np.fix(np.subtract(resized, self.size) / 2).astype(np.int64)

    def intrinsics(self, K: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The result's intrinsics, given those (N, 3, 3) of images of `sizes`."""
        resized = self.resized(sizes)
        K = resized_K(K, sizes, resized)
        K[:, :2] -= self.corner(resized)[:, ::-1, None] * K[:, 2:]
        return K

    def frame(self, picture: np.ndarray) -> np.ndarray:
        """A resized picture, cropped or padded with zeros."""
        top, left = self.corner(picture.shape[:2]).tolist()
        height, width = self.size
        if picture.shape[0] >= height and picture.shape[1] >= width:
            return np.ascontiguousarray(picture[top : top + height, left : left + width])
        framed = np.zeros((height, width, *picture.shape[2:]), picture.dtype)
        framed[-top : picture.shape[0] - top, -left : picture.shape[1] - left] = picture
        return framed


class ArrayFrames(Track):
    """Pictures that a reader handed over as an array."""

    def __init__(self, kind: str, pictures: Pictures) -> None:
        self.kind, self.array, self.count, self.size = kind, pictures.content, len(pictures.content), pictures.size
        self.channels = 3 if kind == "colour" else 1
        if kind == "depth":
            self.dtype = np.dtype(np.uint16 if self.array.dtype == np.uint16 else np.float32)

    def files(self) -> Iterable[str]:
        return ()

    def settings(self) -> Any:
        return [self.kind, self.array]

    def decode(self, frames: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        for picture in (np.array(self.array[frame], order="C") for frame in frames):
            if self.kind == "masks":
                yield (picture != 0).view(np.uint8)
            elif self.kind == "depth" and self.dtype == np.uint16:
                yield np.where(picture == 65535, 0, picture)  # a saturated sensor saw nothing
            else:
                yield picture if self.kind == "colour" else as_depth("depth", picture.astype(np.float32))


class Reframed(Derived):
    """A track as the view's pinhole camera sees it, at the size of the batch. What no camera saw is zero.

    `own_K` is for a depth camera: the intrinsics of `track` at its own size, where they are not the view's.
    """

    def __init__(self, track: Track, view: CheckedView, framing: Framing, own_K: np.ndarray | None = None) -> None:
        super().__init__(track, None, framing.size)
        self.view, self.framing, self.own_K = view, framing, own_K

    def settings(self) -> Any:
        view, remaps = self.view, self.view.lenses is not None or self.own_K is not None
        geometry = [view.sizes, view.K if remaps else None, view.lenses]
        frames = [None if values is None else values[:1] if is_constant(values) else values for values in geometry]
        return [super().settings(), self.framing, frames, self.own_K, code_digest(resized_K)]

    def decode(self, frames: Sequence[int], size: Size) -> Iterator[np.ndarray]:
        resized = map(tuple, self.framing.resized(self.view.sizes[list(frames)]).tolist())
        for target, pairs in groupby(zip(frames, resized, strict=True), lambda pair: pair[1]):
            alike = [frame for frame, _ in pairs]
            # Colour is shrunk first, so that it does not alias. Depth is looked up once, at the size it has.
            remaps_depth = self.dtype != np.uint8 and (self.view.lenses is not None or self.own_K is not None)
            pictures = self.track.decode(alike, self.track.size) if remaps_depth else self.track.read(alike, target)
            for frame, picture in zip(alike, pictures, strict=True):
                yield self.framing.frame(self._undistorted(frame, picture, target))

    def _undistorted(self, frame: int, picture: np.ndarray, size: Size) -> np.ndarray:
        view = self.view
        if view.lenses is None and self.own_K is None:
            return picture
        K, own_size = view.K[frame], (picture.shape[0], picture.shape[1])
        source = Pinhole.of(resized_K(K, view.sizes[frame], own_size) if self.own_K is None else self.own_K, own_size)
        target = Pinhole.of(resized_K(K, view.sizes[frame], size), size)
        lens = NO_LENS if view.lenses is None else tuple(view.lenses[frame].tolist())
        method = cv2.INTER_LINEAR if self.channels == 3 else cv2.INTER_NEAREST
        return cv2.remap(picture, *source_pixels(source, lens, target), method)


class ViewTracks(NamedTuple):
    """`mask` is None if every pixel is valid, and has a single frame if that serves for all."""

    colour: Track
    depth: Track
    mask: Track | None


def _track(kind: str, folder: Path, pictures: Pictures, count: int) -> Track:
    if pictures.storage == "array":
        return ArrayFrames(kind, pictures)
    names, size, any_size = Names(pictures.content), pictures.size, pictures.any_size
    if pictures.storage == "video":
        return Video(folder / names[0], count, size=size, upright=pictures.upright)
    if kind == "colour":
        return ImageFiles(
            folder, names, size=size, any_size=any_size, upright=pictures.upright, on_white=pictures.on_white
        )
    if kind == "depth":
        return DepthFiles(folder, names, size=size, dtype=pictures.dtype, any_size=any_size)
    return MaskFiles(folder, names, size=size, any_size=any_size)


def _sees_the_same(view: CheckedView) -> bool:
    """Whether the depth camera's picture is just the colour camera's, resized, to within a twentieth of a pixel."""
    assert view.depth is not None
    if view.depth_K is None:
        return True
    if not (is_constant(view.K) and is_constant(view.sizes)):
        return False
    return np.allclose(resized_K(view.K[0], view.sizes[0], view.depth.size), view.depth_K, rtol=0, atol=0.05)


def tracks_of(folder: Path, view: CheckedView, framing: Framing) -> ViewTracks:
    """Opens no file, but for a video whose rotation flag is followed."""
    count = len(view.sizes)
    resized = framing.resized(view.sizes[:1] if is_constant(view.sizes) else view.sizes)
    reframes = view.lenses is not None or bool((resized != framing.size).any())

    def reframed(track: Track) -> Track:
        return Reframed(track, view, framing) if reframes else track

    colour = reframed(_track("colour", folder, view.colour, count))
    depth: Track = Blank(count)
    if view.depth is not None:
        depth = _track("depth", folder, view.depth, count)
        depth = reframed(depth) if _sees_the_same(view) else Reframed(depth, view, framing, view.depth_K)
    mask = None
    if view.masks is not None:
        mask = reframed(_track("masks", folder, view.masks, count))
    elif view.lenses is not None or (resized < framing.size).any():
        geometry = [view.sizes] if view.lenses is None else [view.sizes, view.K, view.lenses]
        mask = reframed(Blank(1 if all(map(is_constant, geometry)) else count, dtype=np.uint8, value=1))
    return ViewTracks(colour, depth, mask)
