"""Ways to see exactly what a model is given."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from datamodules.core.source import Batch
from datamodules.tensors.camera import Camera


def tensors(value: Any, name: str = "batch") -> Iterator[tuple[str, Tensor]]:
    """Every tensor within `value`, with a name for it."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Camera):
        yield from tensors({"K": value.K, "Tcw": value.Tcw}, name)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors(item, f"{name}[{key!r}]")


def assert_same(actual: Any, expected: Any, why: str = "They differ") -> None:
    """Batches, or lists of them, must have the same tensors, bit for bit."""
    left, right = dict(tensors(actual)), dict(tensors(expected))
    assert left.keys() == right.keys(), f"{why}: only one has {sorted(left.keys() ^ right.keys())[:3]}"
    for name, tensor in left.items():
        torch.testing.assert_close(tensor, right[name], rtol=0, atol=0, equal_nan=True, msg=f"{why}: {name}")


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
        flat = [tensor.flatten().double().nan_to_num() for _, tensor in tensors(batch)]
        checksum = float(sum((x * torch.arange(1, len(x) + 1, device=x.device)).sum() for x in flat))
        self.seen[stage].append((batch["index"].tolist(), checksum))
        return (self.weight - self.weight.new_tensor([checksum % 1, checksum % 7])).square().sum()

    def training_step(self, batch: Batch) -> Tensor:
        return self._note("train", batch)

    def validation_step(self, batch: Batch) -> None:
        self._note("val", batch)

    def test_step(self, batch: Batch) -> None:
        self._note("test", batch)

    def predict_step(self, batch: Batch) -> Tensor:
        self._note("predict", batch)
        return batch["index"]

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def quiet_trainer(**options: Any) -> Trainer:
    """A Trainer on one CPU that prints and writes nothing, unless `options` say otherwise."""
    silent = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(**{"accelerator": "cpu", "devices": 1, "num_sanity_val_steps": 0, **silent, **options})
