"""Which side each group was on, and its form in a checkpoint."""

import json
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from datamodules.core.index import RowIndex, identities_of
from datamodules.core.sides import NOWHERE, PREDICT, TRAIN


@dataclass(frozen=True, eq=False)
class RememberedSplit:
    """Sorted distinct group `keys`, and the side of each. `origin` says where they were read, for messages."""

    group_name: str
    keys: np.ndarray
    sides: np.ndarray
    origin: str = ""

    @classmethod
    def of(cls, index: RowIndex, side_of_run: np.ndarray) -> "RememberedSplit":
        """The groups that are in train, val or test. One that is on two sides counts as on the earlier."""
        sides = np.full(len(index.keys), NOWHERE, np.uint8)
        np.minimum.at(sides, index.group_of_run, side_of_run)
        placed = sides < PREDICT
        groups = cls(index.group_name, index.keys[placed], sides[placed])
        if index.former_keys is None or not index.source.stores_former_groups:
            return groups
        runs = (side_of_run < PREDICT) & ~np.isin(identities_of(index.source, index.former_keys), index.identities)
        keys, first = np.unique(index.former_keys[runs], return_index=True)
        return groups.joined(cls(index.group_name, keys, sides[index.group_of_run[runs][first]]))

    def sides_of(self, keys: np.ndarray) -> np.ndarray:
        """The remembered side of each key; `NOWHERE` for a new one."""
        if not len(self.keys):
            return np.full(len(keys), NOWHERE, np.uint8)
        if np.array_equal(self.keys, keys) and (self.keys[1:] != self.keys[:-1]).all():
            return self.sides.copy()  # The data has not changed, which is usual, and a search of text is slow.
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.sides[places], NOWHERE)

    def fits(self, group_name: str, keys: np.ndarray) -> bool:
        """Whether these keys mean the same as the remembered ones."""
        return group_name == self.group_name and (not len(self.keys) or keys.dtype.kind == self.keys.dtype.kind)

    def joined(self, other: "RememberedSplit | None") -> "RememberedSplit":
        """The groups of both. A side in `other` stands, unless the group is now trained on."""
        if other is None or not len(other.keys):
            return self
        absent = self.sides_of(other.keys) == NOWHERE
        keys = np.concatenate([self.keys, other.keys[absent]])
        was = other.sides_of(self.keys)
        present = np.where((was == NOWHERE) | (self.sides == TRAIN), self.sides, was)
        sides = np.concatenate([present, other.sides[absent]])
        order = np.argsort(keys, kind="stable")
        return RememberedSplit(self.group_name, keys[order], sides[order])

    @cached_property
    def state(self) -> dict[str, Any]:
        """For a checkpoint: int64 keys as they are, string keys as the bytes of compressed JSON."""
        keys = self.keys
        if keys.dtype.kind == "U":
            keys = np.frombuffer(zlib.compress(json.dumps(keys.tolist()).encode(), 1), np.uint8)
        return {"grouped_by": self.group_name, "keys": torch.tensor(keys), "sides": torch.tensor(self.sides)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "RememberedSplit":
        keys = state["keys"].cpu().numpy()
        if keys.dtype == np.uint8:
            keys = np.array(json.loads(zlib.decompress(keys.tobytes())), str)
        return cls(state["grouped_by"], keys, state["sides"].cpu().numpy(), "the checkpoint")


def remembered_sides(index: RowIndex, stored: RememberedSplit) -> np.ndarray:
    """The stored side of each group, under its present key, another name or a former key. `NOWHERE` for a new one.

    Where these disagree, train stands over val, and val over test, so that nothing that was seen is scored.
    """
    if not len(stored.keys):
        return np.full(len(index.keys), NOWHERE, np.uint8)
    if index.identities is not index.keys:
        identities = identities_of(index.source, stored.keys)
        order = np.lexsort((stored.sides, identities))  # A search finds the first of equal identities.
        stored = replace(stored, keys=identities[order], sides=stored.sides[order])
    known = stored.sides_of(index.identities)
    if index.former_keys is not None:
        np.minimum.at(known, index.group_of_run, stored.sides_of(identities_of(index.source, index.former_keys)))
    return known
