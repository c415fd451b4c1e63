"""The orders in which an epoch can visit its rows. Stored positions refer to them, so they must never change."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.core.loading.position import Stretch
from datamodules.core.loading.shuffle import LazyShuffle

LAZY_FROM = 1 << 20  # rows


class Order:
    """An order of rows. This base class keeps them as they are, which is the order of evaluation.

    A subclass usually defines `regroup` alone. No order may depend on the rank or on the number of ranks.
    """

    repeats_rows = False
    """Whether a row can come more than once in an epoch."""

    def arrange(
        self, rows: np.ndarray, rng: np.random.Generator, stretches: Sequence[Stretch]
    ) -> np.ndarray | LazyShuffle:
        """The rows that are still to come after `stretches`, the last of which has the present batch size."""
        for global_size, done in stretches:
            rows = self.regroup(rows, global_size, rng)[done:]
        return rows

    def regroup(self, rows: np.ndarray, global_size: int, rng: np.random.Generator) -> np.ndarray:
        """`rows` in their order for global batches of that size. It must not write to `rows`.

        After a resume with another batch size, it is called again with the rows that are left.
        """
        return rows


class Shuffled(Order):
    """A uniform shuffle, which is the same for every batch size."""

    def arrange(
        self, rows: np.ndarray, rng: np.random.Generator, stretches: Sequence[Stretch]
    ) -> np.ndarray | LazyShuffle:
        done = sum(count for _, count in stretches)
        return LazyShuffle(rows, rng, done) if len(rows) >= LAZY_FROM else rng.permutation(rows)[done:]


@dataclass(frozen=True)
class Bucketed(Order):
    """Batches of rows of similar length, in random order. The short last batch is a random draw."""

    lengths: np.ndarray

    def arrange(
        self, rows: np.ndarray, rng: np.random.Generator, stretches: Sequence[Stretch]
    ) -> np.ndarray | LazyShuffle:
        return super().arrange(rng.permutation(rows), rng, stretches)

    def regroup(self, rows: np.ndarray, global_size: int, rng: np.random.Generator) -> np.ndarray:
        full, tail = np.split(rows, [len(rows) // global_size * global_size])
        batches = full[np.argsort(self.lengths[full], kind="stable")].reshape(-1, global_size)
        return np.concatenate([batches[rng.permutation(len(batches))].ravel(), tail])


@dataclass(frozen=True)
class Weighted(Order):
    """Draws as many rows as there are, in proportion to `weights`, and then puts them in another order.

    `weights` has one entry for each of the rows that are arranged. The draw is systematic: a row that is
    due 2.3 times an epoch comes two or three times, so no more rows are missed than the weights demand.
    """

    weights: np.ndarray
    order: Order
    repeats_rows = True

    def arrange(
        self, rows: np.ndarray, rng: np.random.Generator, stretches: Sequence[Stretch]
    ) -> np.ndarray | LazyShuffle:
        places = rng.permutation(len(rows))
        shares = np.cumsum(self.weights[places], dtype=np.float64)
        drawn_so_far = np.floor(shares / shares[-1] * len(rows) + rng.random()).clip(max=len(rows))
        counts = np.empty(len(rows), np.int64)
        counts[places] = np.diff(drawn_so_far, prepend=0)
        return self.order.arrange(np.repeat(rows, counts), rng, stretches)
