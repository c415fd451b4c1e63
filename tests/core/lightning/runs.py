"""A run in which everything that a resume can get wrong changes the final state."""

import random

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, seed_everything
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import TensorDataset

from datamodules import DatasetDataModule
from datamodules.testing import quiet_trainer

COUNTED = ("epoch_starts", "validations", "epoch_ends", "batch_ends")


def data(rows=30, kind=DatasetDataModule, **options):
    """Five steps an epoch, and two of validation."""
    values = torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows))
    shares = {"fractions": (0.67, 0.27, 0.06), "split_method": "permutation"}
    return kind(TensorDataset(values[:, :3], values[:, 3]), range(rows), **{"batch_size": 4, **shares, **options})


class Everything(LightningModule):
    """Dropout, batch norm, three generators, four schedulers, and a count of its hooks in its buffers."""

    def __init__(self, monitor="val"):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.monitor = monitor
        for name in COUNTED:
            self.register_buffer(name, torch.zeros(()))

    def loss(self, batch):
        parts = batch.values() if "input" not in batch else [batch]
        noise = 1 + 0.1 * (random.random() + np.random.normal() + torch.rand(()))
        return noise * sum((self.net(x["input"])[:, 0] - x["target"]).square().mean() for x in parts if x is not None)

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("train", loss, on_epoch=True, batch_size=4, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val", self.loss(batch), sync_dist=True)

    def on_train_epoch_start(self):
        self.epoch_starts += 1

    def on_validation_end(self):
        self.validations += not self.trainer.sanity_checking

    def on_train_epoch_end(self):
        self.epoch_ends += 1

    def on_train_batch_end(self, *_):
        self.batch_ends += 1

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)
        schedulers = [
            {"scheduler": ExponentialLR(optimizer, 0.99), "interval": "step"},
            {"scheduler": ExponentialLR(optimizer, 0.9)},
        ]
        for interval in ("step", "epoch"):
            plateau = ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=0.3)
            monitor = self.monitor if interval == "epoch" else "train_step"
            schedulers.append({"scheduler": plateau, "monitor": monitor, "interval": interval, "strict": False})
        return [optimizer], schedulers


class SaveAt(Callback):
    """Saves a checkpoint in each of these hooks, or only at the `nth` of those calls."""

    HOOKS = (
        "on_train_start",
        "on_train_epoch_start",
        "on_train_batch_start",
        "on_before_backward",
        "on_train_batch_end",
        "on_validation_batch_end",
        "on_validation_end",
        "on_train_epoch_end",
        "on_train_end",
    )

    def __init__(self, folder, hooks=HOOKS, nth=None):
        self.folder, self.nth, self.calls, self.saved = folder, nth, 0, []
        for hook in hooks:
            setattr(self, hook, lambda trainer, *_, hook=hook, **__: self.save(trainer, hook))

    def save(self, trainer, hook):
        if trainer.sanity_checking:
            return
        self.calls += 1
        if self.nth in (None, self.calls):
            self.saved.append(self.folder / f"{self.calls}-{hook}.ckpt")
            trainer.save_checkpoint(self.saved[-1], weights_only=False)


def run(module, checkpoint=None, model=Everything, **options):
    """Fits, and returns all that is left. A resumed run starts from other seeds, as a new process would."""
    seed_everything(1 if checkpoint is None else 2, verbose=False)
    model, trainer = model(), quiet_trainer(**options)
    trainer.fit(model, module, ckpt_path=checkpoint)
    return outcome(model, trainer)


def outcome(model, trainer):
    state = {name: value.tolist() for name, value in model.state_dict().items()}
    rates = [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers]
    return state | {"lr": rates, "global_step": trainer.global_step}
