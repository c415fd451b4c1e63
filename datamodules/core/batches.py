"""From row numbers to finished batches: the collator, the built-in hook, then the user's hook."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection

from datamodules.core.context import Context
from datamodules.core.source import Batch, Hook, Source
from transforms import Camera

Part = tuple[Batch, Context]


@dataclass(frozen=True)
class BatchMaker:
    """Makes the batches of one split and epoch."""

    source: Source
    hook: Hook | None
    split: str
    epoch: int
    seed: int

    def compact(self, steps: Sequence[np.ndarray]) -> list[Part]:
        """What the collator gives for each step, as tensors."""
        return self._cut(self._read(steps), steps)

    def finished(self, steps: Sequence[np.ndarray]) -> list[Part]:
        """What the model gets at each step, made on the CPU."""
        batch, context = self._read(steps)
        parts = self._cut((self.source.finish(batch, context), context), steps)
        return parts if self.hook is None else [(self._call_hook(*part), part[1]) for part in parts]

    def finish(self, batch: Batch, context: Context) -> Batch:
        """Both hooks, on whichever device the compact batch is."""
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

    def _cut(self, whole: Part, steps: Sequence[np.ndarray]) -> list[Part]:
        """Cuts through NumPy, which gives every piece a storage of its own without a copy."""
        if len(steps) == 1:
            return [whole]
        arrays, rows = [(key, value.numpy()) for key, value in whole[0].items()], whole[1].rows
        return [
            (
                {key: torch.from_numpy(array[start:end]) for key, array in arrays},
                Context(self.split, self.epoch, self.seed, rows[start:end]),
            )
            for start, end in pairwise(accumulate(map(len, steps), initial=0))
        ]

    def _call_hook(self, batch: Batch, context: Context) -> Batch:
        if self.hook is None:
            return batch
        batch = self.hook(batch, context)
        if batch is None:
            raise TypeError("The transform returned None. It must return the batch.")
        return batch


def pin(batch: Any) -> Any:
    return apply_to_collection(batch, (torch.Tensor, Camera), lambda value: value.pin_memory())


def move(batch: Any, device: torch.device) -> Any:
    overlap = device.type == "cuda"
    return apply_to_collection(
        batch, (torch.Tensor, Camera), lambda value: value.to(device, non_blocking=overlap)
    )


def take_rows(value: Any, rows: int | slice) -> Any:
    """One row or a slice of rows of a batch, or of a value in it."""
    if isinstance(value, Mapping):
        return {key: take_rows(item, rows) for key, item in value.items()}
    return value[rows] if isinstance(value, torch.Tensor | np.ndarray | Camera | list | tuple) else value
