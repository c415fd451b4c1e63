"""Ways to see exactly what a model is given."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
import xxhash
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from datamodules.core.source import Batch
from datamodules.tensors.camera import Camera


def leaves(value: Any, name: str = "batch", within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every tensor, array, string, number or other plain value within `value`, with a name for it.

    It looks into dicts, lists, tuples and the attributes of objects. `within` guards against one that holds itself.
    """
    parts = _parts(value)
    if parts is None:
        yield name, value
    elif id(value) not in within:
        if not parts:
            yield name, f"an empty {type(value).__name__}"
        for key, part in parts.items():
            yield from leaves(part, f"{name}[{key!r}]", (*within, id(value)))


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """What `value` is made of, or None if it is compared as a whole."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        return dict(enumerate(value))
    if isinstance(value, Camera):
        return {"K": value.K, "Tcw": value.Tcw, "hw": value.hw}
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    is_array = hasattr(value, "__array__") or hasattr(value, "__array_interface__")  # The latter is a PIL image.
    if is_array or isinstance(value, Enum | str | type) or inspect.isroutine(value):
        return None
    slots = getattr(value, "__slots__", ()) if type(value).__eq__ is object.__eq__ else ()
    return getattr(value, "__dict__", None) or {slot: getattr(value, slot, None) for slot in slots} or None


def tensors(value: Any, name: str = "batch") -> Iterator[tuple[str, Tensor]]:
    """Every tensor within `value`, with a name for it."""
    return ((place, leaf) for place, leaf in leaves(value, name) if isinstance(leaf, Tensor))


def assert_same(actual: Any, expected: Any, why: str = "They differ") -> None:
    """Batches, or lists of them, must hold the same values, bit for bit: tensors, arrays, strings and all."""
    left, right = dict(leaves(actual)), dict(leaves(expected))
    assert left.keys() == right.keys(), f"{why}: only one has {sorted(left.keys() ^ right.keys())[:3]}"
    for name, value in left.items():
        assert _is_same(value, right[name]), f"{why}: {name}"


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        try:
            torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        except AssertionError:
            return False
        return True
    if type(a) is not type(b):
        return False
    if hasattr(a, "__array__") or isinstance(a, float):
        a, b = np.asarray(a), np.asarray(b)
        same_type = a.dtype == b.dtype or a.dtype.kind == b.dtype.kind in "SU"  # The width of text may differ.
        return same_type and np.array_equal(a, b, equal_nan=a.dtype.kind in "fcmM")
    return bool(a == b)


def checksum(batch: Any) -> float:
    """A number that depends on every value of a batch, and on their order within each tensor or array."""
    total, plain = 0.0, xxhash.xxh32()
    for _, leaf in leaves(batch):
        if isinstance(leaf, Tensor):
            flat = (leaf if leaf.layout == torch.strided else leaf.to_dense()).flatten().double().nan_to_num()
            total += float((flat * torch.arange(1, len(flat) + 1, device=flat.device)).sum())
        elif hasattr(leaf, "__array__"):
            plain.update(ascii(np.asarray(leaf).tolist()).encode())
        elif " at 0x" not in (text := ascii(leaf)) or isinstance(leaf, str):  # An address differs from run to run.
            plain.update(text.encode())
    return total + plain.intdigest() / 2**20


def _row_numbers(batch: Any) -> Tensor:
    """A batch's `index`. One that is just what a collator returned has none."""
    return batch["index"] if isinstance(batch, Mapping) and "index" in batch else torch.empty(0, dtype=torch.int64)


class Probe(LightningModule):
    """A deterministic model whose weights depend on every value of every batch, and on their order.

    `seen` holds, for each stage, the rows of each batch and a checksum of its values.
    """

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))
        self.seen: dict[str, list[tuple[list[int], float]]] = {
            stage: [] for stage in ("train", "val", "test", "predict")
        }

    def _note(self, stage: str, batch: Batch) -> Tensor:
        total = checksum(batch)
        self.seen[stage].append((_row_numbers(batch).tolist(), total))
        return (self.weight - self.weight.new_tensor([total % 1, total % 7])).square().sum()

    def training_step(self, batch: Batch) -> Tensor:
        return self._note("train", batch)

    def validation_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._note("val", batch)

    def test_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._note("test", batch)

    def predict_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        self._note("predict", batch)
        return _row_numbers(batch)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def quiet_trainer(**options: Any) -> Trainer:
    """A Trainer on one CPU that prints and writes nothing, unless `options` say otherwise."""
    silent = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(**{"accelerator": "cpu", "devices": 1, "num_sanity_val_steps": 0, **silent, **options})
