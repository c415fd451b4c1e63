"""Deals whole groups to train, val and test. Only the set of groups matters, never their order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from datamodules.core.errors import DataError, one_of, whole
from datamodules.core.sides import SIDES, TRAIN, VAL


class TooFewGroups(DataError):
    """The data is sound, but too small for the split that was asked for."""


@dataclass(frozen=True)
class SplitRules:
    """The arguments that decide a split, checked."""

    fractions: Sequence[float]
    seed: int
    folds: int | None
    fold: int | None
    on_overlap: str
    method: str = "hash"

    def __post_init__(self) -> None:
        shares = list(self.fractions) if isinstance(self.fractions, Sequence | np.ndarray) else []
        in_range = all(isinstance(share, Real) and 0 <= float(share) <= 1 for share in shares)
        if len(shares) != 3 or not in_range or not math.isclose(sum(shares), 1, abs_tol=1e-6):
            raise ValueError(
                "fractions must be three shares (train, val, test) between 0 and 1 that sum to 1, "
                f"such as (0.8, 0.1, 0.1), not {self.fractions!r}."
            )
        whole("split_seed", self.seed, 0)
        one_of("on_overlap", self.on_overlap, ("error", "drop", "keep"))
        if (self.folds is None) != (self.fold is None):
            raise ValueError("folds and fold go together: pass both, such as folds=5, fold=0.")
        if self.folds is not None and whole("fold", self.fold, 0) >= whole("folds", self.folds, 2):
            raise ValueError(f"fold must be below folds={self.folds}, not {self.fold}.")


def split_groups(count: int, fractions: Sequence[float], seed: int, strata: np.ndarray | None = None) -> np.ndarray:
    """The side of each of `count` groups, which the caller has sorted by key.

    A side with a share above 0 gets at least one group, and a side with a share of 0 gets none. Each
    stratum with enough groups is split by itself; smaller ones are pooled.
    """
    wanted = [side for side, share in enumerate(fractions) if share > 0]
    if count < len(wanted):
        remedy = "(1, 0, 0)" if count < 2 else "(0.5, 0.5, 0)"
        raise TooFewGroups(
            f"{count} group(s) cannot fill {', '.join(SIDES[side] for side in wanted)}. Add data, pass "
            f'fractions={remedy}, or give the splits yourself, as in path={{"test": ...}}.'
        )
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
    """Shares round down and the last wanted side takes the rest; an empty one takes from the largest."""
    sizes = [int(count * share) for share in fractions]
    sizes[wanted[-1]] += count - sum(sizes)
    for side in wanted:
        while sizes[side] < 1:
            sizes[sizes.index(max(sizes))] -= 1
            sizes[side] += 1
    return sizes


def fold_groups(count: int, folds: int, fold: int, seed: int, strata: np.ndarray | None = None) -> np.ndarray:
    """Train or val for each of `count` sorted groups. Over all folds, each group is val exactly once."""
    if count < folds:
        raise TooFewGroups(f"{count} group(s) in train and val cannot fill {folds} folds. Pass fewer folds.")
    order = np.random.default_rng([seed, folds]).permutation(count)
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    sides = np.full(count, TRAIN, np.uint8)
    sides[order[fold::folds]] = VAL
    return sides
