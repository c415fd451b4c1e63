"""Temperature scaling for the decisions model: one number that makes its confidence match its accuracy on val."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from datamodules.core.errors import log

LOWEST, HIGHEST = 0.02, 50.0
INVERSE_TEMPERATURES = np.geomspace(1 / HIGHEST, 1 / LOWEST, 257)


class TemperatureFit:
    """Finds the temperature of least cross-entropy from sums over rows, which add up across batches and ranks.

    Cross-entropy is convex in the inverse temperature. Its slope is summed at each point of a fine grid, and the
    answer is where that slope crosses zero. No logits are kept.
    """

    def __init__(self, device: torch.device) -> None:
        self._grid = torch.tensor(INVERSE_TEMPERATURES, dtype=torch.float32, device=device)
        self.sums = torch.zeros(len(self._grid) + 2, device=device)
        """The slopes; what uniform targets would add to each of them; and the number of labelled rows."""

    def update(self, logits: Tensor, real: Tensor, targets: Tensor) -> None:
        """All are (rows, options). `real` is false for padding, and the targets of a row with no label are zeros."""
        logits = logits - logits.amax(1, keepdim=True)
        values, labelled = logits * real, targets.sum(1)
        expected = ((self._grid[:, None, None] * logits).softmax(2) * values).sum(2)
        observed, uniform = (targets * values).sum(1), values.sum(1) / real.sum(1)
        self.sums[:-2] += (expected * labelled - observed).sum(1)
        self.sums[-2] += (observed - uniform * labelled).sum()
        self.sums[-1] += labelled.sum()

    def temperature(self, trainer: Trainer | None = None) -> float | None:
        """Over all of the trainer's ranks, each of which must call this. None if no row had a label."""
        sums = self.sums if trainer is None else trainer.strategy.reduce(self.sums.clone(), reduce_op="sum")
        *slopes, to_uniform, rows = sums.tolist()
        if not rows or not math.isfinite(sum(slopes)):
            return None
        if slopes[-1] <= 0 and to_uniform <= 0:  # the model has no preference at all
            return 1.0
        if slopes[-1] <= 0:
            # With no mistake in val, the best fit would be certainty. The targets are smoothed by 1 / (rows + 2),
            # the chance of a mistake by the rule of succession.
            slopes = [slope + to_uniform / (rows + 2) for slope in slopes]
        return float(1 / np.interp(0, np.maximum.accumulate(slopes), INVERSE_TEMPERATURES))


class CalibrateLastWeights(Callback):
    """Fits the temperature after the last step of a run, in a pass of its own over val.

    The model refits it at every validation, but a run can end without one. This comes before any checkpoint of
    that step is written, because Lightning calls checkpoint callbacks last.
    """

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        ends_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        if trainer.global_step == trainer.max_steps or (ends_epoch and trainer.current_epoch + 1 == trainer.max_epochs):
            self._calibrate(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._calibrate(trainer, pl_module)

    def _calibrate(self, trainer: Any, model: Any) -> None:
        if getattr(model, "calibrated_at", trainer.global_step) == trainer.global_step:
            return
        fit = TemperatureFit(model.device)
        with isolate_rng(), evaluating(model):
            for batch in _val_batches(trainer):
                batch = trainer.strategy.batch_to_device(trainer.precision_plugin.convert_input(batch))
                with trainer.precision_plugin.val_step_context():
                    logits = trainer.strategy.model(batch)  # through the strategy's wrapper, which may hold the weights
                model.add_to_fit(fit, batch, logits)
        if not model.adopt(fit):
            log.warning("Val has no labelled rows, so the model's probabilities are not calibrated.")


def _val_batches(trainer: Any) -> Iterator[Any]:
    """As many as a validation takes, or all of them if validation is turned off."""
    loaders = trainer.val_dataloaders
    if loaders is None and trainer.datamodule is not None:
        loaders = trainer.datamodule.val_dataloader()
    limit = trainer.limit_val_batches
    for loader in [] if loaders is None else CombinedLoader(loaders).flattened:
        count = int(limit * len(loader)) if isinstance(limit, float) else limit
        yield from islice(loader, count or None)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients. Each module gets its own mode back afterwards."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
