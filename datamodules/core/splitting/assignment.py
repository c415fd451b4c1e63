"""The split, as one pure function of the row index, the rules and the remembered sides."""

import numpy as np

from datamodules.core.errors import DataError
from datamodules.core.index import RowIndex, identities_of
from datamodules.core.sides import NOWHERE, PREDICT, SIDES, TEST, TRAIN, VAL
from datamodules.core.splitting.fresh import Placement, folded, fresh_sides
from datamodules.core.splitting.remembered import RememberedSplit, remembered_sides
from datamodules.core.splitting.rules import SplitRules
from datamodules.core.splitting.split import Split


def make_split(
    index: RowIndex,
    rules: SplitRules,
    checkpoint: RememberedSplit | None = None,
    listed: RememberedSplit | None = None,
    allow_empty: bool = False,
) -> Split:
    """Gives every run a side. It reads no file, logs nothing and changes none of its arguments.

    Args:
        index: The rows and their groups.
        rules: How groups with no side of their own are placed.
        checkpoint: The sides that a checkpoint remembers. They have the last word.
        listed: The sides that a split file lists. They hold before any k-fold, so one file serves every fold.
        allow_empty: Whether to accept data with too few groups to fill the splits, as predicting can.
    """
    if listed is not None and not listed.fits(index.group_name, index.keys):
        raise DataError(f"{listed.origin}: {_mismatch(listed, index)}. Pass another split_file.")
    before_folds = _restored(index, rules, fresh_sides(index, rules, allow_empty), listed)
    placement = folded(index, rules, before_folds, allow_empty)
    if checkpoint is not None and not checkpoint.fits(index.group_name, index.keys):
        if rules.on_overlap != "keep" and (placement.sides < PREDICT).any():
            raise DataError(
                f"{checkpoint.origin} {_mismatch(checkpoint, index)}, so a leak cannot be ruled out. Group them the "
                "same way, or pass on_overlap='keep' to forget the stored split."
            )
        checkpoint = None
    placement = _restored(index, rules, placement, checkpoint)
    notes = placement.notes
    if placement.repaired.any():
        notes += (
            f"{index.groups_in(placement.repaired).sum():,} group(s) were moved so that no split or fold is empty, in "
            f"the whole or in a stratum, {index.examples(placement.repaired)}. Other data can move them again, "
            f"unless a checkpoint{' or a split_file' * (rules.folds is None)} holds them.",
        )
    return Split(index, placement.sides, before_folds.sides, checkpoint, notes)


def _mismatch(stored: RememberedSplit, index: RowIndex) -> str:
    """Why the stored keys do not mean the same as those of the data."""
    if stored.group_name != index.group_name:
        return f"lists groups by {stored.group_name}, and this run groups rows by {index.group_name}"
    return f"has keys such as {stored.keys[0].item()!r}, and this run of another type, such as {index.keys[0].item()!r}"


def _count_absent(index: RowIndex, stored: RememberedSplit, known: np.ndarray) -> int:
    """How many stored keys stand for nothing in the data. `known` is the stored side of each group."""
    if index.former_keys is None or not index.source.stores_former_groups:
        return max(0, len(stored.keys) - int((known != NOWHERE).sum()))
    present = np.concatenate([index.identities, identities_of(index.source, index.former_keys)])
    return int((~np.isin(identities_of(index.source, stored.keys), present)).sum())


def _restored(index: RowIndex, rules: SplitRules, placement: Placement, stored: RememberedSplit | None) -> Placement:
    """Puts known groups back on their side, and applies `on_overlap` to trained ones that are declared held out."""
    if stored is None:
        return placement
    known = remembered_sides(index, stored)
    was = known[index.group_of_run]
    guarded = rules.on_overlap != "keep"
    movable = placement.by_rules | ((placement.sides == TRAIN) & guarded)
    moved_back = movable & (was != NOWHERE) & (was != placement.sides)
    sides = np.where(moved_back, was, placement.sides)

    leaks = (was == TRAIN) & ((sides == VAL) | (sides == TEST)) & guarded
    leaked = int(index.groups_in(leaks).sum())
    if leaked and rules.on_overlap == "error":
        names = " and ".join(SIDES[side] for side in np.unique(sides[leaks]))
        raise DataError(
            f"{names}: {leaked:,} group(s) were in train according to {stored.origin}, {index.examples(leaks)}. "
            "Pass on_overlap='drop' to leave them out, or 'keep' to accept the leak."
        )
    sides[leaks] = NOWHERE

    changes = {
        "new": int(((known == NOWHERE) & index.groups_in(sides < PREDICT)).sum()),
        "no longer in the data": _count_absent(index, stored, known),
        "kept on their stored side against a fresh split": int(index.groups_in(moved_back).sum()),
        "left out of val and test because they were trained on": leaked,
    }
    notes = placement.notes
    if any(changes.values()):
        counts = ", ".join(f"{count:,} {what}" for what, count in changes.items() if count)
        notes += (f"Groups compared with the split in {stored.origin}: {counts}.",)
    return Placement(sides, placement.by_rules, placement.repaired & (was == NOWHERE), notes)
