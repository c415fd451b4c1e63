"""Decoded frames: from the cache where it has them, and otherwise from the decoders, on the reading threads.

A frame is shrunk when it is decoded but never enlarged, so the cache is at most as large as the decoded frames at their
native size. The hook enlarges.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike

from datamodules.core.errors import DataError, Problems
from datamodules.core.storage.cache import Cache, progress
from datamodules.core.threads import cores, map_ahead
from datamodules.media.frame_cache import FrameCache
from datamodules.media.in_order import InOrder
from datamodules.media.pixels import Size, resize
from datamodules.media.recent import Recent
from datamodules.media.track import Blank, Track
from datamodules.tensors.buffers import empty_array
from datamodules.tensors.images import Block

LARGE_FRAME_BYTES = 1 << 17
"""From this size on, a cached frame is handed out as a view and not copied."""
MAX_SHARED_BYTES = 2 << 30
MAX_IN_ORDER_BYTES = 1 << 30
LONG_RUN = 32
"""Frames from one keyframe to the next, from which on threads that read in order share them."""
FRAMES_A_TASK = 32

Places = dict[int, list[int]]
"""For each of some frames of a track, its places in a batch."""


class FrameStore:
    """The frames of many tracks with the same number of channels.

    Making one opens no file of the data, and decodes nothing.

    Args:
        tracks: What to read from.
        size: The size (H, W) that the hook will give the frames.
        cache: Where to keep frames once they are decoded, or None.
        shared_frames: How many frames of decoded runs to hold for other reads; see `read`.

    Attributes:
        shape: `(C, h, w)` of every frame that `read` returns. It is smaller than `size` where all tracks are.
        dtype: Their type.
    """

    def __init__(self, tracks: Sequence[Track], size: Size, cache: Cache | None, *, shared_frames: int = 0) -> None:
        self.tracks = tracks
        self._shapes = [(t.channels, min(t.size[0], size[0]), min(t.size[1], size[1])) for t in tracks]
        real = [number for number, track in enumerate(tracks) if not isinstance(track, Blank)] or range(len(tracks))
        shapes = {self._shapes[number] for number in real} or {(3, *size)}
        self.shape = shapes.pop() if len(shapes) == 1 else (tracks[0].channels, *size)
        self.dtype = np.result_type(np.uint8, *{tracks[number].dtype for number in real})
        self._frame_bytes = math.prod(self.shape) * self.dtype.itemsize
        self._as_stored = [
            (shape, track.dtype) == (self.shape, self.dtype) for shape, track in zip(self._shapes, tracks, strict=True)
        ]
        self._cache = FrameCache(cache, tracks, self._shapes)
        self._runs: Recent[dict[int, np.ndarray]] = Recent(
            min(shared_frames, MAX_SHARED_BYTES // self._frame_bytes), len
        )
        self._in_order = InOrder(tracks, MAX_IN_ORDER_BYTES // self._frame_bytes)

    def read(
        self,
        tracks: ArrayLike,
        frames: ArrayLike,
        contiguous: bool = False,
        runs: tuple[ArrayLike, ArrayLike] | None = None,
        order: np.ndarray | None = None,
    ) -> list[Block]:
        """Frame `frames[i]` of track `tracks[i]` for each `i`, in order, as blocks `(n, C, h, w)`.

        Args:
            tracks: Numbers of tracks.
            frames: Numbers of frames in them.
            contiguous: Whether the result must be one tensor of its own memory. Otherwise the blocks are arrays that
                may be views of the cache, which must not be written to or handed to a user.
            runs: For each frame, the start and the stop of a range around it that other reads will want soon. The
                first read decodes the whole range, and the others take their frames from it.
            order: The tracks, ascending, that this read and others go through from their first frame to their last.
        """
        wanted = list(zip(np.asarray(tracks).tolist(), np.asarray(frames).tolist(), strict=True))
        found = self._cache.find(wanted)
        ready = [x for x, (track, _) in zip(found, wanted, strict=True) if x is not None and self._as_stored[track]]
        all_ready = 0 < len(ready) == len(wanted)
        if all_ready and not contiguous and self._frame_bytes >= LARGE_FRAME_BYTES:
            return [stored[None] for stored in ready]
        out = empty_array((len(wanted), *self.shape), self.dtype)
        if all_ready:
            np.concatenate(ready, out=out.reshape(-1, *self.shape[1:]))
        else:
            ranges = [] if runs is None else list(map(range, np.ravel(runs[0]).tolist(), np.ravel(runs[1]).tolist()))
            self._read_mixed(wanted, found, ranges, order, out)
        return [torch.from_numpy(out) if contiguous else out]

    def _read_mixed(
        self,
        wanted: list[tuple[int, int]],
        found: list[np.ndarray | None],
        ranges: list[range],
        order: np.ndarray | None,
        out: np.ndarray,
    ) -> None:
        """Copies the frames that the cache had into `out`, and decodes the others."""
        alone: defaultdict[int, Places] = defaultdict(dict)
        in_runs: defaultdict[tuple[int, range], Places] = defaultdict(dict)
        for place, ((track, frame), stored) in enumerate(zip(wanted, found, strict=True)):
            if stored is not None:
                self._place(stored, out[place])
            elif isinstance(blank := self.tracks[track], Blank):
                out[place] = blank.value
            elif ranges and frame in ranges[place] and 1 < len(ranges[place]) <= self._runs.capacity:
                in_runs[track, ranges[place]].setdefault(frame, []).append(place)
            else:
                alone[track].setdefault(frame, []).append(place)
        for track, places in alone.items():
            if others := places if order is None else self._read_in_order(track, places, order, out):
                self._read_alone(track, others, out)
        self._read_runs(in_runs, out)

    def _place(self, stored: np.ndarray, target: np.ndarray) -> None:
        """Copies a frame into a batch. Where tracks differ in size, the smaller ones are enlarged to fit in."""
        if stored.shape == target.shape:
            target[...] = stored
        elif len(stored) == 1:
            target[0] = resize(stored[0], target.shape[1:])
        else:
            for plane, target_plane in zip(stored, target, strict=True):
                target_plane[...] = resize(plane[..., None], target.shape[1:])

    def _empty(self, track: int, count: int) -> np.ndarray:
        return empty_array((count, *self._shapes[track]), self.tracks[track].dtype)

    def _read_alone(self, track: int, places: Places, out: np.ndarray) -> None:
        """Decodes straight into the batch if the track's frames have its shape and type."""
        direct = self._as_stored[track]
        first_places = [out[found[0]] for found in places.values()]
        targets = dict(zip(places, first_places if direct else self._empty(track, len(places)), strict=True))
        self._decode(track, targets)
        for frame, found in places.items():
            for place in found[1:] if direct else found:
                self._place(targets[frame], out[place])

    def _read_in_order(self, track: int, places: Places, order: np.ndarray, out: np.ndarray) -> Places:
        """Reads the frames that lie in long runs, and returns the others."""
        others, run, pictures = {}, range(0), {}
        for frame in sorted(places):
            if frame not in run:
                run = self.tracks[track].decoded_together(frame)
                is_shared = len(run) >= LONG_RUN and self._in_order.has_room_for(run)
                pictures = self._in_order.get(track, run, order, self._decode_run) if is_shared else {}
            if frame in pictures:
                for place in places[frame]:
                    self._place(pictures[frame], out[place])
            else:
                others[frame] = places[frame]
        return others

    def _read_runs(self, wanted: Mapping[tuple[int, range], Places], out: np.ndarray) -> None:
        """Leaves the runs that another thread is decoding for last, so that neither waits while there is work."""

        def take(track: int, run: range) -> None:
            pictures = self._runs.get((track, run), partial(self._decode_run, track, run))
            for frame, places in wanted[track, run].items():
                for place in places:
                    self._place(pictures[frame], out[place])

        later = []
        for key in wanted:
            if self._runs.is_pending(key):
                later.append(key)
            else:
                take(*key)
        for key in later:
            take(*key)

    def _decode_run(self, track: int, run: range) -> dict[int, np.ndarray]:
        found = dict(zip(run, self._cache.find([(track, frame) for frame in run]), strict=True))
        missing = [frame for frame, stored in found.items() if stored is None]
        targets = dict(zip(missing, self._empty(track, len(missing)), strict=True))
        if targets:
            self._decode(track, targets)
        return {frame: targets[frame] if stored is None else stored for frame, stored in found.items()}

    def _decode(self, track: int, targets: Mapping[int, np.ndarray]) -> None:
        """Decodes frames into their targets, and caches them together with the frames that lie on the way."""
        frames = sorted(targets.keys() | self._on_the_way(track, sorted(targets)))
        spare = self._empty(track, int(len(frames) > len(targets)))
        for _ in self._decode_each(track, frames, [targets[x] if x in targets else spare[0] for x in frames]):
            pass

    def _on_the_way(self, track: int, frames: list[int]) -> set[int]:
        """The frames that the cache lacks and that cost little to decode along with these.

        The first visit to a keyframe's frames stops at the wanted one, so that the first batches come early. The
        second goes on to the next keyframe, so that there is no third.
        """
        extra: set[int] = set()
        covered = range(0)
        for frame in reversed(frames):
            if frame not in covered and self._cache.lacking(track, range(frame, frame + 1)):
                covered = self.tracks[track].decoded_together(frame)
                if len(covered) > 1:
                    lacking = self._cache.lacking(track, covered)
                    extra.update(lacking if len(lacking) < len(covered) else range(covered.start, frame))
        return extra

    def _decode_each(self, track: int, frames: list[int], targets: list[np.ndarray]) -> Iterator[int]:
        """Yields each frame's number once it is decoded and cached."""
        with self._cache.writer(track) as keep:
            for frame, picture in zip(frames, self.tracks[track].read_into(frames, targets), strict=True):
                keep(frame, picture)
                yield frame

    def check(self) -> None:
        """Runs the checks of every track that decode nothing."""
        with Problems() as problems:
            reported: set[str] = set()
            for track in self.tracks:
                try:
                    track.check()
                except DataError as error:  # tracks may share a file
                    problems.add(*(problem for problem in error.problems if problem not in reported))
                    reported.update(error.problems)

    def cached_share(self) -> float:
        """The share of the frames that the cache holds, from 0 to 1."""
        return self._cache.share()

    def fill(self) -> None:
        """Decodes the frames that the cache lacks and has room for, on all cores."""
        self._decode_all("Caching frames", only_with_room=True)

    def scan(self) -> None:
        """Decodes every frame that the cache does not vouch for, and raises a `DataError` that lists the bad ones."""
        self._decode_all("Checking frames", only_with_room=False)

    def _decode_all(self, title: str, only_with_room: bool) -> None:
        def work(task: tuple[int, range]) -> tuple[int, list[str]]:
            track, frames = task
            if only_with_room:
                frames = range(frames.start, min(frames.stop, self._cache.room(track)))
            found = self._cache.find([(track, frame) for frame in frames])
            todo = [frame for frame, stored in zip(frames, found, strict=True) if stored is None]
            return len(task[1]), self._faults(track, todo)

        numbers = [number for number, track in enumerate(self.tracks) if not isinstance(track, Blank)]
        total = sum(self.tracks[number].count for number in numbers)
        tasks = ((number, frames) for number in numbers for frames in self._tasks(number))
        with Problems() as problems, progress(title, total, " frames") as bar:
            for done, faults in map_ahead(work, tasks, cores()):
                problems.add(*(fault for fault in dict.fromkeys(faults) if fault not in problems.found))
                bar.update(done)

    def _tasks(self, number: int) -> Iterator[range]:
        """A track's frames in ranges that start at keyframes."""
        track, start = self.tracks[number], 0
        while start < track.count:
            stop = min(start + FRAMES_A_TASK, track.count)
            with suppress(DataError):  # the task reports it
                stop = track.decoded_together(stop - 1).stop
            yield range(start, stop)
            start = stop

    def _faults(self, track: int, frames: list[int]) -> list[str]:
        """Decodes frames, going on after each bad one."""
        faults: list[str] = []
        (spare,), done = self._empty(track, 1), 0
        while done < len(frames):
            try:
                for _ in self._decode_each(track, frames[done:], [spare] * (len(frames) - done)):
                    done += 1
            except DataError as error:
                if error.problems[0] in faults:
                    break
                faults += error.problems
                done += 1
        return faults
