"""One choice of times, applied to every entry of a batch that is keyed by `(time, cam)` or by time.

The batches of a run have the same keys over and over, so whatever follows from the keys alone is cached.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from itertools import compress
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

FRAME_ENTRIES = ("rgb", "lat_rgb", "depth", "extrinsics", "extrinsics_orig", "cams", "cams_orig")
CACHED_LAYOUTS = 256

Times = tuple[int, ...]


def time_of(key: Hashable) -> int | None:
    """The time in a key `time` or `(time, cam)`; None for any other key."""
    time = key[0] if isinstance(key, tuple) and len(key) == 2 else key
    if type(time) is int:
        return time
    return int(time) if isinstance(time, Integral) and not isinstance(time, bool) else None


def camera_of(key: Hashable) -> Hashable:
    return key[1] if isinstance(key, tuple) else None


def key_at(time: int, camera: Hashable) -> Hashable:
    return time if camera is None else (time, camera)


# Cached, because asking an abstract class is slow and it is asked for every entry.
is_mapping: Callable[[type], bool] = lru_cache(CACHED_LAYOUTS)(lambda kind: issubclass(kind, Mapping))


def times_in(entry: Any) -> Times:
    """The times of an entry, ascending; none unless it is a dict whose every key holds one."""
    # Looking at the first key also keeps `True` and `1.0` out of the cache, which would take them for 1.
    if not is_mapping(type(entry)) or time_of(next(iter(entry), None)) is None:
        return ()
    return _times_in_keys(tuple(entry))


@lru_cache(CACHED_LAYOUTS)
def _times_in_keys(keys: tuple[Hashable, ...]) -> Times:
    times = set(map(time_of, keys))
    return () if None in times else tuple(sorted(times))  # type: ignore[arg-type]


def clip_times(batch: Mapping[str, Any]) -> Times:
    """The times of the images; failing that, of the other frame entries; failing that, of any entry."""
    if times := times_in(batch.get("rgb")):
        return times
    for names in (FRAME_ENTRIES, batch):
        if found := set().union(*(times_in(batch.get(name)) for name in names if name != "intrinsics")):
            return tuple(sorted(found))
    return ()


class Timeline(NamedTuple):
    """All `times` of a batch, and the `kept` ones, which are renumbered from 0."""

    times: Times
    kept: Times
    temporal_ratio: int

    def apply(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        """The entries at the kept times. One that may or may not be temporal is refused, not guessed at."""
        if self.kept == self.times and (self.times[0], self.times[-1]) == (0, len(self.times) - 1):
            return {name: dict(entry) if is_mapping(type(entry)) else entry for name, entry in entries.items()}
        return {name: self._apply_to(name, entry) for name, entry in entries.items()}

    def _apply_to(self, name: str, entry: Any) -> Any:
        if name == "intrinsics" and times_in(entry):  # intrinsics that are given once hold for the whole clip
            first = {new: entry[old] for new, old in _first_keys(tuple(entry), self.times[0])}
            return first | self._walk(entry)
        if name == "lat_rgb" and self._is_compressed(times_in(entry)):
            return self._latents(entry)
        if len(self.kept) < len(self.times) and self._is_doubtful(entry):
            raise ValueError(
                f"Cannot tell whether batch[{name!r}] runs over the clip's {len(self.times)} times. If it does, "
                f"give it a key for each time; if not, pass DataTransforms(static=[{name!r}])."
            )
        return self._walk(entry)

    def _is_doubtful(self, entry: Any) -> bool:
        """A `(B, T, ...)` tensor, or a lookup table whose few integer keys might be times."""
        if not is_mapping(type(entry)):
            return isinstance(entry, Tensor | np.ndarray) and entry.ndim > 1 and entry.shape[1] == len(self.times)
        if len(entry) >= len(self.times) - 1 or not times_in(entry) or any(isinstance(key, tuple) for key in entry):
            return False
        return not any(isinstance(value, Tensor | np.ndarray | Mapping) for value in entry.values())

    def _is_compressed(self, times: Times) -> bool:
        count = 1 + (len(self.times) - 1) // self.temporal_ratio
        return count < len(self.times) and times == tuple(range(count))

    def _latents(self, entry: Mapping[Any, Any]) -> dict[Any, Any]:
        if self.kept != self.times[: len(self.kept)]:
            raise ValueError(
                f"batch['lat_rgb'] has {len(times_in(entry))} latent frames for {len(self.times)} times, so it can "
                "be trimmed at its end, but not strided or offset. Choose the window before encoding."
            )
        return {key: x for key, x in entry.items() if (time_of(key) or 0) * self.temporal_ratio < len(self.kept)}

    def _walk(self, entry: Any) -> Any:
        """Renumbers the times in a dict and in the dicts within it, such as flow from one frame to another."""
        if not is_mapping(type(entry)):
            return entry
        is_timed = _holds_time(next(iter(entry), None))
        if is_timed and (renumbering := _renumber(tuple(entry), self.kept)):
            is_kept, new_keys = renumbering
            result = dict(zip(new_keys, compress(entry.values(), is_kept), strict=True))
        else:
            result = dict(entry)
        if any(map(is_mapping, set(map(type, result.values())))):
            return {key: self._walk(value) for key, value in result.items()}
        return result


def _joins_keys(key: Any) -> bool:
    """Whether this is a key such as `((time, cam), (time, cam))`."""
    return isinstance(key, tuple) and bool(key) and all(isinstance(part, tuple) for part in key)


def _holds_time(key: Any) -> bool:
    return time_of(key) is not None or (_joins_keys(key) and all(map(_holds_time, key)))


@lru_cache(CACHED_LAYOUTS)
def _renumber(keys: tuple[Hashable, ...], kept: Times) -> tuple[list[bool], list[Hashable]] | None:
    """Which keys are kept, and the new forms of those. None if any key holds no time."""
    if not all(map(_holds_time, keys)):
        return None
    numbers: dict[int | None, int] = {time: number for number, time in enumerate(kept)}

    def renumbered(key: Any) -> Hashable:
        if _joins_keys(key):
            parts = tuple(map(renumbered, key))
            return None if None in parts else parts
        return key_at(numbers[time], camera_of(key)) if (time := time_of(key)) in numbers else None

    new_keys = list(map(renumbered, keys))
    return [key is not None for key in new_keys], [key for key in new_keys if key is not None]


@lru_cache(CACHED_LAYOUTS)
def _first_keys(keys: tuple[Hashable, ...], first_time: int) -> list[tuple[Hashable, Hashable]]:
    """The keys at time 0 or at the clip's first time, each after its form at time 0."""
    return [(key_at(0, camera_of(key)), key) for key in keys if time_of(key) in (0, first_time)]
