"""From row numbers to batches: the collator, the built-in hook, then the user's hook."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from datamodules.core.context import Context
from datamodules.core.generators import GeneratorStates, borrowed_generators, seed_generators
from datamodules.core.loading.schedule import Task
from datamodules.core.source import Batch, Hook, Source
from datamodules.tensors.camera import Camera

Part = tuple[Batch, Context]


@dataclass(frozen=True)
class BatchMaker:
    """Makes the batches of one split. Each is made when it is asked for."""

    source: Source
    hook: Hook | None
    split: str
    seed: int

    def compact(self, task: Task, will_move: bool) -> Iterator[Part]:
        """What the collator gives for each step of a task, as tensors."""
        for context, sizes in self._reads(task, will_move):
            yield from _cut(self._read(context), context, sizes)

    def finished(self, task: Task) -> Iterator[Part]:
        """What the built-in hook gives for each step of a task, made on the CPU."""
        for context, sizes in self._reads(task, will_move=False):
            prepared = self.source.prepare(self._read(context), context)
            together = max(1, self.source.rows_at_once[1] // max(1, sizes[0]))
            groups = [sizes[start : start + together] for start in range(0, len(sizes), together)]
            for group, part in zip(groups, _cut(prepared, context, [sum(group) for group in groups]), strict=True):
                yield from _cut(self.source.finish(*part), part[1], group)

    def finish(self, batch: Batch, context: Context) -> Batch:
        """Runs the built-in hook on a compact batch, wherever that is."""
        return self.source.finish(self.source.prepare(batch, context), context)

    def _reads(self, task: Task, will_move: bool) -> Iterator[tuple[Context, list[int]]]:
        """The rows of each call of the collator, and the sizes of the batches that its result is cut into."""
        context = Context(self.split, task.epoch, self.seed, task.rows, draws=task.draws, will_move=will_move)
        if len(task.sizes) == 1 or self.source.rows_at_once[0]:
            yield context, task.sizes
        else:
            for start, end in pairwise(accumulate(task.sizes, initial=0)):
                yield _narrow(context, start, end), [end - start]

    def _read(self, context: Context) -> Batch:
        batch = {"index": torch.from_numpy(context.rows.copy())}
        for key, value in self.source.read(context.rows, context).items():
            if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
                value = torch.from_numpy(value if value.flags.writeable else value.copy())
            batch[key] = value
        return batch

    def call_hook(self, batch: Batch, context: Context) -> Batch:
        """Runs the user's hook, with the global generators as they happen to be."""
        if self.hook is not None and (batch := self.hook(batch, context)) is None:
            raise TypeError("The transform returned None. It must return the batch.")
        return batch

    def call_seeded_hook(self, batch: Batch, context: Context) -> Batch:
        """Runs the user's hook with global generators that depend on the batch alone, and then puts them back.

        No other thread may use those generators meanwhile.
        """
        if self.hook is None:
            return batch
        with borrowed_generators(context.device):
            _seed_for(context)
            return self.call_hook(batch, context)

    def try_hook(self, batch: Batch, context: Context) -> tuple[Batch, bool]:
        """The result of `call_seeded_hook`, and whether the hook drew from a global generator."""
        with borrowed_generators():
            _seed_for(context)
            seeded = GeneratorStates.capture()
            return self.call_hook(batch, context), not all(seeded.agrees_with(GeneratorStates.capture()))


def _seed_for(context: Context) -> None:
    draws = b"" if context.draws is None else context.draws.tobytes()
    seed_generators(f"hook {context.seed} {context.epoch} ".encode() + context.rows.tobytes() + draws, context.device)


def _narrow(context: Context, start: int, end: int) -> Context:
    draws = None if context.draws is None else context.draws[start:end]
    rows = context.rows[start:end]
    return Context(context.split, context.epoch, context.seed, rows, context.device, draws, context.will_move)


def _cut(batch: Batch, context: Context, sizes: list[int]) -> Iterator[Part]:
    """Cuts a batch of tensors and lists. Going through NumPy gives each piece a storage of its own without a copy."""
    if len(sizes) == 1:
        yield batch, context
        return
    columns = [(key, value if isinstance(value, list) else value.numpy()) for key, value in batch.items()]
    for start, end in pairwise(accumulate(sizes, initial=0)):
        piece = {
            key: column[start:end] if isinstance(column, list) else torch.from_numpy(column[start:end])
            for key, column in columns
        }
        yield piece, _narrow(context, start, end)


def take_rows(value: Any, rows: int | slice) -> Any:
    """One row or a slice of rows of a batch, or of a value in it."""
    if isinstance(value, Mapping):
        return {key: take_rows(item, rows) for key, item in value.items()}
    return value[rows] if isinstance(value, torch.Tensor | np.ndarray | Camera | list | tuple) else value
