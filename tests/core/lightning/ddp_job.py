"""Run by `test_ddp.py` in real processes. Each rank writes down what it was given."""

import json
import sys
from pathlib import Path

import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint
from torchmetrics import MeanMetric

from datamodules.testing import Probe, quiet_trainer
from tests.core.numbers import Numbers

GLOBAL_BATCH = 6


class Reporter(Probe):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.mean, self.means = folder, MeanMetric(), []

    def validation_step(self, batch):
        super().validation_step(batch)
        self.mean.update(batch["key"].float())

    def on_validation_epoch_end(self):
        self.means.append(self.mean.compute().item())
        self.mean.reset()

    def on_fit_end(self):
        (self.folder / f"rank{self.global_rank}.json").write_text(json.dumps(self.seen | {"means": self.means}))


def module_for(folder, world):
    split = {"split_method": "permutation", "split_file": folder / "split.json"}
    return Numbers(folder / "rows.txt", True, batch_size=GLOBAL_BATCH // world, **split)


def fit(folder, strategy, devices, nodes=1, checkpoint=None):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1, enable_version_counter=False)
    trainer = quiet_trainer(
        strategy=strategy, devices=devices, num_nodes=nodes, max_epochs=2, callbacks=saver, enable_checkpointing=True
    )
    trainer.fit(Reporter(folder), module_for(folder, devices * nodes), ckpt_path=checkpoint)


def loop(fabric, folder):
    loader = module_for(folder, fabric.world_size).train_dataloader().to(fabric.device)
    seen = [(batch["index"].tolist(), 0) for _ in range(2) for batch in loader]
    (folder / f"rank{fabric.global_rank}.json").write_text(json.dumps({"train": seen}))


if __name__ == "__main__":
    folder, strategy, devices, nodes, *checkpoint = sys.argv[1:]
    if strategy == "fabric":
        Fabric(accelerator="cpu", strategy="ddp_notebook", devices=int(devices)).launch(loop, Path(folder))
    else:
        fit(Path(folder), strategy, int(devices), int(nodes), *checkpoint)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
