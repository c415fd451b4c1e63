"""Which rows make up each step of an epoch. A pure function of the rows, the order, the seed and the position."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from datamodules.core.loading.orders import Order
from datamodules.core.loading.position import START, Position, Stretch
from datamodules.core.loading.shuffle import LazyShuffle

DRAWS_PER_CYCLE = 1 << 40


class Task(NamedTuple):
    """One rank's rows for some consecutive steps, end to end, and how many of them each step takes."""

    rows: np.ndarray
    sizes: list[int]
    epoch: int = 0
    draws: np.ndarray | None = None
    """Where a row can come more than once in an epoch: a number that tells its draws apart."""


@dataclass(frozen=True)
class Schedule:
    """Cuts an order of rows into global batches, of which a rank takes every `world`-th row.

    All ranks take the same number of steps. A last batch with fewer rows than ranks borrows from the one
    before it. If that has none to spare, training leaves those rows out of this epoch, and evaluation gives
    an empty batch to the ranks that have no row.
    """

    rows: np.ndarray
    batch_size: int
    order: Order = field(default_factory=Order)
    seed: int = 0
    rank: int = 0
    world: int = 1
    training: bool = False
    drop_last: bool = False

    @property
    def global_size(self) -> int:
        return self.batch_size * self.world

    def steps(self, position: Position = START) -> int:
        """How many steps of the epoch are still to come."""
        full, tail = divmod(self._rows_left(position), self.global_size)
        too_short = self.training and tail < self.world and not self._borrows(position)
        return full + (tail > 0 and not self.drop_last and not too_short)

    def rows_in(self, position: Position, steps: int) -> int:
        """How many rows the next `steps` steps take, on all ranks together."""
        left = self._rows_left(position)
        if steps == left // self.global_size and self._borrows(position):
            return left - self.world
        return min(left, steps * self.global_size)

    def _rows_left(self, position: Position) -> int:
        return max(0, len(self.rows) - position.done)

    def _borrows(self, position: Position) -> bool:
        full, tail = divmod(self._rows_left(position), self.global_size)
        return 0 < tail < self.world and full > 0 and self.batch_size > 1 and not self.drop_last

    def arranged(self, position: Position = START) -> np.ndarray | LazyShuffle:
        """The rows of the epoch that are still to come, in order."""
        cycle = [position.cycle] if position.cycle else []
        stretches = position.stretches
        if not stretches or stretches[-1][0] != self.global_size:
            stretches = (*stretches, Stretch(self.global_size, 0))
        return self.order.arrange(self.rows, np.random.default_rng([self.seed, position.epoch, *cycle]), stretches)

    def tasks(self, position: Position = START, together: int = 1) -> Iterator[Task]:
        """This rank's rows for the rest of the epoch, `together` steps at a time."""
        if not (steps := self.steps(position)):
            return
        arranged, edges = self.arranged(position), self._edges(position, steps)
        for first in range(0, steps, together):
            cuts = edges[first : first + together + 1].tolist()
            rows = arranged[cuts[0] : cuts[-1]].astype(np.int64)
            shares = [range(start + self.rank, end, self.world) for start, end in pairwise(cuts)]
            draws = self._draws(position, cuts[0], cuts[-1])
            if self.world > 1:
                own = np.concatenate([np.arange(share.start, share.stop, share.step) for share in shares]) - cuts[0]
                rows, draws = rows[own], None if draws is None else draws[own]
            yield Task(rows, [len(share) for share in shares], position.epoch, draws)

    def _edges(self, position: Position, steps: int) -> np.ndarray:
        """Where each global batch begins among the rows that are left, and where the last one ends."""
        edges = np.arange(steps + 1) * self.global_size
        edges[-2:] = self.rows_in(position, steps - 1), self.rows_in(position, steps)
        return edges

    def _draws(self, position: Position, start: int, end: int) -> np.ndarray | None:
        """Where an order repeats rows, a draw is known by its place in the epoch. A cycle has draws of its own."""
        of_cycle = position.cycle * DRAWS_PER_CYCLE
        if self.order.repeats_rows:
            return np.arange(start, end) + (position.done + of_cycle)
        return np.full(end - start, of_cycle) if of_cycle else None

    def rows_at(self, step: int) -> np.ndarray:
        """This rank's rows at one step of an evaluation, which keeps the rows in their order."""
        return self.rows[self.rows_in(START, step) + self.rank : self.rows_in(START, step + 1) : self.world]
