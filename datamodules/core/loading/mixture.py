"""Whole batches from several loaders, in a fixed pattern that follows their weights."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from datamodules.core.loading.executors import Executor
from datamodules.core.loading.loader import Loader
from datamodules.core.loading.position import START, Position
from datamodules.core.loading.schedule import Schedule


def turns(weights: Sequence[float], first: int = 0) -> Iterator[tuple[int, int]]:
    """From step `first` on: whose turn it is, and how many turns that member has had.

    A member's turns lie evenly along a line, at distances inverse to its weight, and the steps take all turns
    in the order of that line. So shares hold over any stretch, and any step can be found without the earlier ones.
    """
    total, members = sum(weights), [member for member, weight in enumerate(weights) if weight > 0]
    taken = [max(0, int((first - len(weights)) * weight / total) - 1) for weight in weights]  # too few, at first
    for step in count(sum(taken)):
        member = min(members, key=lambda member: (taken[member] + 0.5) / weights[member])
        if step >= first:
            yield member, taken[member]
        taken[member] += 1


@dataclass(frozen=True)
class Named:
    """A member's batches, with its name under `source` in each that is a dict."""

    name: str
    loader: Loader

    @property
    def schedule(self) -> Schedule:
        return self.loader.schedule

    @property
    def global_size(self) -> int:
        return self.loader.global_size

    def steps(self, position: Position = START) -> int:
        return self.loader.steps(position)

    def position_after(self, position: Position, steps: int) -> Position:
        return self.loader.position_after(position, steps)

    def batches(self, position: Position = START) -> Generator[Any, None, None]:
        with closing(self.loader.batches(position)) as batches:
            for batch in batches:
                if isinstance(batch, dict):
                    if "source" in batch:
                        batch["member_source"] = batch["source"]
                    batch["source"] = self.name
                yield batch

    def executors(self) -> list[Executor]:
        return self.loader.executors()

    def endless(self, first: int, cycle: int) -> Generator[Any, None, None]:
        """The batches of one epoch after another, from batch number `first` on."""
        epoch, done = divmod(first, self.steps())
        yield from self.batches(self.position_after(Position(epoch, cycle=cycle), done))
        for later in count(epoch + 1):
            yield from self.batches(Position(later, cycle=cycle))


@dataclass(frozen=True)
class Mixture:
    """The training batches of a mix. Its position counts steps, and each member's position follows from that."""

    members: Sequence[Named]
    """Those that are drawn from: each has batches, and a weight above 0."""
    weights: Mapping[str, float] | None = None
    steps_per_epoch: int | None = None
    keep_workers: bool = False
    """Whether someone else stops the members' worker processes after a pass that is left early."""
    global_size = 1

    def _weights(self) -> list[float]:
        return [member.steps() if self.weights is None else self.weights[member.name] for member in self.members]

    def steps(self, position: Position = START) -> int:
        return max(0, (self.steps_per_epoch or sum(member.steps() for member in self.members)) - position.done)

    def position_after(self, position: Position, steps: int) -> Position:
        return position.after(self.global_size, steps)

    def executors(self) -> list[Executor]:
        return [member.loader.executor for member in self.members]

    def batches(self, position: Position = START) -> Generator[Any, None, None]:
        first = position.epoch * self.steps() + position.done
        streams: dict[int, Iterator[Any]] = {}
        with ExitStack() as on_leaving_early, ExitStack() as always:
            for executor in () if self.keep_workers else self.executors():
                on_leaving_early.callback(executor.close)
            for number, taken in islice(turns(self._weights(), first), self.steps(position)):
                if number not in streams:
                    streams[number] = always.enter_context(closing(self.members[number].endless(taken, position.cycle)))
                yield next(streams[number])
            on_leaving_early.pop_all()
