"""What the reference models share: the loss, exact metrics, the optimiser and predictions."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import MeanMetric, MetricCollection

from datamodules import MixedDataModule
from datamodules.core.source import Batch

Values = dict[str, Tensor]


class ReferenceModel(LightningModule):
    """A subclass gives each loss and score as one value for each thing that counts, unreduced.

    Means of those are the same however the rows are spread over batches and ranks. A batch can have no
    rows, when a split has fewer rows than there are ranks.
    """

    loss_weights: ClassVar[Mapping[str, float]]
    mean_scores: ClassVar[Sequence[str]] = ()
    headline: ClassVar[str]
    """The score that the progress bar shows."""

    def __init__(self, lr: float, weight_decay: float) -> None:
        super().__init__()
        self.lr, self.weight_decay = lr, weight_decay
        self._member = ""
        names = [*(f"{name}_loss" for name in self.loss_weights), *self.mean_scores]
        self.metrics = MetricCollection(
            {name: MeanMetric(nan_strategy="disable") for name in names}, compute_groups=False
        )

    def losses(self, batch: Batch, output: Any) -> Values:
        raise NotImplementedError

    def scores(self, batch: Batch, output: Any) -> Values:
        """The values of `mean_scores`. Any other metric in `self.metrics` is updated here."""
        raise NotImplementedError

    def predictions(self, batch: Batch, output: Any) -> dict[str, list[Any]]:
        """Columns of JSON values, with one entry a row."""
        raise NotImplementedError

    def training_step(self, batch: Batch) -> Tensor:
        losses = self.losses(batch, self(batch))
        loss = torch.stack([self.loss_weights[name] * x.sum() / max(1, x.numel()) for name, x in losses.items()]).sum()
        self.log("train_loss", loss, prog_bar=True, batch_size=len(batch["index"]))
        return loss

    def validation_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        output = self(batch)
        losses = {f"{name}_loss": values for name, values in self.losses(batch, output).items()}
        for name, values in (losses | self.scores(batch, output)).items():
            self.metrics[name].update(values.float())

    test_step = validation_step

    def _log_metrics(self, split: str) -> None:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about ranks or classes with no rows
            values = {name: value for name, value in self.metrics.compute().items() if not value.isnan()}
        self.metrics.reset()
        parts = {name: values.pop(f"{name}_loss", 0.0) for name in self.loss_weights}
        values["loss"] = sum(self.loss_weights[name] * part for name, part in parts.items())
        for name, value in values.items():
            self.log(f"{split}_{name}", value, prog_bar=name == self.headline, sync_dist=True)

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def predict_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> list[dict[str, Any]]:
        columns = {"index": batch["index"].tolist(), **self.predictions(batch, self(batch))}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    @property
    def data(self) -> Any:
        """The DataModule. Of a mix, it is the member that the present batch came from, and before any the first."""
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, MixedDataModule):
            return data.members.get(self._member) or next(iter(data.members.values()))
        return data

    def on_train_batch_start(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._member = batch["source"] if isinstance(batch.get("source"), str) else ""

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start

    def configure_optimizers(self) -> Any:
        """AdamW under one cycle of the learning rate.

        The rate is a function of the step and the run's length, so a run can be resumed for more epochs.
        """
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, weight_decay=self.weight_decay)
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            return optimizer
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: one_cycle(step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_start(self) -> None:
        """A resume restores the old run's rates, which this run's `lr` and length replace."""
        for schedule in (config.scheduler for config in self.trainer.lr_scheduler_configs):
            if isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
                schedule.base_lrs = [self.lr]
                schedule.optimizer.param_groups[0]["lr"] = self.lr * schedule.lr_lambdas[0](schedule.last_epoch)


def one_cycle(done: float, peak: float = 0.3, start: float = 0.04) -> float:
    """The share of the full rate: up from `start` until `peak` of the run is done, then down to 0, by cosines."""
    if done < peak:
        return 1 - (1 - start) * (1 + math.cos(math.pi * done / peak)) / 2
    return (1 + math.cos(math.pi * min(1, (done - peak) / (1 - peak)))) / 2
