"""Which rows make up each step of an epoch. A pure function of the rows, the seed and the position."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from datamodules.core.loading.shuffle import LazyShuffle

LAZY_FROM = 1 << 20  # rows


class Position(NamedTuple):
    """How far training has come: the epoch, and the rows of it that are done.

    `legs` holds `(global batch size, rows done)`, once for each global batch size that the epoch has
    been run with. An epoch that was never resumed with another size has at most one.
    """

    epoch: int = 0
    legs: tuple[tuple[int, int], ...] = ()

    @property
    def done(self) -> int:
        return sum(rows for _, rows in self.legs)

    def after(self, size: int, rows: int) -> "Position":
        if not rows:
            return self
        if self.legs and self.legs[-1][0] == size:
            return Position(self.epoch, (*self.legs[:-1], (size, self.legs[-1][1] + rows)))
        return Position(self.epoch, (*self.legs, (size, rows)))


START = Position()


@dataclass(frozen=True)
class Schedule:
    """Cuts an order of rows into global batches, of which a rank takes every `world`-th row."""

    rows: np.ndarray
    batch_size: int
    rank: int = 0
    world: int = 1
    training: bool = False
    seed: int = 0
    drop_last: bool = False
    lengths: np.ndarray | None = None

    @property
    def global_size(self) -> int:
        return self.batch_size * self.world

    def edges(self, position: Position = START) -> np.ndarray:
        """Where this rank's steps begin and end in `order(position)`.

        A last batch with fewer rows than ranks borrows from the one before it. If that has none to
        spare, training leaves those rows to later epochs. Evaluation scores them on the first ranks,
        and a rank with no row at all gets one empty batch, because Lightning needs one.
        """
        count = max(0, len(self.rows) - position.done)
        full, tail = divmod(count, self.global_size)
        edges = np.arange(full + 1) * self.global_size
        if not tail or self.drop_last:
            return edges
        if tail < self.world and full and self.batch_size > 1:
            edges[-1] = count - self.world
        elif tail < self.world and (self.training or (full and self.rank >= tail)):
            return edges
        return np.append(edges, count)

    def steps(self, position: Position = START) -> int:
        return len(self.edges(position)) - 1

    def order(self, position: Position = START) -> np.ndarray | LazyShuffle:
        """The rows of the epoch that are still to come."""
        if not self.training:
            return self.rows
        rng = np.random.default_rng([self.seed, position.epoch])
        if self.lengths is None and len(self.rows) >= LAZY_FROM:
            return LazyShuffle(self.rows, rng, position.done)
        order, legs = rng.permutation(self.rows), position.legs
        if not legs or legs[-1][0] != self.global_size:
            legs = (*legs, (self.global_size, 0))
        for size, done in legs:
            order = self._bucket(order, size, rng)[done:]
        return order

    def batches(self, position: Position = START, together: int = 1) -> Iterator[list[np.ndarray]]:
        """This rank's rows at each step, in lists of `together` steps."""
        order, edges = self.order(position), self.edges(position)
        for first in range(0, len(edges) - 1, together):
            cuts = edges[first : first + together + 1].tolist()
            rows, base = order[cuts[0] : cuts[-1]], cuts[0]
            yield [rows[start - base + self.rank : end - base : self.world] for start, end in pairwise(cuts)]

    def _bucket(self, order: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        """Regroups the full batches by length, in random order. The short last one stays a random draw."""
        if self.lengths is not None:
            full = order[: len(order) // size * size]
            batches = full[np.argsort(self.lengths[full], kind="stable")].reshape(-1, size)
            full[:] = batches[rng.permutation(len(batches))].ravel()
        return order


@dataclass
class Lap:
    """One pass over the training loader, and the number of its steps that are done."""

    start: Position
    size: int
    edges: np.ndarray
    steps: int = 0

    def finish(self) -> None:
        self.steps = len(self.edges) - 1

    @property
    def position(self) -> Position:
        if self.steps >= len(self.edges) - 1:
            return Position(self.start.epoch + 1)
        return self.start.after(self.size, int(self.edges[self.steps]))


class Cursor:
    """The training position of a DataModule. Each new lap is the next epoch, unless `seek` came before."""

    def __init__(self, position: Position = START) -> None:
        self.seek(position)

    def seek(self, position: Position) -> None:
        self.start = position
        self.lap: Lap | None = None

    def set_epoch(self, epoch: int) -> None:
        """Makes the next lap `epoch`. A restored position within that epoch stays."""
        if self.lap is not None or self.start.epoch != epoch:
            self.seek(Position(epoch))

    def begin(self, schedule: Schedule) -> Lap:
        if self.lap is not None or not schedule.steps(self.start):
            self.start = Position(self.start.epoch + 1)
        self.lap = Lap(self.start, schedule.global_size, schedule.edges(self.start))
        return self.lap

    @property
    def position(self) -> Position:
        return self.start if self.lap is None else self.lap.position
