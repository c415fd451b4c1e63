"""Which side each group was on, and the two formats that store it: checkpoint state and split file."""

import json
import uuid
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules.core.errors import DataError, reading

SIDES = ("train", "val", "test")
TRAIN, VAL, TEST, PREDICT, NOWHERE = range(5)
FILE_VERSION = 1


@dataclass(frozen=True)
class Memory:
    """Sorted distinct group `keys`, and the side of each. `origin` says where they were read, for messages."""

    group_name: str
    keys: np.ndarray
    sides: np.ndarray
    origin: str = ""

    def sides_of(self, keys: np.ndarray) -> np.ndarray:
        """The remembered side of each key; `NOWHERE` for a new one."""
        if not len(self.keys):
            return np.full(len(keys), NOWHERE, np.uint8)
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.sides[places], NOWHERE)

    def fits(self, group_name: str, keys: np.ndarray) -> bool:
        """Whether these keys mean the same as the remembered ones."""
        return group_name == self.group_name and (not len(self.keys) or keys.dtype.kind == self.keys.dtype.kind)

    def joined(self, other: "Memory | None") -> "Memory":
        """The groups of both, each on the earlier of its sides: once trained on, always trained on."""
        if other is None or not len(other.keys):
            return self
        absent = self.sides_of(other.keys) == NOWHERE
        keys = np.concatenate([self.keys, other.keys[absent]])
        sides = np.concatenate([np.minimum(self.sides, other.sides_of(self.keys)), other.sides[absent]])
        order = np.argsort(keys, kind="stable")
        return Memory(self.group_name, keys[order], sides[order])

    @cached_property
    def state(self) -> dict[str, Any]:
        """For a checkpoint: int64 keys as they are, string keys as the bytes of compressed JSON."""
        keys = self.keys
        if keys.dtype.kind == "U":
            keys = np.frombuffer(zlib.compress(json.dumps(keys.tolist()).encode(), 1), np.uint8)
        return {"grouped_by": self.group_name, "keys": torch.tensor(keys), "sides": torch.tensor(self.sides)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Memory":
        keys = state["keys"].cpu().numpy()
        if keys.dtype == np.uint8:
            keys = np.array(json.loads(zlib.decompress(keys.tobytes())), str)
        return cls(state["grouped_by"], keys, state["sides"].cpu().numpy(), "the checkpoint")


def read_split_file(file: Path) -> Memory | None:
    """The file's groups, or None if there is no file yet."""
    if not file.exists():
        return None
    with reading(file, "a split file"):
        content = json.loads(file.read_bytes())
    if not isinstance(content, dict) or not {"version", "grouped_by"} <= content.keys():
        raise DataError(f'{file}: has no "version" and "grouped_by", so it is not a split file.')
    if content["version"] != FILE_VERSION:
        raise DataError(
            f"{file}: has version {content['version']!r}, and this release reads version {FILE_VERSION}. "
            "Upgrade datamodules."
        )
    if unknown := content.keys() - {"version", "grouped_by", *SIDES}:
        raise DataError(f"{file}: has the key {min(unknown)!r}. The sides are {', '.join(SIDES)}.")
    lists = [content.get(side, []) for side in SIDES]
    listed = [key for keys in lists for key in (keys if isinstance(keys, list) else [None])]
    if {type(key) for key in listed} not in (set(), {int}, {str}):
        raise DataError(f"{file}: each side must list group keys, either all integers or all strings.")
    with reading(file, "a split file", OverflowError):
        keys = np.array(listed, str if listed and isinstance(listed[0], str) else np.int64)
    sides = np.repeat(np.arange(3, dtype=np.uint8), [len(keys) for keys in lists])
    distinct, first, places = np.unique(keys, return_index=True, return_inverse=True)
    if (twice := sides[first][places] != sides).any():
        raise DataError(f"{file}: lists group {keys[twice][0].item()!r} on two sides. Keep one of them.")
    return Memory(content["grouped_by"], distinct, sides[first], str(file))


def write_split_file(file: Path, memory: Memory) -> None:
    """Replaces the file in one step, so that a reader sees either the old or the new one."""
    content: dict[str, Any] = {"version": FILE_VERSION, "grouped_by": memory.group_name}
    content |= {name: memory.keys[memory.sides == side].tolist() for side, name in enumerate(SIDES)}
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
