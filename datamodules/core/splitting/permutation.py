"""`split_method="permutation"`: shuffles the sorted groups and cuts them into exact shares.

This is drop7-bench's split. Its results are pinned, because people evaluate old weights with it.
"""

from collections.abc import Sequence

import numpy as np

from datamodules.core.index import RowIndex


def permuted_sides(count: int, fractions: Sequence[float], seed: int, strata: np.ndarray | None = None) -> np.ndarray:
    """The side of each of `count` groups, which the caller has sorted by key.

    A side with a share of 0 gets no group. Any other gets at least one, if there are enough. Each stratum with enough
    groups is split by itself, and smaller ones are pooled.
    """
    wanted = [side for side, share in enumerate(fractions) if share > 0]
    pools = [np.arange(count)]
    if strata is not None:
        _, label, sizes = np.unique(strata, return_inverse=True, return_counts=True)
        label = np.where(sizes[label] < len(wanted), -1, label)
        order = np.argsort(label, kind="stable")
        pools = np.split(order, np.flatnonzero(np.diff(label[order])) + 1)
    sides = np.full(count, wanted[0], np.uint8)
    for pool in pools:
        if len(pool) >= len(wanted):
            shuffled = np.random.default_rng(seed).permutation(pool)
            sides[shuffled] = np.repeat(np.arange(3), _sizes(len(pool), fractions, wanted))
    return sides


def _sizes(count: int, fractions: Sequence[float], wanted: list[int]) -> list[int]:
    """Shares round down, and the last wanted side takes the rest. A side left empty takes a group from the largest."""
    sizes = [int(count * share) for share in fractions]
    sizes[wanted[-1]] += count - sum(sizes)
    for side in wanted:
        while sizes[side] < 1:
            sizes[sizes.index(max(sizes))] -= 1
            sizes[side] += 1
    return sizes


def permuted_folds(count: int, folds: int, seed: int, strata: np.ndarray | None = None) -> np.ndarray:
    """The fold of each of `count` sorted groups. They go to the folds in turn, one stratum after another."""
    order = np.random.default_rng([seed, folds]).permutation(count)
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    fold_of_group = np.empty(count, np.int64)
    fold_of_group[order] = np.arange(count) % folds
    return fold_of_group


def main_strata(index: RowIndex, runs: np.ndarray) -> np.ndarray | None:
    """One stratum for each group that has any of `runs`, since a permutation can place a group only once.

    With the user's labels it is the group's rarest. With a source's own it is that of the group's last run.
    """
    if index.strata is None or index.membership is None:
        return None
    main = np.empty(len(index.keys), np.int64)
    if index.strata.per_row:
        groups, strata = index.membership
        commonest_first = np.argsort(-np.bincount(strata)[strata], kind="stable")
        main[groups[commonest_first]] = strata[commonest_first]
    else:
        main[index.group_of_run] = index.strata.numbers
    return main[index.groups_in(runs)]
