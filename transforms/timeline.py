"""One choice of times, applied to every entry of a batch that is keyed by `(time, cam)` or by time."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

FRAME_ENTRIES = ("rgb", "lat_rgb", "depth", "extrinsics", "extrinsics_orig", "cams", "cams_orig")


def time_of(key: Hashable) -> int | None:
    """The time in a key `time` or `(time, cam)`; None for any other key."""
    time = key[0] if isinstance(key, tuple) and len(key) == 2 else key
    return int(time) if isinstance(time, int | Integral) and not isinstance(time, bool) else None


def camera_of(key: Hashable) -> Hashable:
    return key[1] if isinstance(key, tuple) else None


def key_at(time: int, camera: Hashable) -> Hashable:
    return time if camera is None else (time, camera)


def times_in(entry: Any) -> set[int]:
    times = set(map(time_of, entry)) if isinstance(entry, Mapping) else set()
    return set() if None in times else times  # type: ignore[return-value]


def clip_times(batch: Mapping[str, Any]) -> list[int]:
    """The times of the images; failing that, of the other frame entries; failing that, of any entry."""
    for names in (["rgb"], FRAME_ENTRIES, batch):
        if times := set().union(*(times_in(batch.get(name)) for name in names if name != "intrinsics")):
            return sorted(times)
    return []


@dataclass(frozen=True)
class Timeline:
    """All `times` of a batch, and the `kept` ones, which are renumbered from 0."""

    times: Sequence[int]
    kept: Sequence[int]
    temporal_ratio: int

    @cached_property
    def _number(self) -> dict[int | None, int]:
        return {time: number for number, time in enumerate(self.kept)}

    def apply(self, name: str, entry: Any) -> Any:
        """A batch entry at the kept times. One that may or may not be temporal is refused, not guessed at."""
        if list(self.kept) == list(self.times) == list(range(len(self.times))):
            return dict(entry) if isinstance(entry, Mapping) else entry
        if name == "intrinsics" and times_in(entry):
            first = {key_at(0, camera_of(key)): K for key, K in entry.items() if time_of(key) in (0, self.times[0])}
            return first | self._walk(entry)  # intrinsics that are given once hold for the whole clip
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
        if isinstance(entry, Tensor | np.ndarray):
            return entry.ndim > 1 and entry.shape[1] == len(self.times)
        sparse = 0 < len(times_in(entry)) < len(self.times) - 1 and not any(isinstance(k, tuple) for k in entry)
        return sparse and not any(isinstance(value, Tensor | np.ndarray | Mapping) for value in entry.values())

    def _is_compressed(self, times: set[int]) -> bool:
        count = 1 + (len(self.times) - 1) // self.temporal_ratio
        return count < len(self.times) and times == set(range(count))

    def _latents(self, entry: Mapping[Any, Any]) -> dict[Any, Any]:
        if list(self.kept) != list(self.times[: len(self.kept)]):
            raise ValueError(
                f"batch['lat_rgb'] has {len(times_in(entry))} latent frames for {len(self.times)} times, so it can "
                "be trimmed at its end, but not strided or offset. Choose the window before encoding."
            )
        return {key: x for key, x in entry.items() if (time_of(key) or 0) * self.temporal_ratio < len(self.kept)}

    def _walk(self, entry: Any) -> Any:
        """Renumbers the times in a dict and in the dicts within it, such as flow from one frame to another."""
        if not isinstance(entry, Mapping):
            return entry
        keys = [self._renumbered(key) for key in entry]
        if any(key is NotImplemented for key in keys):
            return {key: self._walk(value) for key, value in entry.items()}
        return {key: self._walk(value) for key, value in zip(keys, entry.values(), strict=True) if key is not None}

    def _renumbered(self, key: Any) -> Any:
        """The key's new form; None if its time is dropped; `NotImplemented` if it holds no time."""
        if isinstance(key, tuple) and key and all(isinstance(part, tuple) for part in key):
            parts = tuple(map(self._renumbered, key))
            return NotImplemented if NotImplemented in parts else None if None in parts else parts
        if (time := time_of(key)) is None:
            return NotImplemented
        return key_at(self._number[time], camera_of(key)) if time in self._number else None
