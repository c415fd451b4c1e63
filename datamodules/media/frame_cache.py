"""The cache of decoded frames."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from datamodules.core.storage.cache import Cache
from datamodules.media.track import Track


class FrameCache:
    def __init__(self, cache: Cache | None, tracks: Sequence[Track], shapes: Sequence[tuple[int, int, int]]) -> None:
        pass

    def find(self, wanted: Sequence[tuple[int, int]]) -> list[np.ndarray | None]:
        return [None] * len(wanted)

    def views(self, wanted: Sequence[tuple[int, int]]) -> list[Tensor]:
        raise NotImplementedError

    def lacking(self, track: int, frames: range) -> list[int]:
        return []

    def room(self, track: int) -> int:
        return 0

    def share(self) -> float:
        return 0

    @contextmanager
    def writer(self, track: int) -> Iterator[Callable[[int, np.ndarray], None]]:
        yield lambda frame, picture: None
