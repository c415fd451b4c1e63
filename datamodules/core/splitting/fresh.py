"""The split of data that has no history: given and stated sides are kept, and the rules place the other groups."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from datamodules.core.errors import Problems
from datamodules.core.index import Membership, RowIndex, name_inputs
from datamodules.core.sides import NOWHERE, SIDES, TEST, TRAIN, VAL
from datamodules.core.splitting.hashing import draw, hashed_folds, hashed_sides
from datamodules.core.splitting.permutation import main_strata, permuted_folds, permuted_sides
from datamodules.core.splitting.repair import fill_empty_places
from datamodules.core.splitting.rules import SplitRules, TooFewGroups


class Placement(NamedTuple):
    """The sides at one stage of making a split."""

    sides: np.ndarray
    """The side of each run."""
    by_rules: np.ndarray
    """For each run, whether the rules chose its side, and not the user or a file."""
    repaired: np.ndarray
    """For each run, whether it was moved to fill an empty split or fold."""
    notes: tuple[str, ...] = ()
    """What the user should be told."""


def fresh_sides(index: RowIndex, rules: SplitRules, allow_empty: bool) -> Placement:
    """The side of each run, before any k-fold."""
    sides = _declared_sides(index)
    undeclared = sides == NOWHERE
    sides, notes = _resolve_overlaps(index, sides, rules.on_overlap)

    # A run that declares nothing stays with the runs of its group that do, or else the rules place it.
    declared = np.full(len(index.keys), -1, np.int8)
    if not undeclared.all():
        np.maximum.at(declared, index.group_of_run[sides <= TEST], sides[sides <= TEST].astype(np.int8))
    follows = undeclared & (declared[index.group_of_run] >= 0)
    sides[follows] = declared[index.group_of_run[follows]]
    free = undeclared & ~follows

    train, val, _ = rules.fractions
    cut = _cut_for_val(index, sides, follows) if val > 0 and rules.folds is None else np.zeros(len(sides), bool)
    pools = [(free, rules.fractions)] if free.any() else []
    if cut.any():
        pools.append((cut, (train / (train + val), val / (train + val), 0)))
    for runs, fractions in pools:
        groups = index.groups_in(runs)
        if rules.method == "hash":
            chosen = hashed_sides(index.hashes[groups], fractions, rules.seed)
        else:
            chosen = permuted_sides(int(groups.sum()), fractions, rules.seed, main_strata(index, runs))
        sides[runs] = _for_runs(index, runs, chosen)
    unrepaired = sides.copy()
    for runs, fractions in pools:
        sides[runs] = _fill_sides(index, rules, sides, runs, fractions, allow_empty)
    return Placement(sides, free | cut, sides != unrepaired, notes)


def folded(index: RowIndex, rules: SplitRules, placement: Placement, allow_empty: bool) -> Placement:
    """Divides train and val again as one fold of a grouped k-fold, if the rules ask for it.

    Over all folds, each group is val exactly once. A group that its files state as val is val in every fold.
    """
    if rules.folds is None:
        return placement
    stated_val = index.groups_in((index.stated_sides == VAL) & (placement.sides == VAL))
    runs = (placement.sides <= VAL) & ~stated_val[index.group_of_run]
    groups = index.groups_in(runs)
    count = int(groups.sum())
    if not count:
        return placement
    if count < rules.folds and not allow_empty:
        raise _too_few(index, f"{count} group(s) in train and val cannot fill {rules.folds} folds. Pass fewer folds.")
    if rules.method == "hash":
        drawn = hashed_folds(index.hashes[groups], rules.folds, rules.seed)
    else:
        drawn = permuted_folds(count, rules.folds, rules.seed, main_strata(index, runs))
    folds = _repair(index, rules, groups, drawn, np.ones(rules.folds, bool), [], train=None)

    sides, repaired = placement.sides.copy(), placement.repaired.copy()
    sides[runs] = _for_runs(index, runs, np.where(folds == rules.fold, VAL, TRAIN))
    repaired[runs] = _for_runs(index, runs, (folds == rules.fold) != (drawn == rules.fold))
    return Placement(sides, placement.by_rules | runs, repaired, placement.notes)


def shared_groups(index: RowIndex, sides: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
    """For each pair of sides, which groups are on both."""
    present = [index.groups_in(sides == side) for side in (TRAIN, VAL, TEST)]
    return {(a, b): present[a] & present[b] for a, b in combinations((TRAIN, VAL, TEST), 2)}


def _declared_sides(index: RowIndex) -> np.ndarray:
    """The user's word stands over the files', except that what the files hold out is never trained on."""
    files_decide = (index.given_sides == NOWHERE) | ((index.given_sides == TRAIN) & (index.stated_sides != NOWHERE))
    return np.where(files_decide, index.stated_sides, index.given_sides)


def _resolve_overlaps(index: RowIndex, declared: np.ndarray, on_overlap: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Applies `on_overlap` to the groups that are declared on two sides."""
    sides, notes = declared.copy(), []
    with Problems() as problems:
        for (earlier, later), shared in shared_groups(index, declared).items():
            if not shared.any() or on_overlap == "keep":
                continue
            fact = f"{SIDES[earlier]} and {SIDES[later]} share {shared.sum():,} group(s)"
            runs = shared[index.group_of_run] & np.isin(declared, (earlier, later))
            if on_overlap == "error":
                problems.add(
                    f"{fact}, {index.examples(runs)}. Pass on_overlap='drop' to leave them out of {SIDES[earlier]}, "
                    "or 'keep' to accept the leak."
                )
            else:
                sides[runs & (declared == earlier)] = NOWHERE
                notes.append(f"{fact}; they are left out of {SIDES[earlier]}.")
    return sides, tuple(notes)


def _cut_for_val(index: RowIndex, sides: np.ndarray, follows: np.ndarray) -> np.ndarray:
    """The train runs that val is cut from: those for which neither the user nor their own files supply a val."""
    if any(item.split == "val" for item in index.inputs):
        return np.zeros(len(sides), bool)
    settled = index.groups_in((sides <= VAL) & index.has_own_val & ~follows)
    return (sides == TRAIN) & ~settled[index.group_of_run]


def _fill_sides(
    index: RowIndex,
    rules: SplitRules,
    sides: np.ndarray,
    runs: np.ndarray,
    fractions: Sequence[float],
    allow_empty: bool,
) -> np.ndarray:
    """The sides of `runs`, after moving some of their groups to wanted sides that would be empty."""
    groups = index.groups_in(runs)
    wanted = np.array([share > 0 for share in fractions])
    others = [index.groups_in(~runs & (sides == side)) for side in (TRAIN, VAL, TEST)]
    unfilled = [SIDES[side] for side in (TRAIN, VAL, TEST) if wanted[side] and not others[side].any()]
    count = int(groups.sum())
    if count < len(unfilled) and not allow_empty:
        remedy = "(1, 0, 0)" if count < 2 else "(0.5, 0.5, 0)"
        is_given = (index.given_sides[runs] == TRAIN).all()
        other_way = 'add a "val" to path' if is_given else 'give the splits yourself, as in path={"test": ...}'
        raise _too_few(
            index,
            f"{count} group(s) cannot fill {', '.join(unfilled)}. Add data, pass fractions={remedy}, or {other_way}.",
        )
    side_of_group = np.empty(len(index.keys), np.uint8)
    side_of_group[index.group_of_run[runs]] = sides[runs]
    return _for_runs(index, runs, _repair(index, rules, groups, side_of_group[groups], wanted, others, train=TRAIN))


def _repair(
    index: RowIndex,
    rules: SplitRules,
    groups: np.ndarray,
    places: np.ndarray,
    wanted: np.ndarray,
    others: Sequence[np.ndarray],
    train: int | None,
) -> np.ndarray:
    """Fills the wanted places in each stratum, and then in the whole.

    `groups` is a mask of those that may move, and `places` is where they are. `others` holds, for each place, a mask
    of the groups that are there and may not move.
    """
    ranks = draw(index.hashes[groups], rules.seed, "repair")
    # A permutation over a source's own strata is pinned, and has one stratum for each group.
    if index.strata and index.membership and (rules.method == "hash" or index.strata.per_row):
        members, strata = index.membership
        needs = np.tile(wanted, (index.strata.total, 1))
        for place, present in enumerate(others):
            needs[strata[present[members]], place] = False
        movable = groups[members]
        renumbered = (np.cumsum(groups) - 1)[members[movable]]
        places = fill_empty_places(places, ranks, Membership(renumbered, strata[movable]), needs, train)
    needs = wanted.copy()
    for place, present in enumerate(others):
        needs[place] &= not present.any()
    whole = Membership(np.arange(len(places)), np.zeros(len(places), np.int64))
    return fill_empty_places(places, ranks, whole, needs[None], train)


def _for_runs(index: RowIndex, runs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """From a value for each group that has any of `runs`, to a value for each of those runs."""
    return values[(np.cumsum(index.groups_in(runs)) - 1)[index.group_of_run[runs]]]


def _too_few(index: RowIndex, cause: str) -> TooFewGroups:
    known_by_content = index.identities is not index.keys
    copies = " (copies count as one)" if known_by_content and len(index.keys) < len(index.group_of_run) else ""
    return TooFewGroups(f"{name_inputs(index.inputs)}split by {index.group_name}{copies}, {cause}")
