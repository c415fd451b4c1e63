"""Run by `test_ranks.py`. Each scenario forks its ranks from this process, which saves their imports."""

import json
import os
import sys
import traceback
from pathlib import Path

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, OnExceptionCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.call import _interrupt
from torch.distributed.fsdp import fully_shard
from torchmetrics import CatMetric

from datamodules import DataError, DatasetDataModule
from datamodules.core.lightning import ranks
from datamodules.testing import Probe, quiet_trainer
from tests.core.lightning.runs import Everything, SaveAt, data, outcome
from tests.core.numbers import Numbers, write

TWO = {"strategy": "ddp_notebook", "devices": 2}


def report(folder, name, value):
    (folder / f"{name}.json").write_text(json.dumps(value))


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


class Means(LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.weight, self.folder, self.steps = torch.nn.Parameter(torch.ones(1)), folder, []

    def test_step(self, batch):
        self.log("constant", 1.0, sync_dist=True)
        self.log("largest", batch["input"].max() if len(batch["input"]) else 99.0, reduce_fx="max", sync_dist=True)
        self.log("mean", batch["input"].mean(), on_step=True, on_epoch=True, sync_dist=True)
        self.steps.append(float(self.trainer.logged_metrics["mean_step"]))

    def on_test_end(self):
        report(self.folder, f"steps{self.global_rank}", self.steps)


def means(folder):
    results = []
    for rows, size in ((3, 1), (13, 4)):
        module = DatasetDataModule(torch.arange(rows) + 10.0, None, fractions=(0, 0, 1), batch_size=size)
        (logged,) = quiet_trainer(**TWO).test(Means(folder), module, verbose=False)
        results.append(logged | {"steps": [read(folder, f"steps{rank}") for rank in range(2)]})
    return results


class Finish(Callback):
    def __init__(self, folder, seed):
        self.folder, self.seed = folder, seed

    def on_fit_start(self, trainer, model):
        seed_everything(self.seed + trainer.global_rank, verbose=False)

    def on_fit_end(self, trainer, model):
        if trainer.is_global_zero:
            report(self.folder, "outcome", outcome(model, trainer))


def whole_run(folder):
    def fit(*callbacks, checkpoint=None):
        seed_everything(1, verbose=False)
        callbacks = [*callbacks, Finish(folder, 10 if checkpoint is None else 20), EarlyStopping("val", 1e9, 2)]
        trainer = quiet_trainer(**TWO, max_epochs=5, accumulate_grad_batches=2, callbacks=callbacks)
        module = data(batch_size=2, sample_weights=[1 + row % 3 for row in range(30)])
        trainer.fit(Everything("train_epoch"), module, ckpt_path=checkpoint)
        return read(folder, "outcome")

    unbroken = fit(SaveAt(folder, ("on_train_batch_end", "on_train_epoch_end")))
    return [unbroken, *(fit(checkpoint=next(folder.glob(f"{number}-*.ckpt"))) for number in (3, 5, 12))]


class ByRank(Numbers):
    """Each rank reads a file of its own, as on nodes whose copies differ, and notes what set-up raises."""

    def setup(self, stage=None):
        folder, rank = Path(self.path[0]), self.trainer.global_rank
        self.path = [str(folder / f"{rank}.txt")]
        try:
            super().setup(stage)
        except DataError as error:
            report(folder, f"error{rank}", str(error))
            torch.distributed.barrier()
            raise


def errors_of(folder):
    try:
        quiet_trainer(**TWO, max_epochs=1).fit(Probe(), ByRank(folder))
    except torch.multiprocessing.ProcessRaisedException:
        return [read(folder, f"error{rank}") for rank in range(2)]


def other_data(folder):
    write(folder / "0.txt", range(10, 40))
    write(folder / "1.txt", range(39, 9, -1))
    return errors_of(folder)


def missing_data(folder):
    write(folder / "0.txt", range(30))
    return errors_of(folder)


def plain_loop(folder):
    def loop(fabric):
        try:
            next(iter(DatasetDataModule(torch.arange(20.0).roll(fabric.global_rank)).train_dataloader()))
        except DataError as error:
            report(folder, f"error{fabric.global_rank}", str(error))
        fabric.barrier()

    Fabric(accelerator="cpu", **TWO).launch(loop)
    return [read(folder, f"error{rank}") for rank in range(2)]


class Reporting(Probe):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def teardown(self, stage):
        if self.global_rank == 0:
            report(
                self.folder, stage.value, self.trainer.datamodule.groups("train" if stage == "fit" else "test").tolist()
            )


def grown_data(folder, strategy="ddp_notebook"):
    (folder / "rows").mkdir()
    write(folder / "rows/a.txt", range(100))
    module, model = Numbers(folder / "rows", split_method="permutation"), Reporting(folder)
    trainer = quiet_trainer(strategy=strategy, devices=2, max_epochs=1)
    trainer.fit(model, module)
    write(folder / "rows/b.txt", range(100, 130))
    trainer.test(model, module, verbose=False)
    return {"fit": read(folder, "fit"), "test": read(folder, "test"), "parent": module.groups("test").tolist()}


def grown_data_spawned(folder):
    return grown_data(folder, "ddp_spawn")


def one_rank_fails(folder):
    class Failing(Everything):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_rank == 0 and batch_idx == 2:
                raise OSError("only here")

    class AsInDDP(OnExceptionCheckpoint):
        """Forked ranks do not get Lightning's handling of exceptions, which `ddp` ranks do."""

        def on_exception(self, trainer, *_):
            if torch.distributed.is_initialized():  # and not in the parent, which knows nothing of the run
                super().on_exception(trainer)

        def setup(self, trainer, model, stage):
            run = trainer.fit_loop.run

            def guarded():
                try:
                    run()
                except OSError as error:
                    _interrupt(trainer, error)
                    raise

            trainer.fit_loop.run = guarded

    ranks.BRIEF_PATIENCE = 0.2
    saver = AsInDDP(folder)
    try:
        quiet_trainer(**TWO, max_epochs=1, callbacks=saver, enable_checkpointing=True).fit(
            Failing(), data(batch_size=2)
        )
    except torch.multiprocessing.ProcessRaisedException:
        return torch.load(folder / "on_exception.ckpt")["global_step"]


class Sharded(Everything):
    """Gathers its weights at every step, and has a metric that is too large for one message."""

    def configure_model(self):
        self.net[1].eval()  # batch norm cannot train on one row
        self.seen = CatMetric()
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.update(batch["index"].float().repeat(1_100_000 if batch_idx < 2 else 1))

    def on_train_end(self):
        self.net.reshard()
        self.result = [value.full_tensor().tolist() for value in self.parameters()], self.seen.compute().sum().item()


def _sharded_rank(rank, folder, port):
    os.environ |= {"LOCAL_RANK": str(rank), "MASTER_PORT": str(port)}
    results = []
    for checkpoint in (None, folder / "3-on_train_batch_end.ckpt"):
        seed_everything(1 if checkpoint is None else 2, verbose=False)
        strategy, saver = ModelParallelStrategy(2, 1), SaveAt(folder, ["on_train_batch_end"], 0 if checkpoint else 3)
        trainer = quiet_trainer(strategy=strategy, devices=2, max_epochs=1, callbacks=saver)
        trainer.fit(model := Sharded(), module := data(20, batch_size=1), ckpt_path=checkpoint)
        results.append(model.result)
    report(folder, f"rank{rank}", {"results": results, "val rows": len(module.indices("val"))})


def sharded(folder):
    torch.multiprocessing.start_processes(_sharded_rank, (folder, find_free_network_port()), 2, start_method="fork")
    return read(folder, "rank0")


if __name__ == "__main__":
    root, results = Path(sys.argv[1]), {}
    scenarios = (means, whole_run, other_data, missing_data, plain_loop, grown_data, grown_data_spawned, one_rank_fails)
    for scenario in (*scenarios, sharded):
        (root / scenario.__name__).mkdir()
        try:
            results[scenario.__name__] = scenario(root / scenario.__name__)
        except Exception:
            results[scenario.__name__] = traceback.format_exc()
    report(root, "results", results)
