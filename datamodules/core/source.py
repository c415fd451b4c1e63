"""What the core needs to know about a format."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from datamodules.core.context import Context

Batch = dict[str, Any]
Part = tuple[Batch, Context]
"""A batch at any stage of its making, with its context."""
Hook = Callable[[Batch, Context], Batch]


class Source:
    """Validated rows, the group of each, and a collator that reads many rows at once.

    A subclass sets `groups` and defines `read`. All else is optional. Rows are described in runs: a
    run is one row unless `run_lengths` says more, which keeps a large source's index small.
    """

    groups: np.ndarray
    """The group key of each run: integers or strings that do not change when data is added or moved."""
    group_name = "group"
    """What a key stands for. Stored splits apply only to a source with the same name."""
    former_groups: np.ndarray | None = None
    """For each run, its key in earlier releases, if that differs. Stored splits are then found under either key.

    A group that was trained on under any of its former keys stays in train.
    """
    stores_former_groups = False
    """Whether stored splits list those keys too, so that a group is known again by any one of its runs."""
    origins: np.ndarray | None = None
    """For each run, the number of the input it came from. Needed for given splits."""
    run_lengths: np.ndarray | None = None
    """The number of consecutive rows in each run."""
    strata: np.ndarray | None = None
    """A label for each run. Every stratum with enough groups is present in every split."""
    stated_sides: np.ndarray | None = None
    """For each run, the side that the format's own files put it on (`core.sides`), or `NOWHERE` if they do not say."""
    has_own_val: np.ndarray | None = None
    """For each run, whether its files supply a val, so that none is cut from it. By default: whether its input does."""
    usable: np.ndarray | None = None
    """For each row, whether to load it. Unusable rows keep their number and do not move the split."""
    predict_only: np.ndarray | None = None
    """For each row that `select` leaves out, whether a plain path still predicts it. `select` sets it."""
    in_no_split: np.ndarray | None = None
    """For each row, whether it is of no split, although its run has a side. `select` sets it."""
    lengths: np.ndarray | None = None
    """For each row, its length. If set, training batches hold rows of similar length."""
    rows_span_groups = False
    """Whether a row also reads other groups of its side, as a clip of frames does.

    A group then counts as part of its split even if `select` loads none of its own rows.
    """
    rows_per_read = 0
    """The most rows to `read` in one call, before cutting them into batches. 0 means one batch.

    This spreads the fixed cost of a call over several batches. It needs lists, or arrays with one entry a row.
    `prepare` and `finish` may be given those rows together too, so a row's values must not depend on its neighbours.
    """
    finish_on_demand: tuple[str, ...] = ()
    """The keys that `finish` needs. If any are named, threads only read and prepare, and the training loop finishes.

    This suits a `finish` that is fast but makes a large output, which would leave the processor's cache as it waited.
    It may be given these keys alone. The batch is then what it returns, and the keys that it was not given.
    """
    rows_per_finish = 0
    """How many rows such a `finish` is given in one call, though never less than a batch."""
    read_steps: Callable[[Context, list[int]], Iterator[Batch]] | None = None
    """An optional method for batches that cannot be cut from one array, such as padded ones.

    It is given the context of up to `rows_per_read` rows and the size of each batch among them. It yields the batches
    as tensors, with `index` first. Once loaded they must need no `finish`, unless `context.will_move`.
    """
    rows_per_load = 0
    """How many rows to give `load` in one call, though never less than a batch. 0 means that it is never called."""
    cheap_reads = False
    """Whether a read costs less than handing it to a thread, so that none is started by default."""

    def read(self, rows: np.ndarray, context: Context) -> Batch:
        """The compact batch for `rows`, which may be empty: new arrays or tensors, by name.

        Runs on several threads at once. Anything random must come from `context`.
        """
        raise NotImplementedError

    def load(self, outlines: list[Part]) -> list[Batch]:
        """Adds the bulky values, such as pictures, to the outlines of consecutive batches, and returns those batches.

        An outline is a batch as `read` or `read_steps` gives it. A source that sets `rows_per_load` keeps those to
        quick arithmetic, which the training loop's own thread does for many batches at once. The reading threads then
        only load and finish, and so seldom wait for the interpreter's lock.
        """
        raise NotImplementedError

    def prepare(self, batch: Batch, context: Context) -> Batch:
        """A first part of the built-in hook, for cheap steps that are best done on many rows at once."""
        return batch

    def finish(self, batch: Batch, context: Context) -> Batch:
        """The built-in hook: from the compact batch, as tensors on any device, to the model's input."""
        return batch

    def identify(self, keys: np.ndarray) -> np.ndarray | None:
        """For keys that a rename changes: the part of each that stays, by which a stored split knows it again."""
        return None

    def shares_keys_with(self, other: "Source") -> bool:
        """Whether a key means the same group here as in another source, so that a mix of the two can leak."""
        return self.group_name == other.group_name

    def label(self, key: Any) -> str:
        """How a message shows a group. A source whose keys are hashes returns what they stand for."""
        return repr(key)

    def select(self, sides: np.ndarray) -> np.ndarray | None:
        """Given the side of each run, whether to load each row. None loads them all.

        This is for choices that must not move the split, such as a few tasks of many. It is called after each
        split, so again when a checkpoint brings its own, and before `fit`.
        """
        return None

    def check_files(self) -> None:
        """Raises a `DataError` if a file has changed since it was opened. Each pass over a loader starts with this."""

    def fill_cache(self) -> None:
        """Does ahead of a job the work that the first epoch would cache. `datamodules cache build` calls it."""

    def by_row(self) -> "Source":
        """This source in a layout whose values all have one entry a row, as a `Dataset` needs."""
        return self

    def fit(self, rows: np.ndarray, stored: dict[str, Any] | None) -> dict[str, Any]:
        """Adopts `stored` statistics from a checkpoint, or else fits them on the training `rows`.

        Returns what the next checkpoint should store, as plain numbers, strings and lists.
        """
        return {}

    def describe(self, rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Facts for `inspect` to print, given the rows of each split."""
        return {}

    def scan(self) -> None:
        """Checks that are too slow for every `setup()`. `inspect` runs them."""


def with_first(batch: Batch, values: Batch) -> Batch:
    """`batch` with `values` added after its `index`, so that the main keys come first when it is printed."""
    return {"index": batch["index"], **values, **batch} if "index" in batch else values | batch


def expand_runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges `start, start + 1, ...` of the given lengths, end to end."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def offsets_of(lengths: Any) -> np.ndarray:
    """Where each of the runs of these lengths starts, followed by where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def slices_of(lengths: list[int]) -> list[slice]:
    """The slice that each of the runs of these lengths takes."""
    return list(starmap(slice, pairwise(accumulate(lengths, initial=0))))


def spread(values: Any) -> dict[str, float]:
    """Least, median and greatest, for `describe`."""
    return {"min": np.min(values).item(), "median": np.median(values).item(), "max": np.max(values).item()}
