"""How far training has come, and the counting of the batches that move it on."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


class Stretch(NamedTuple):
    """A part of an epoch that was run with one global batch size."""

    global_size: int
    rows: int


class Position(NamedTuple):
    """An epoch, and the rows of it that are done.

    `stretches` has one entry for each global batch size that the epoch has been run with, so it has at most
    one unless a run was resumed with another size. `cycle` counts the passes that came before within this
    epoch, which happens to the shorter of two combined loaders.
    """

    epoch: int = 0
    stretches: tuple[Stretch, ...] = ()
    cycle: int = 0

    @property
    def done(self) -> int:
        return sum(rows for _, rows in self.stretches)

    def after(self, global_size: int, rows: int) -> "Position":
        """The position once `rows` more rows are done, in batches of `global_size`."""
        if not rows:
            return self
        earlier = self.stretches
        if earlier and earlier[-1][0] == global_size:
            earlier, rows = earlier[:-1], earlier[-1][1] + rows
        return self._replace(stretches=(*earlier, Stretch(global_size, rows)))

    def state_dict(self) -> dict[str, Any]:
        state = {"epoch": self.epoch, "legs": [list(stretch) for stretch in self.stretches]}
        return state | {"cycle": self.cycle} if self.cycle else state

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Position":
        return cls(state["epoch"], tuple(Stretch(*stretch) for stretch in state["legs"]), state.get("cycle", 0))


START = Position()


class Batches(Protocol):
    """The batches of any epoch, from any position. One source's loader is this, and so is a mixture of them."""

    @property
    def global_size(self) -> int:
        """The rows that one step adds to a position."""

    def steps(self, position: Position = START) -> int:
        """How many steps of the epoch are still to come."""

    def position_after(self, position: Position, steps: int) -> Position:
        """Where so many more steps lead, within the epoch."""

    def batches(self, position: Position = START) -> Generator[Any, None, None]:
        """The rest of the epoch. It starts nothing before the first batch is asked for."""

    def executors(self) -> list[Any]:
        """The executors that make the batches, which may have workers to stop."""


@dataclass
class EpochProgress:
    """One pass over the training batches, and how many of them it has handed out."""

    batches: Batches
    start: Position
    delivered: int = 0


class Cursor:
    """The training position of a DataModule, which all its training loaders share."""

    def __init__(self, position: Position = START) -> None:
        self.seek(position)

    def seek(self, position: Position) -> None:
        """Makes the next pass start at `position`."""
        self.start = position
        self.progress: EpochProgress | None = None

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass `epoch`. A restored position within that epoch stays."""
        if self.progress is not None or self.start.epoch != epoch:
            self.seek(Position(epoch))

    def next_epoch(self, batches: Batches) -> EpochProgress:
        """Begins a pass of a plain loop: the rest of a restored epoch, or else the next one."""
        if self.progress is not None or not batches.steps(self.start):
            self.start = Position(self.start.epoch + 1)
        self.progress = EpochProgress(batches, self.start)
        return self.progress

    def next_cycle(self, batches: Batches, epoch: int) -> EpochProgress:
        """Begins a pass for a caller that names the epoch. Each further pass within it is a new cycle."""
        if self.start.epoch != epoch:
            self.start = Position(epoch)
        elif self.progress is not None:
            self.start = Position(epoch, cycle=self.start.cycle + 1)
        self.progress = EpochProgress(batches, self.start)
        return self.progress

    def reached(self, unused: int = 0) -> Position:
        """The position within the present pass, not counting the last `unused` batches that it handed out."""
        if self.progress is None:
            return self.start
        return self.progress.batches.position_after(self.start, max(0, self.progress.delivered - unused))

    @property
    def position(self) -> Position:
        """Where to continue. After the last batch of a pass, that is the start of the next epoch."""
        if self.progress is not None and not self.progress.batches.steps(self.reached()):
            return Position(self.start.epoch + 1)
        return self.reached()

    def __reduce__(self) -> tuple[type, tuple[Position]]:
        return Cursor, (self.position,)
