"""The row index: what a `Source` declares about its rows, checked once and put in one form."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from datamodules.core.errors import DataError
from datamodules.core.keys import MissingKey, as_keys, hash_keys
from datamodules.core.sides import NOWHERE, SPLITS, VAL
from datamodules.core.source import Source, offsets_of
from datamodules.core.storage.paths import Input


class Strata(NamedTuple):
    """Strata, numbered from 0 in the order of their labels."""

    numbers: np.ndarray
    """The stratum of each row if `per_row`, and otherwise of each run."""
    per_row: bool
    total: int


class Membership(NamedTuple):
    """Pairs of a group and a stratum that it has rows of, sorted by group. A group with mixed labels has several."""

    groups: np.ndarray
    strata: np.ndarray


@dataclass(frozen=True, eq=False)
class RowIndex:
    """The rows of an opened source, in runs of consecutive rows that belong to one group. Made by `index_rows`."""

    source: Source
    inputs: Sequence[Input]
    row_count: int
    keys: np.ndarray
    """The distinct group keys, ascending. A group's number is its place here."""
    identities: np.ndarray
    """For each group, the part of its key that survives a rename."""
    group_of_run: np.ndarray
    run_lengths: np.ndarray | None
    origins: np.ndarray
    given_sides: np.ndarray
    """For each run, the split that the user gave its input for, or `NOWHERE`."""
    stated_sides: np.ndarray
    """For each run, the side that the format's own files put it on, or `NOWHERE`."""
    has_own_val: np.ndarray
    """For each run, whether the files that it belongs with state a val."""
    former_keys: np.ndarray | None
    strata: Strata | None
    usable: np.ndarray | None
    lengths: np.ndarray | None

    @property
    def group_name(self) -> str:
        return self.source.group_name

    @property
    def has_given_splits(self) -> bool:
        return any(item.split is not None for item in self.inputs)

    @cached_property
    def hashes(self) -> np.ndarray:
        """A 64-bit hash of each group's identity."""
        return hash_keys(self.identities)

    @cached_property
    def membership(self) -> Membership | None:
        if self.strata is None:
            return None
        groups = self.for_each_row(self.group_of_run) if self.strata.per_row else self.group_of_run
        pairs = np.sort(groups.astype(np.int64) * self.strata.total + self.strata.numbers)
        distinct = pairs[np.diff(pairs, prepend=-1) != 0]
        return Membership(*np.divmod(distinct, self.strata.total))

    @cached_property
    def first_rows(self) -> np.ndarray:
        """The row at which each run starts, followed by the number of rows."""
        return np.arange(self.row_count + 1) if self.run_lengths is None else offsets_of(self.run_lengths)

    def for_each_row(self, values: np.ndarray) -> np.ndarray:
        """Repeats the value of each run for all its rows."""
        return values if self.run_lengths is None else np.repeat(values, self.run_lengths)

    def runs_of(self, rows: np.ndarray) -> np.ndarray:
        """The run that each of `rows` lies in."""
        return rows if self.run_lengths is None else np.searchsorted(self.first_rows, rows, "right") - 1

    def groups_in(self, runs: np.ndarray) -> np.ndarray:
        """Given a mask over runs: for each group, whether any of those runs belongs to it."""
        present = np.zeros(len(self.keys), bool)
        present[self.group_of_run[runs]] = True
        return present

    def examples(self, runs: np.ndarray) -> str:
        """For a message: a few of the groups in a mask over runs, and the inputs in which the first of them lies."""
        groups = np.flatnonzero(self.groups_in(runs))
        labels = ", ".join(self.source.label(key) for key in self.keys[groups[:3]].tolist())
        text = f"such as {self.group_name} {labels}"
        if not self.inputs:
            return text
        origins = np.unique(self.origins[runs & (self.group_of_run == groups[0])])[:4]
        return f"{text} (the first is in {' and '.join(str(self.inputs[origin].path) for origin in origins)})"


def name_inputs(inputs: Sequence[Input]) -> str:
    """The start of a message about all the inputs."""
    more = f" and {len(inputs) - 1:,} more" if len(inputs) > 1 else ""
    return f"{inputs[0].path}{more}: " if inputs else ""


def index_rows(source: Source, inputs: Sequence[Input], strata: Any = None) -> RowIndex:
    """Checks everything that `source` declares. `strata` are the user's labels, one a row, and replace the source's."""
    name = type(source).__name__
    if getattr(source, "groups", None) is None:
        raise TypeError(f"{name} must set `groups`, the group key of each row.")
    runs = len(source.groups)
    if not runs:
        raise DataError(f"{name_inputs(inputs)}holds no rows.")
    run_lengths = _integers(f"{name}.run_lengths", source.run_lengths, runs, "runs")
    rows = runs if run_lengths is None else int(run_lengths.sum())
    unit = "rows" if run_lengths is None else "runs"

    origins = _integers(f"{name}.origins", source.origins, runs, unit, below=max(len(inputs), 1))
    side_of_input = [NOWHERE if item.split is None else SPLITS.index(item.split) for item in inputs] or [NOWHERE]
    if origins is None and len(set(side_of_input)) > 1:
        raise TypeError(f"{name} must set `origins` to take given splits.")
    origins = np.zeros(runs, np.uint8) if origins is None else origins
    stated = _integers(f"{name}.stated_sides", source.stated_sides, runs, unit, below=NOWHERE + 1)
    stated = np.full(runs, NOWHERE, np.uint8) if stated is None else stated.astype(np.uint8)
    has_own_val = checked_mask(f"{name}.has_own_val", source.has_own_val, runs, unit)

    try:
        run_keys = as_keys(f"{name}.groups", source.groups)
    except MissingKey as missing:
        row = missing.place if run_lengths is None else int(run_lengths[: missing.place].sum())
        known = inputs and (source.origins is not None or len(inputs) == 1)
        where = f"{inputs[origins[missing.place]].path}: " if known else name_inputs(inputs)
        more = f", nor have {missing.count - 1:,} more" if missing.count > 1 else ""
        raise DataError(
            f"{where}row {row:,} has no {source.group_name} key (it is {missing.value}){more}. Without a key, a leak "
            "cannot be ruled out: give every row one."
        ) from None
    keys, identities, group_of_run = _number_groups(source, run_keys)

    if strata is not None:
        numbered = _number_strata(_one_each("strata", strata, rows, "rows"), per_row=True)
    elif source.strata is not None:
        numbered = _number_strata(_one_each(f"{name}.strata", source.strata, runs, unit), per_row=False)
    else:
        numbered = None
    return RowIndex(
        source=source,
        inputs=tuple(inputs),
        row_count=rows,
        keys=keys,
        identities=identities,
        group_of_run=group_of_run,
        run_lengths=run_lengths,
        origins=origins,
        given_sides=np.array(side_of_input, np.uint8)[origins],
        stated_sides=stated,
        has_own_val=np.isin(origins, origins[stated == VAL]) if has_own_val is None else has_own_val,
        former_keys=_former_keys(source, run_keys, unit),
        strata=numbered,
        usable=checked_mask(f"{name}.usable", source.usable, rows),
        lengths=_lengths(f"{name}.lengths", source.lengths, rows),
    )


def identities_of(source: Source, keys: np.ndarray) -> np.ndarray:
    """The part of each key that survives a rename. That is the whole key, unless the source says otherwise."""
    identities = source.identify(keys)
    if identities is None:
        return keys
    name = f"The result of {type(source).__name__}.identify"
    return as_keys(name, _one_each(name, identities, len(keys), "keys"))


def checked_mask(name: str, values: Any, count: int, unit: str = "rows") -> np.ndarray | None:
    """Checks an optional array that says yes or no for each row or run."""
    if values is None:
        return None
    mask = _one_each(name, values, count, unit)
    if mask.dtype != bool and not np.isin(mask, (0, 1)).all():
        raise DataError(f"{name} must hold only True and False.")
    return mask.astype(bool, copy=False)


def _one_each(name: str, values: Any, count: int, unit: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise DataError(f"{name} must hold one value for each of {count:,} {unit}, not lists of values.") from None
    if array.shape != (count,):
        raise DataError(f"{name} must hold one value for each of {count:,} {unit}, and has shape {array.shape}.")
    return array


def _integers(name: str, values: Any, count: int, unit: str, below: int = 2**63) -> np.ndarray | None:
    if values is None:
        return None
    array = _one_each(name, values, count, unit)
    if array.dtype.kind not in "iu":
        raise DataError(f"{name} must hold integers, not {array.dtype}.")
    for extreme in (int(array.min()), int(array.max())):
        if not 0 <= extreme < below:
            valid = "0 or more" if below == 2**63 else f"0 to {below - 1}"
            raise DataError(f"{name} holds {extreme} (valid: {valid}).")
    return array.astype(np.int64) if array.dtype == np.uint64 else array


def _lengths(name: str, values: Any, rows: int) -> np.ndarray | None:
    if values is None:
        return None
    lengths = _one_each(name, values, rows, "rows")
    if lengths.dtype.kind not in "iuf" or not (lengths >= 0).all():
        raise DataError(f"{name} must hold numbers that are 0 or more.")
    return lengths


def _former_keys(source: Source, run_keys: np.ndarray, unit: str) -> np.ndarray | None:
    if source.former_groups is None:
        return None
    name = f"{type(source).__name__}.former_groups"
    former = as_keys(name, _one_each(name, source.former_groups, len(run_keys), unit))
    if former.dtype.kind != run_keys.dtype.kind:
        raise DataError(f"{name} and `groups` must both hold integers or both hold strings.")
    return former


def _number_groups(source: Source, run_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct keys, their identities, and each run's group. Keys of one identity join under the first of them."""
    keys, group_of_run = np.unique(run_keys, return_inverse=True)
    identities = identities_of(source, keys)
    if identities is keys:
        return keys, keys, group_of_run
    _, first, identity_of_key = np.unique(identities, return_index=True, return_inverse=True)
    kept, group_of_key = np.unique(first[identity_of_key], return_inverse=True)
    return keys[kept], identities[kept], group_of_key[group_of_run]


def _number_strata(labels: np.ndarray, per_row: bool) -> Strata:
    try:
        distinct, numbers = np.unique(labels, return_inverse=True)
        comparable = labels.dtype != object or all(label == label for label in distinct)
    except TypeError:
        comparable = False
    if not comparable:  # Labels of several types, or missing ones, cannot be sorted as they are.
        distinct, numbers = np.unique([str(label) for label in labels], return_inverse=True)
    return Strata(numbers, per_row, len(distinct))
