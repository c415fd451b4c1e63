"""One recorded episode, whichever format it came from."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from datamodules.core.errors import DataError
from datamodules.core.sides import NOWHERE, TEST, TRAIN, VAL

ACTION, STATE = "action", "observation.state"
CAMERA_PREFIX = "observation.images."

SIDE_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "eval", "evaluation", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
}
"""What formats call their own splits."""


class Text(NamedTuple):
    """A column of text, in which row `i` holds `words[codes[i]]`."""

    codes: np.ndarray
    words: list[str]

    @staticmethod
    def repeated(word: str, count: int) -> "Text":
        return Text(np.zeros(count, np.int32), [word])


Column = np.ndarray | Text
"""One entry a frame. Numbers are float32, int64 or bool."""


class DepthScale(NamedTuple):
    """From a stored value `x` to metres: `x * scale + offset`, or with a `shift`, `exp(x * scale + offset) - shift`."""

    scale: float
    offset: float = 0.0
    shift: float | None = None


class Footage(NamedTuple):
    """Where one camera's pictures of one episode lie. It is plain data, so that it can be cached as JSON.

    `footage.track_of` turns it into a track, to which `options` are the keyword arguments.
    """

    kind: str
    file: str
    size: tuple[int, int]
    options: dict[str, Any]
    depth: DepthScale | None = None


@dataclass
class Episode:
    """Entry `t` of each column goes with picture `t` of each camera, and `action[t]` is the command that follows it."""

    format: str
    file: str
    name: str
    """The episode's name within `file`."""
    number: int
    length: int
    fps: float
    columns: dict[str, Column]
    """The chosen features, and always `timestamp`, `frame_index` and `task`."""
    cameras: dict[str, Footage]
    digest: str = ""
    """Of what the robot did, so that it survives a move, a renumbering and a conversion; see `digest_of`."""
    side: int = NOWHERE
    """The split that the format's own files put the episode in."""
    task_numbers: dict[str, int] = field(default_factory=dict)
    """The format's own number for each of the episode's tasks that has one."""
    left_out: dict[str, str] = field(default_factory=dict)
    """What the files hold or declare that cannot go into a batch, and why."""
    details: dict[str, Any] = field(default_factory=dict)
    """What only this format knows, as JSON values."""

    @property
    def where(self) -> str:
        return self.file if self.name == "/" else f"{self.file}: {self.name}"


def complete_sides(sides: Sequence[int]) -> list[int]:
    """The side of each of a dataset's episodes, given those that its own splits list.

    If they hold any episode out, all the rest are for training, so that val and test are the dataset's own. Writers
    put every episode in `train` by default, so that alone states nothing.
    """
    if set(sides) <= {TRAIN, NOWHERE}:
        return [NOWHERE] * len(sides)
    return [TRAIN if side == NOWHERE else side for side in sides]


def steady_columns(length: int, fps: float, task: str) -> dict[str, Column]:
    """The columns that every episode has, for a format that stores no times and one task an episode."""
    frames = np.arange(length, dtype=np.int64)
    return {"timestamp": (frames / fps).astype(np.float32), "frame_index": frames, "task": Text.repeated(task, length)}


def as_column(values: np.ndarray) -> np.ndarray:
    """Numbers in the type that a batch gives them."""
    with np.errstate(over="ignore"):
        return values.astype({"f": np.float32, "b": np.bool_}.get(values.dtype.kind, np.int64), copy=False)


def finite(where: str, values: np.ndarray) -> np.ndarray:
    """Checks that a column holds no NaN and no infinity."""
    if not np.isfinite(values).all():
        raise DataError(f"{where}: row {np.argwhere(~np.isfinite(values))[0, 0]} is not finite.")
    return values


def digest_of(columns: Sequence[np.ndarray]) -> str:
    """Values are hashed as float32, because conversions between formats narrow them.

    Sets that have only video fill action and state with zeros. Those tell no episodes apart, and have no digest.
    """
    if not any(column.any() for column in columns):
        return ""
    content = xxhash.xxh3_64()
    for column in columns:
        content.update(column.astype("<f4").tobytes())
    return content.hexdigest()


def text_of_name(name: str) -> str:
    """A file's name as text that can be encoded, even if its bytes are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")
