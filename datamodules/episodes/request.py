"""Which of a dataset's features the user wants."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.core.errors import DataError
from datamodules.episodes.episode import STATE, Column, Text

BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index", "task")
"""The keys that every batch has."""


def find_key(name: str, keys: Collection[str]) -> list[str]:
    """The keys that `name` can mean: itself, or else those that end in it, as `observation.images.top` in `top`.

    An HDF5 array may be named by its path, and a camera without its `_image` or `_rgb`.
    """
    if name in keys:
        return [name]
    word = name.rpartition("/")[2]
    for ending in (f".{word}", f".{word}_image", f".{word}_rgb"):
        if found := [key for key in keys if f".{key}".endswith(ending)]:
            return found
    return []


def _pick(where: str, what: str, names: Sequence[str], keys: Collection[str], left_out: Mapping[str, str]) -> list[str]:
    picked = []
    for name in names:
        found = find_key(name, [*keys, *left_out])
        if len(found) > 1:
            raise DataError(f"{where}: {name!r} could be any of {', '.join(found)}. Give the whole key.")
        if not found:
            raise DataError(f"{where}: has no {what} {name!r}. There are: {', '.join(keys) or 'none'}.")
        if found[0] not in keys:
            raise DataError(f"{where}: {found[0]} cannot be loaded: {left_out[found[0]]}.")
        picked += found
    return list(dict.fromkeys(picked))


@dataclass(frozen=True)
class Request:
    """The names of the cameras and of the other features to read, and of the parts of the state. None is all."""

    cameras: Sequence[str] | None = None
    keys: Sequence[str] | None = None
    state: Sequence[str] | None = None

    def cameras_among(self, where: str, keys: Collection[str], left_out: Mapping[str, str]) -> list[str]:
        """The keys of the wanted cameras."""
        return list(keys) if self.cameras is None else _pick(where, "camera", self.cameras, keys, left_out)

    def columns_among(
        self,
        where: str,
        keys: Collection[str],
        left_out: Mapping[str, str],
        load: Callable[[str], Column],
        usual_state: Sequence[str] = (),
        only_by_name: Collection[str] = (),
    ) -> dict[str, Column]:
        """Loads the wanted columns.

        `usual_state` are the parts of the state where the user names none. The keys in `only_by_name` are not among
        "all" features.
        """
        parts = usual_state if self.state is None else _pick(where, "array", self.state, keys, left_out)
        offered = list(dict.fromkeys([STATE, *keys] if parts else keys))
        if self.keys is None:
            offered = [key for key in offered if key not in only_by_name]
        else:
            offered = _pick(where, "feature", [key for key in self.keys if key not in BOOKKEEPING], offered, left_out)
        return {key: _joined(where, parts, load) if key == STATE and parts else load(key) for key in offered}


def _joined(where: str, parts: Sequence[str], load: Callable[[str], Column]) -> np.ndarray:
    arrays = []
    for part in parts:
        if isinstance(column := load(part), Text):
            raise DataError(f"{where}: {part} is text, so it cannot be part of the state.")
        arrays.append(column.reshape(len(column), -1))
    return np.concatenate(arrays, axis=1, dtype=np.float32)
