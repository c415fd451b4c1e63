"""Delivers a split's batches in order. It is built from plain values, and keeps no position of its own."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch

from datamodules.core.context import Context
from datamodules.core.loading.batches import BatchMaker
from datamodules.core.loading.executors import Executor
from datamodules.core.loading.position import START, Position
from datamodules.core.loading.schedule import Schedule, Task
from datamodules.core.loading.transfer import arrive, stage, staging
from datamodules.core.source import Part
from datamodules.tensors.devices import CPU

READ_AHEAD_DIVISOR = 4  # a thread holds all the batches of its task at once, so its tasks are smaller
MOST_OUTLINES = 64  # batches outlined at once (see `Source.load`); more would only delay the first
CHEAP_STEPS_PER_TASK = 16  # so many cheap reads are worth a message to another process


@dataclass(frozen=True)
class Reader:
    """The part of making a batch that an executor does."""

    maker: BatchMaker
    finish: bool
    """Whether to run the built-in hook, or leave the batch compact."""
    hook: str = "none"
    """How to run the user's hook: `"none"`, `"seeded"`, or `"as it is"`."""
    device: torch.device = CPU
    """The device that the batch is bound for."""
    stage: bool = False
    """Whether to lay the batch out for the crossing to that device."""

    def __call__(self, task: Task | list[Part]) -> Iterator[tuple[Any, Context]]:
        """The batches of a task, or of some outlines."""
        if not self.stage:
            return self._parts(task)
        with staging(self.device):
            return iter([(stage(batch, self.device), context) for batch, context in self._parts(task)])

    def _parts(self, task: Task | list[Part]) -> Iterator[tuple[Any, Context]]:
        if isinstance(task, Task):
            parts = self.maker.finished(task) if self.finish else self.maker.compact(task, self.device != CPU)
        else:
            parts = self.maker.complete(task, self.finish)
        if self.hook == "none":
            return parts
        call = self.maker.call_seeded_hook if self.hook == "seeded" else self.maker.call_hook
        return ((call(batch, context), context) for batch, context in parts)


@dataclass(frozen=True)
class Loader:
    """The batches that a schedule names, made by an executor and delivered on a device.

    The user's hook may draw from the global generators, which a reading thread would share with the model.
    So on threads it is the caller who runs it, seeded for the batch, unless `transform_on="loader"`. Then
    the first batch of each pass is a trial, and a hook that drew nothing runs on the threads from there on.
    """

    maker: BatchMaker
    schedule: Schedule
    executor: Executor
    device: torch.device = CPU
    transform_on: str = "auto"

    @property
    def global_size(self) -> int:
        return self.schedule.global_size

    def steps(self, position: Position = START) -> int:
        return self.schedule.steps(position)

    def position_after(self, position: Position, steps: int) -> Position:
        return position.after(self.global_size, self.schedule.rows_in(position, steps))

    def executors(self) -> list[Executor]:
        return [self.executor]

    def batches(self, position: Position = START) -> Generator[Any, None, None]:
        self.maker.source.check_files()
        if self.transform_on == "device" or (self.transform_on == "auto" and self.device != CPU):
            yield from self._finished_on_device(position)
        elif self.maker.hook is None:
            yield from self._finished_in_executor(position, "none")
        elif not self.executor.shares_generators:
            yield from self._finished_in_executor(position, "seeded")
        elif self.transform_on == "loader":
            yield from self._after_a_trial(position)
        else:
            yield from self._hooked_by_caller(position)

    def _finished_on_device(self, position: Position) -> Generator[Any, None, None]:
        with closing(self._read(Reader(self.maker, finish=False, device=self.device), position)) as parts:
            for batch, context in parts:
                context.device = self.device
                yield self.maker.call_seeded_hook(self.maker.finish(batch, context), context)

    def _finished_in_executor(self, position: Position, hook: str) -> Generator[Any, None, None]:
        with closing(self._read(Reader(self.maker, True, hook, self.device), position)) as parts:
            for batch, _ in parts:
                yield batch

    def _hooked_by_caller(self, position: Position) -> Generator[Any, None, None]:
        with closing(self._read(Reader(self.maker, finish=True), position)) as parts:
            hooked = ((self.maker.call_seeded_hook(batch, context), context) for batch, context in parts)
            with closing(self._send(hooked)) as arrived:
                for batch, _ in arrived:
                    yield batch

    def _after_a_trial(self, position: Position) -> Generator[Any, None, None]:
        if (first := next(self.schedule.tasks(position), None)) is None:
            return

        def trial(task: Task) -> list[tuple[Any, bool]]:
            return [self.maker.try_hook(*part) for part in self.maker.finished(task)]

        ((batch, drew),) = self._send(self.executor.run(trial, [first]))  # the caller waits, and so draws nothing
        yield batch
        rest = self.position_after(position, 1)
        yield from self._hooked_by_caller(rest) if drew else self._finished_in_executor(rest, "as it is")

    def _read(self, reader: Reader, position: Position) -> Generator[tuple[Any, Context], None, None]:
        """What `reader` makes of each step from `position` on, once it has arrived on the reader's device."""
        on_threads = self.executor.reads_ahead and self.executor.same_process
        if on_threads and self.maker.source.finish_on_demand and reader == Reader(self.maker, finish=True):
            return self._finished_on_demand(position)
        tasks = self._tasks(reader, position)
        if reader.device == CPU:
            return self.executor.run(reader, tasks)
        if self.executor.same_process:
            return self._arrive(self.executor.run(replace(reader, stage=True), tasks))
        return self._send(self.executor.run(reader, tasks))

    def _finished_on_demand(self, position: Position) -> Generator[tuple[Any, Context], None, None]:
        tasks = self._tasks_of(self.maker.source.rows_per_read, position)
        with closing(self.executor.run(self.maker.prepared, tasks)) as prepared:
            for steps in prepared:
                yield from self.maker.finish_steps(steps, one_core=True)

    def _send(self, parts: Generator[tuple[Any, Any], None, None]) -> Generator[tuple[Any, Any], None, None]:
        """Takes batches to the device that their executor has not laid out for the crossing."""
        with closing(parts):
            yield from self._arrive((stage(batch, self.device), extra) for batch, extra in parts)

    def _arrive(self, staged: Generator[tuple[Any, Any], None, None]) -> Generator[tuple[Any, Any], None, None]:
        with closing(staged):
            yield from arrive(staged, self.device)

    def _tasks(self, reader: Reader, position: Position) -> Iterator[Task | list[Part]]:
        """What the executor is given to do: some steps at a time, as a task or as outlines."""
        source, executor = self.maker.source, self.executor
        if not executor.same_process and source.cheap_reads:
            return self.schedule.tasks(position, CHEAP_STEPS_PER_TASK)
        if source.rows_per_load and executor.same_process:
            return self._outlines(position, will_move=not reader.finish and reader.device != CPU)
        return self._tasks_of(source.rows_per_read // (READ_AHEAD_DIVISOR if executor.reads_ahead else 1), position)

    def _outlines(self, position: Position, will_move: bool) -> Iterator[list[Part]]:
        """The outlines of the steps, made many at a time and handed out for one call of `load` at a time."""
        source, size = self.maker.source, self.schedule.batch_size
        together = max(1, source.rows_per_load // size)
        for task in self._tasks_of(min(source.rows_per_read, MOST_OUTLINES * size), position):
            with torch.inference_mode(False):  # or a hook on a reading thread could not change these tensors in place
                outlines = list(self.maker.outlines(task, will_move))  # at once, before `load` empties the CPU's cache
            yield from (outlines[start : start + together] for start in range(0, len(outlines), together))

    def _tasks_of(self, rows: int, position: Position) -> Iterator[Task]:
        return self.schedule.tasks(position, max(1, rows // self.schedule.batch_size))
