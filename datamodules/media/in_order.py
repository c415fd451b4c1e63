"""Several threads that read, in order, a video whose keyframes are far apart.

Their batches follow the same keyframe, so each thread would decode the frames of all the others too. Here one decodes
the run from a keyframe to the next for all. A thread that would have to wait for it decodes a later run meanwhile.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from datamodules.core.errors import DataError
from datamodules.media.recent import Recent
from datamodules.media.track import Track

Pictures = dict[int, np.ndarray]


class InOrder:
    """Decoded runs of `tracks`, of at most `capacity` frames together."""

    def __init__(self, tracks: Sequence[Track], capacity: int) -> None:
        self._tracks = tracks
        self._runs: Recent[Pictures] = Recent(capacity, len)

    def has_room_for(self, run: range) -> bool:
        """There must be room for the run before it and one after it too."""
        return 3 * len(run) <= self._runs.capacity

    def get(self, track: int, run: range, order: np.ndarray, decode: Callable[[int, range], Pictures]) -> Pictures:
        """The frames of a run. `order` lists the tracks that are being read, ascending."""
        self._forget_before(track, run)
        room = self._runs.capacity - 2 * len(run)
        with suppress(DataError):  # the read that wants a damaged frame reports it
            for later in self._runs_after(track, run, order):
                room -= len(later[1])
                if room < 0 or not self._runs.is_pending((track, run)):
                    break
                if not self._runs.is_pending(later):
                    self._runs.get(later, partial(decode, *later))
        return self._runs.get((track, run), partial(decode, track, run))

    def _forget_before(self, track: int, run: range) -> None:
        """Keeps the last of the earlier runs, which a slower thread may still want."""
        earlier = [key for key in self._runs.held() if (key[0], key[1].start) < (track, run.start)]
        for key in sorted(earlier, key=lambda key: (key[0], key[1].start))[:-1]:
            self._runs.forget(key)

    def _runs_after(self, track: int, run: range, order: np.ndarray) -> Iterator[tuple[int, range]]:
        start = run.stop
        for number in map(int, order[order.searchsorted(track) :]):
            while start < self._tracks[number].count:
                yield number, (run := self._tracks[number].decoded_together(start))
                start = run.stop
            start = 0
