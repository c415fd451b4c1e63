"""The result of splitting: the side of every row."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from datamodules.core.index import RowIndex
from datamodules.core.sides import NOWHERE, PREDICT, SIDES, SPLITS, TEST
from datamodules.core.source import Source
from datamodules.core.splitting.remembered import RememberedSplit, remembered_sides


@dataclass(frozen=True, eq=False)
class Split:
    """The side of every row of a source. It never changes, and the arrays that it keeps cannot be written to."""

    index: RowIndex
    sides: np.ndarray
    """The side of each run."""
    sides_before_folds: np.ndarray
    """The side of each run as a split file lists it."""
    checkpoint: RememberedSplit | None = None
    """The stored sides that this split followed."""
    notes: tuple[str, ...] = ()
    """What the user should be told about how the split came about."""
    selected: np.ndarray | None = None
    """For each row, whether `Source.select` chose it."""
    predict_only: np.ndarray | None = None
    """For each row that was not selected, whether a plain path still predicts it."""
    in_no_split: np.ndarray | None = None
    """For each row, whether it is of no split, although its run has a side."""
    _rows: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.sides.flags.writeable = self.sides_before_folds.flags.writeable = False

    @property
    def source(self) -> Source:
        return self.index.source

    @property
    def group_name(self) -> str:
        return self.index.group_name

    @property
    def lengths(self) -> np.ndarray | None:
        """The length of each row, if the source declares them."""
        return self.index.lengths

    @cached_property
    def remembered(self) -> RememberedSplit:
        """What the next checkpoint stores: the sides of these groups, and of those that are absent for now."""
        return RememberedSplit.of(self.index, self.sides).joined(self.checkpoint)

    @cached_property
    def selected_sides(self) -> np.ndarray:
        """The side of each run, or `NOWHERE` if none of its rows was selected."""
        return np.where(self._selected_runs, self.sides, NOWHERE).astype(np.uint8)

    @cached_property
    def _selected_runs(self) -> np.ndarray:
        if self.selected is None or self.source.rows_span_groups:
            return np.ones(len(self.sides), bool)
        selected_before = np.concatenate([[0], np.cumsum(self.selected)])
        return np.diff(selected_before[self.index.first_rows]) > 0

    def _is_every_row(self, name: str) -> bool:
        return name == "predict" and not self.index.has_given_splits

    def _runs(self, name: str) -> np.ndarray:
        """Which runs are in a split. Predict is every run of a plain path, else the given predict split, else test."""
        side = SPLITS.index(name)
        if self._is_every_row(name):
            runs = self._selected_runs.copy()
            if self.predict_only is not None:
                runs[self.index.runs_of(np.flatnonzero(self.predict_only))] = True
            return runs
        return self.selected_sides == (TEST if side == PREDICT and PREDICT not in self.sides else side)

    def rows(self, name: str) -> np.ndarray:
        """The split's row numbers, ascending, in the narrowest of int32 and int64."""
        if name not in self._rows:
            chosen = self.index.for_each_row(self._runs(name))
            if self.selected is not None:
                chosen = chosen & self.selected
            if self.predict_only is not None and self._is_every_row(name):
                chosen = chosen | self.predict_only
            if self.index.usable is not None:
                chosen = chosen & self.index.usable
            rows = np.arange(len(chosen), dtype=np.int32 if len(chosen) < 2**31 else np.int64)[chosen]
            rows.flags.writeable = False
            self._rows[name] = rows
        return self._rows[name]

    def groups(self, name: str) -> np.ndarray:
        """The split's distinct group keys, ascending."""
        return self.index.keys[self.index.groups_in(self._runs(name))]

    def identities(self, name: str) -> np.ndarray:
        """For each of `groups(name)`, the part of its key that survives a rename. Compare two sources by these."""
        return self.index.identities[self.index.groups_in(self._runs(name))]

    def without(self, name: str, identities: Any) -> "Split":
        """This split with the groups of these identities left out of the side `name`."""
        dropped = np.isin(self.index.identities, identities)[self.index.group_of_run]
        return replace(self, sides=np.where(dropped & (self.sides == SPLITS.index(name)), NOWHERE, self.sides))

    def splits_of(self, rows: Any) -> list[str]:
        """The name of the split that each of `rows` is in, or "none" for a row that was left out."""
        rows, names = np.asarray(rows, np.int64), (*SPLITS, "none")
        sides = self.sides[self.index.runs_of(rows)]
        if self.in_no_split is not None:
            sides = np.where(self.in_no_split[rows], NOWHERE, sides)
        return [names[side] for side in sides.tolist()]

    def splits_in_training(self, rows: Any) -> list[str]:
        """`splits_of`, but "new" for a group that the checkpoint does not know, unless its split was given."""
        names = self.splits_of(rows)
        if self.checkpoint is None or self.index.has_given_splits:
            return names
        new = self._new_runs[self.index.runs_of(np.asarray(rows, np.int64))]
        return ["new" if is_new and name != "none" else name for name, is_new in zip(names, new, strict=True)]

    @cached_property
    def _new_runs(self) -> np.ndarray:
        assert self.checkpoint is not None
        return (remembered_sides(self.index, self.checkpoint) == NOWHERE)[self.index.group_of_run]

    def strata_of(self, rows: Any) -> np.ndarray | None:
        """The stratum of each of `rows` as a number from 0, or None if there are no strata."""
        strata, rows = self.index.strata, np.asarray(rows, np.int64)
        if strata is None:
            return None
        return strata.numbers[rows if strata.per_row else self.index.runs_of(rows)]

    def fingerprint(self) -> str:
        """Equal for two people when they have the same groups on the same sides, under any names and in any order."""
        return _digest(*(np.sort(self.index.hashes[self.index.groups_in(self._runs(side))]) for side in SIDES))

    def row_fingerprint(self) -> str:
        """Equal for two processes when each row number has the same group, side, stratum and length in both."""
        index = self.index
        strata = None if index.strata is None else index.strata.numbers
        optional = (index.run_lengths, index.usable, index.lengths, strata, self.selected)
        parts = (np.empty(0) if part is None else part for part in optional)
        return _digest(index.hashes[index.group_of_run], self.sides, *parts)


def _digest(*arrays: np.ndarray) -> str:
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(len(array).to_bytes(8, "little"))
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
