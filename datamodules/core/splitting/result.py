"""Splits an opened source: the pure `make_split`, with the split file, the source's selection and the log around it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from datamodules.core.errors import log, printable
from datamodules.core.index import RowIndex, checked_mask, index_rows
from datamodules.core.source import Source
from datamodules.core.splitting.assignment import make_split
from datamodules.core.splitting.remembered import RememberedSplit
from datamodules.core.splitting.rules import SplitRules
from datamodules.core.splitting.split import Split
from datamodules.core.splitting.split_file import SplitFile
from datamodules.core.storage.paths import Input

__all__ = ["Split", "split_index", "split_source"]


def split_source(
    source: Source,
    inputs: Sequence[Input],
    rules: SplitRules,
    remembered: RememberedSplit | None = None,
    split_file: SplitFile | None = None,
    strata: Any = None,
    allow_empty: bool = False,
) -> Split:
    """Checks an opened source, and splits it by the rules, the split file and the sides that a checkpoint remembers.

    `strata` are the user's labels, one a row. `allow_empty` accepts data with too few groups to fill the splits.
    """
    return split_index(index_rows(source, inputs, strata), rules, remembered, split_file, allow_empty)


def split_index(
    index: RowIndex,
    rules: SplitRules,
    remembered: RememberedSplit | None = None,
    split_file: SplitFile | None = None,
    allow_empty: bool = False,
) -> Split:
    """`split_source` for a source that was checked before, as when a checkpoint arrives after set-up."""
    if split_file is None:
        split = make_split(index, rules, remembered, None, allow_empty)
    else:
        split = split_file.follow(lambda listed: make_split(index, rules, remembered, listed, allow_empty))
    for note in split.notes:
        log.warning("%s", printable(note))
    source, name = index.source, type(index.source).__name__
    selected = checked_mask(f"The result of {name}.select", source.select(split.sides), index.row_count)
    predict_only = checked_mask(f"{name}.predict_only", source.predict_only, index.row_count)
    in_no_split = checked_mask(f"{name}.in_no_split", source.in_no_split, index.row_count)
    return replace(split, selected=selected, predict_only=predict_only, in_no_split=in_no_split)
