"""The arguments that decide a split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from datamodules.core.errors import DataError, one_of, whole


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
        object.__setattr__(self, "fractions", tuple(shares))
        whole("split_seed", self.seed, 0)
        one_of("split_method", self.method, ("hash", "permutation"))
        one_of("on_overlap", self.on_overlap, ("error", "drop", "keep"))
        if (self.folds is None) != (self.fold is None):
            raise ValueError("folds and fold go together: pass both, such as folds=5, fold=0.")
        if self.folds is not None and whole("fold", self.fold, 0) >= whole("folds", self.folds, 2):
            raise ValueError(f"fold must be below folds={self.folds}, not {self.fold}.")
