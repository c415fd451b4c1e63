"""The checked arguments of a `RobotDataModule`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from datamodules.core.errors import listed, one_of
from datamodules.episodes.request import Request
from datamodules.media.track import Size
from datamodules.robot.normalization import METHODS

MOST_OFFSETS = 100_000
FARTHEST_OFFSET = 10**9


@dataclass(frozen=True)
class Options:
    request: Request
    windows: dict[str, list[int]]
    size: Size | None
    normalize: str | dict[str, str] | None
    tasks: Sequence[int | str] | None
    max_episodes: int | None
    shuffle_block: int


def check_names(name: str, value: Any) -> list[str] | None:
    """Checks an argument that is one name, a list of them, or None."""
    if value is None:
        return None
    if not all(isinstance(item, str) for item in listed(value)):
        raise ValueError(f"{name} must be a list of names, not {value!r}.")
    return listed(value)


def check_windows(windows: Any) -> dict[str, list[int]]:
    if windows is not None and not isinstance(windows, Mapping):
        raise ValueError(f'windows must map keys to frame offsets, as in {{"action": range(16)}}, not {windows!r}.')
    checked = {}
    for key, offsets in (windows or {}).items():
        values = offsets.tolist() if hasattr(offsets, "tolist") else offsets
        if not isinstance(values, Sequence) or not values[:1] or values[MOST_OFFSETS : MOST_OFFSETS + 1]:
            raise ValueError(
                f"windows[{key!r}] must be a list of 1 to {MOST_OFFSETS:,} frame offsets, not {offsets!r}."
            )
        for offset in values:
            if isinstance(offset, bool) or not isinstance(offset, Integral) or abs(int(offset)) > FARTHEST_OFFSET:
                raise ValueError(f"windows[{key!r}] must hold whole numbers of frames, not seconds; it has {offset!r}.")
        checked[str(key)] = [int(offset) for offset in values]
    return checked


def check_normalize(normalize: Any) -> str | dict[str, str] | None:
    if isinstance(normalize, Mapping):
        return {str(key): one_of(f"normalize[{key!r}]", method, METHODS) for key, method in normalize.items()}
    return None if normalize is None else one_of("normalize", normalize, METHODS)
