"""Decoded frames: from the cache, or where there is none, from the same decoder on the reading threads.

A frame is shrunk when it is decoded but never enlarged, so the cache is at most as large as the decoded
frames at their native size. The hook enlarges.
"""

import errno
import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from datamodules.core.errors import DataError, Problems, log
from datamodules.core.storage.cache import Cache, progress
from datamodules.core.storage.mapped import read_only_tensor
from datamodules.core.threads import cores, map_ahead
from datamodules.media.tracks import Size, Track
from datamodules.tensors.buffers import empty_array

TASK_BYTES = 8 << 20
LARGE_FRAME_BYTES = 1 << 17  # from here on, a cached frame is handed out as a view and not copied


class FrameStore:
    """The frames of many tracks, channels first, each at most `size`."""

    def __init__(self, kind: str, tracks: Sequence[Track], size: Size, cache: Cache | None, settings: Any) -> None:
        """`settings` are the user's choices that led to these tracks."""
        self.kind, self.tracks = kind, tracks
        self._shapes = [(t.channels, min(t.size[0], size[0]), min(t.size[1], size[1])) for t in tracks]
        self._frame_bytes = [math.prod(shape) * t.dtype.itemsize for t, shape in zip(tracks, self._shapes, strict=True)]
        self._cached: list[np.ndarray] | None = None
        self._tensors: list[Tensor] = []
        if cache is None:
            log.warning("%s frames are not cached, as asked: the reading threads decode them.", kind)
        elif tracks:
            self._open_cache(cache, settings)

    @property
    def cached(self) -> bool:
        return self._cached is not None

    def __iter__(self) -> Iterator[str | Path]:
        """Every file that the frames depend on."""
        return (file for track in self.tracks for file in track.files())

    def _open_cache(self, cache: Cache, settings: Any) -> None:
        sizes = [track.count * size for track, size in zip(self.tracks, self._frame_bytes, strict=True)]
        try:
            arrays = cache.arrays(self.kind, self, self.decode_all, settings, sum(sizes), [sizes, self._shapes])
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            log.warning("%s frames are not cached: the reading threads decode them. %s.", self.kind, error.strerror)
            return
        self._cached, used = [], dict.fromkeys(arrays, 0)
        for track, shape in zip(self.tracks, self._shapes, strict=True):
            start = used[track.dtype.name]
            end = used[track.dtype.name] = start + track.count * math.prod(shape)
            self._cached.append(arrays[track.dtype.name][start:end].reshape(track.count, *shape))
        self._tensors = [read_only_tensor(frames) for frames in self._cached]

    def decode_all(self) -> Iterator[dict[str, np.ndarray]]:
        """Every frame in order, as flat chunks named by their type. Raises after listing the bad ones."""

        def work(task: tuple[int, range]) -> np.ndarray | DataError:
            try:
                return self._decode(*task)
            except DataError as error:
                return error

        steps = [max(1, min(64, TASK_BYTES // size)) for size in self._frame_bytes]
        tasks = (
            (number, range(track.count)[start : start + step])
            for number, (track, step) in enumerate(zip(self.tracks, steps, strict=True))
            for start in range(0, track.count, step)
        )
        total = sum(track.count for track in self.tracks)
        with Problems() as problems, progress(f"Decoding {self.kind}", total, " frames") as bar:
            for frames in map_ahead(work, tasks, cores()):
                if isinstance(frames, DataError):
                    problems.add(*frames.problems)
                elif not problems.found:
                    bar.update(len(frames))
                    yield {frames.dtype.name: frames.reshape(-1)}

    def scan(self) -> None:
        """Decodes every frame, unless building the cache has done so."""
        for _ in () if self.cached else self.decode_all():
            pass

    def _decode(self, number: int, frames: Sequence[int]) -> np.ndarray:
        track, (channels, height, width) = self.tracks[number], self._shapes[number]
        out = empty_array((len(frames), channels, height, width), track.dtype)
        for target, image in zip(out, track.decode(frames), strict=True):
            if image.shape[:2] != (height, width):
                # Blending depth would invent surfaces between the near and the far side of an edge.
                method = cv2.INTER_LINEAR if channels == 3 else cv2.INTER_NEAREST_EXACT
                image = cv2.resize(image, (width, height), interpolation=method)
            if channels == 3:
                cv2.split(image, [target[2], target[1], target[0]])
            else:
                target[0] = image
        return out

    def read(self, tracks: Sequence[int], frames: Sequence[int]) -> list[Tensor]:
        """Frame `frames[i]` of track `tracks[i]` for each `i`, in order, as blocks `(n, C, h, w)`."""
        wanted = list(zip(tracks, frames, strict=True))
        if self._cached is None:
            sources = self._decode_each(wanted)
        else:
            sources = [self._cached[track][frame] for track, frame in wanted]
        blocks: list[Tensor] = []
        for (shape, dtype), alike in groupby(range(len(wanted)), lambda i: (sources[i].shape, sources[i].dtype)):
            places = list(alike)
            if sources[places[0]].nbytes < LARGE_FRAME_BYTES:
                out = empty_array((len(places), *shape), dtype)
                np.concatenate([sources[i] for i in places], out=out.reshape(-1, *shape[1:]))
                blocks.append(torch.from_numpy(out))
            elif self._cached is None:
                blocks += [torch.from_numpy(sources[i][None]) for i in places]
            else:
                blocks += [self._tensors[wanted[i][0]].narrow(0, wanted[i][1], 1) for i in places]
        return blocks or [torch.empty((0, *self._shapes[0]), dtype=torch.uint8)]

    def _decode_each(self, wanted: list[tuple[int, int]]) -> list[np.ndarray]:
        """Opens each track once."""
        decoded: dict[tuple[int, int], np.ndarray] = {}
        for track, group in groupby(sorted(set(wanted)), lambda pair: pair[0]):
            pairs = list(group)
            decoded.update(zip(pairs, self._decode(track, [frame for _, frame in pairs]), strict=True))
        return [decoded[pair] for pair in wanted]
