"""From row numbers to batches: the collator, the built-in hook, then the user's hook."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from datamodules.core.context import Context
from datamodules.core.generators import GeneratorStates, borrowed_generators, seed_generators
from datamodules.core.loading.schedule import Task
from datamodules.core.source import Batch, Hook, Part, Source, slices_of, with_first
from datamodules.core.threads import on_one_core
from datamodules.tensors.camera import Camera


class Steps(NamedTuple):
    """The rows of some consecutive steps as one batch, and how many of them each step takes."""

    batch: Batch
    context: Context
    sizes: list[int]


@dataclass(frozen=True)
class BatchMaker:
    """Makes the batches of one split. Each is made when it is asked for."""

    source: Source
    hook: Hook | None
    split: str
    seed: int

    def outlines(self, task: Task, will_move: bool) -> Iterator[Part]:
        """The compact batch of each step of a task, as tensors, without what the source's `load` will add."""
        if self.source.read_steps is not None:
            context = self._context(task, will_move)
            return zip(self.source.read_steps(context, task.sizes), _narrow(context, task.sizes), strict=True)
        reads = self._reads(task, will_move)
        return chain.from_iterable(_cut(self._read(context), context, sizes) for context, sizes in reads)

    def complete(self, outlines: list[Part], finish: bool) -> Iterator[Part]:
        """Loads outlines into compact batches. With `finish`, the built-in hook then runs on each."""
        parts = zip(self.source.load(outlines), [context for _, context in outlines], strict=True)
        if not finish or self.source.read_steps is not None:  # the batches of `read_steps` need no finish on the CPU
            return parts
        return ((self.finish(batch, context), context) for batch, context in parts)

    def compact(self, task: Task, will_move: bool) -> Iterator[Part]:
        """What the collator gives for each step of a task, as tensors."""
        outlines = self.outlines(task, will_move)
        return self.complete(list(outlines), finish=False) if self.source.rows_per_load else outlines

    def finished(self, task: Task) -> Iterator[Part]:
        """What the built-in hook gives for each step of a task, made on the CPU."""
        if self.source.rows_per_load:
            return self.complete(list(self.outlines(task, will_move=False)), finish=True)
        if self.source.read_steps is not None:
            return self.outlines(task, will_move=False)
        return chain.from_iterable(map(self.finish_steps, self.prepared(task)))

    def prepared(self, task: Task) -> Iterator[Steps]:
        """The result of each call of the collator for a task, after the first part of the built-in hook."""
        for context, sizes in self._reads(task, will_move=False):
            yield Steps(self.source.prepare(self._read(context), context), context, sizes)

    def finish_steps(self, steps: Steps, one_core: bool = False) -> Iterator[Part]:
        """Finishes prepared rows, and cuts them into batches."""
        if self.source.finish_on_demand:
            return self._finish_on_demand(steps, one_core)
        return _cut(self.source.finish(steps.batch, steps.context), steps.context, steps.sizes)

    def _finish_on_demand(self, steps: Steps, one_core: bool) -> Iterator[Part]:
        """Finishes `rows_per_finish` rows at a time. The keys that `finish` does not need are cut only once."""
        finish = partial(on_one_core, self.source.finish) if one_core else self.source.finish
        others = dict(steps.batch)
        needed = {key: others.pop(key) for key in self.source.finish_on_demand}
        together = max(1, self.source.rows_per_finish // max(1, steps.sizes[0]))
        portions = [steps.sizes[start : start + together] for start in range(0, len(steps.sizes), together)]
        columns, contexts = _columns(others, steps.sizes), _narrow(steps.context, steps.sizes)
        for portion, sizes in zip(_cut(needed, steps.context, list(map(sum, portions))), portions, strict=True):
            batches = _batches(with_first(columns, _columns(finish(*portion), sizes)))
            # `columns` and `contexts` run on through all the portions, and each portion takes only its own steps.
            yield from zip(islice(batches, len(sizes)), contexts, strict=False)

    def finish(self, batch: Batch, context: Context) -> Batch:
        """Runs the built-in hook on a compact batch, wherever that is."""
        return self.source.finish(self.source.prepare(batch, context), context)

    def _reads(self, task: Task, will_move: bool) -> Iterator[tuple[Context, list[int]]]:
        """The rows of each call of the collator, and the sizes of the batches that its result is cut into."""
        context = self._context(task, will_move)
        if len(task.sizes) == 1 or self.source.rows_per_read:
            yield context, task.sizes
        else:
            yield from zip(_narrow(context, task.sizes), ([size] for size in task.sizes), strict=True)

    def _context(self, task: Task, will_move: bool) -> Context:
        return Context(self.split, task.epoch, self.seed, task.rows, draws=task.draws, will_move=will_move)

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


def _narrow(context: Context, sizes: list[int]) -> Iterator[Context]:
    """The context of each of the batches that the rows of `context` are cut into."""
    split, epoch, seed, rows, draws = context.split, context.epoch, context.seed, context.rows, context.draws
    for part in slices_of(sizes):
        yield Context(
            split, epoch, seed, rows[part], context.device, None if draws is None else draws[part], context.will_move
        )


def _cut(batch: Batch, context: Context, sizes: list[int]) -> Iterator[Part]:
    """Cuts rows that were read together into batches of these sizes."""
    if len(sizes) == 1:
        return iter([(batch, context)])
    return zip(_batches(_columns(batch, sizes)), _narrow(context, sizes), strict=True)


def _columns(batch: Batch, sizes: list[int]) -> dict[str, Iterator[Any]]:
    """The pieces of each tensor or list. Going through NumPy gives each piece a storage of its own without a copy."""
    slices = slices_of(sizes)

    def pieces(value: Any) -> Iterator[Any]:
        if isinstance(value, list):
            return map(value.__getitem__, slices)
        return map(torch.from_numpy, map(value.numpy().__getitem__, slices))

    return {key: pieces(value) for key, value in batch.items()}


def _batches(columns: dict[str, Iterator[Any]]) -> Iterator[Batch]:
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def take_rows(value: Any, rows: int | slice) -> Any:
    """One row or a slice of rows of a batch, or of a value in it."""
    if isinstance(value, Mapping):
        return {key: take_rows(item, rows) for key, item in value.items()}
    return value[rows] if isinstance(value, torch.Tensor | np.ndarray | Camera | list | tuple) else value
