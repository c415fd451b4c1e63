"""From row numbers to finished batches: the collator, the built-in hook, then the user's hook."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection

from datamodules.core.context import Context
from datamodules.core.source import Batch, Hook, Source
from datamodules.tensors.camera import Camera

Part = tuple[Batch, Context]


@dataclass(frozen=True)
class BatchMaker:
    """Makes the batches of one split and epoch."""

    source: Source
    hook: Hook | None
    split: str
    epoch: int
    seed: int

    def compact(self, steps: Sequence[np.ndarray]) -> Iterator[Part]:
        """What the collator gives for each step, as tensors."""
        return self._cut(*self._read(steps), [len(step) for step in steps])

    def finished(self, steps: Sequence[np.ndarray]) -> Iterator[Part]:
        """What the model gets at each step, made on the CPU. Each is finished when it is asked for."""
        (batch, context), sizes = self._read(steps), [len(step) for step in steps]
        together = max(1, self.source.rows_at_once[1] // max(1, sizes[0]))
        groups = [sizes[start : start + together] for start in range(0, len(sizes), together)]
        parts = self._cut(self.source.prepare(batch, context), context, [sum(group) for group in groups])
        for group, part in zip(groups, parts, strict=True):
            for batch, context in self._cut(self.source.finish(*part), part[1], group):
                yield self._call_hook(batch, context), context

    def finished_on(self, device: torch.device, batch: Batch, context: Context) -> Batch:
        """Moves a compact batch, and runs the hooks there."""
        context.device = device
        batch = self.source.prepare(move(batch, device), context)
        return self._call_hook(self.source.finish(batch, context), context)

    def _read(self, steps: Sequence[np.ndarray]) -> Part:
        rows = np.concatenate(steps, dtype=np.int64)
        context = Context(self.split, self.epoch, self.seed, rows)
        batch = {"index": torch.from_numpy(rows.copy())}
        for key, value in self.source.read(rows, context).items():
            if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
                value = torch.from_numpy(value if value.flags.writeable else value.copy())
            batch[key] = value
        return batch, context

    def _cut(self, batch: Batch, context: Context, sizes: list[int]) -> Iterator[Part]:
        """Cuts through NumPy, which gives every piece a storage of its own without a copy."""
        if len(sizes) == 1:
            yield batch, context
            return
        arrays = [(key, value.numpy()) for key, value in batch.items()]
        for start, end in pairwise(accumulate(sizes, initial=0)):
            piece = {key: torch.from_numpy(array[start:end]) for key, array in arrays}
            yield piece, Context(self.split, self.epoch, self.seed, context.rows[start:end])

    def _call_hook(self, batch: Batch, context: Context) -> Batch:
        if self.hook is not None and (batch := self.hook(batch, context)) is None:
            raise TypeError("The transform returned None. It must return the batch.")
        return batch


def pin(batch: Any) -> Any:
    return apply_to_collection(batch, (torch.Tensor, Camera), lambda value: value.pin_memory())


def move(batch: Any, device: torch.device) -> Any:
    overlap = device.type == "cuda"
    return apply_to_collection(batch, (torch.Tensor, Camera), lambda value: value.to(device, non_blocking=overlap))


def take_rows(value: Any, rows: int | slice) -> Any:
    """One row or a slice of rows of a batch, or of a value in it."""
    if isinstance(value, Mapping):
        return {key: take_rows(item, rows) for key, item in value.items()}
    return value[rows] if isinstance(value, torch.Tensor | np.ndarray | Camera | list | tuple) else value
