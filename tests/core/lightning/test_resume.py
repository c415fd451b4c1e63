import signal
import subprocess
import sys

import pytest
import torch
from lightning.pytorch import Callback

from datamodules.testing import Probe, quiet_trainer
from tests.conftest import ROOT
from tests.core.numbers import Numbers, write


class Scheduled(Probe):
    """Asks for the length of the run, which makes Lightning set up the loader before it restores its loops."""

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        assert self.trainer.estimated_stepping_batches > 0
        by_step, by_epoch = (torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma) for gamma in (0.97, 0.8))
        return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_epoch]


class SaveEverywhere(Callback):
    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, model, *_, **__):
        if not trainer.sanity_checking:
            file = self.folder / f"{len(self.saved)}.ckpt"
            trainer.save_checkpoint(file, weights_only=False)
            self.saved.append((file, len(model.seen["train"])))

    on_train_batch_start = on_train_batch_end = on_validation_end = on_train_epoch_start = on_train_epoch_end = save


@pytest.fixture
def make(tmp_path):
    file = write(tmp_path / "rows.txt", range(22))
    return lambda **options: Numbers(
        file, **{"batch_size": 4, "split_method": "permutation", **options}
    )  # 17 training rows: 5 steps


def fit(module, checkpoint=None, model=Probe, **options):
    model, trainer = model(), quiet_trainer(**options)
    trainer.fit(model, module, ckpt_path=checkpoint)
    return model, trainer


def assert_continues(resumed, unbroken, done, replay=0):
    (model, trainer), (expected, full) = resumed, unbroken
    first = len(expected.seen["train"]) - len(model.seen["train"])
    assert done - replay <= first <= done
    assert model.seen["train"] == expected.seen["train"][first:]
    assert torch.equal(model.weight, expected.weight)
    assert trainer.global_step == full.global_step


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 2},
        {"max_steps": 12},
        {"max_epochs": 2, "accumulate_grad_batches": 2},
        {"max_steps": 5, "accumulate_grad_batches": 3, "val_check_interval": 2},
        {"max_epochs": 2, "val_check_interval": 2, "num_sanity_val_steps": 1},
        {"max_epochs": 3, "limit_train_batches": 3},
        {"max_steps": 7, "limit_train_batches": 0.5, "limit_val_batches": 0},
        {"max_steps": 9, "val_check_interval": 3, "check_val_every_n_epoch": None},
        {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1},
        {"max_epochs": 2, "overfit_batches": 2},
        {"max_epochs": 3, "model": Scheduled},
    ],
    ids=str,
)
def test_resume_from_every_save_point_ends_with_identical_weights(make, tmp_path, options):
    saver = SaveEverywhere(tmp_path)
    unbroken = fit(make(num_workers=2, bucket=True), callbacks=saver, **options)
    for file, done in saver.saved:
        resumed = fit(make(num_workers=0, bucket=True), file, **options)
        assert_continues(resumed, unbroken, done, replay=options.get("accumulate_grad_batches", 1) - 1)


@pytest.mark.parametrize("stop", [2, 5, 7])
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 15}], ids=str)
def test_a_run_that_max_steps_stopped_continues_where_it_stopped(make, tmp_path, stop, limit):
    module = make()
    _, trainer = fit(module, max_steps=stop)
    next(iter(module.train_dataloader()))  # a look at the data afterwards must not move the checkpoint
    trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    assert_continues(fit(make(), tmp_path / "stopped.ckpt", **limit), fit(make(), **limit), stop)


def test_a_resumed_run_can_be_resumed_again(make, tmp_path):
    first, second = SaveEverywhere(tmp_path / "first"), SaveEverywhere(tmp_path / "second")
    unbroken = fit(make(), max_epochs=3, callbacks=first)
    fit(make(), next(file for file, done in first.saved if done == 5), max_epochs=3, callbacks=second)
    for file, done in second.saved:
        assert_continues(fit(make(), file, max_epochs=3), unbroken, 5 + done)


def test_validation_and_logged_steps_carry_on_as_in_an_unbroken_run(make, tmp_path):
    class Notes(Callback):
        def __init__(self):
            self.events = []

        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            self.events.append((trainer.current_epoch, batch_idx, trainer.fit_loop.epoch_loop._batches_that_stepped))

        def on_validation_end(self, trainer, model):
            self.events.append(("val", trainer.global_step))

    options = {"max_steps": 12, "val_check_interval": 3, "check_val_every_n_epoch": None}
    saver, expected = SaveEverywhere(tmp_path), Notes()
    fit(make(), callbacks=[saver, expected], **options)
    for file, _ in saver.saved[:-4:2]:
        fit(make(), file, callbacks=(notes := Notes()), **options)
        assert notes.events == expected.events[-len(notes.events) :]


@pytest.mark.parametrize("size", [1, 3, 7, 32])
@pytest.mark.parametrize("bucket", [False, True])
def test_resume_with_another_batch_size_repeats_and_skips_no_row(make, tmp_path, size, bucket):
    before, trainer = fit(make(batch_size=2, bucket=bucket), max_steps=6)
    trainer.save_checkpoint(tmp_path / "six.ckpt")
    after, _ = fit(make(batch_size=size, bucket=bucket), tmp_path / "six.ckpt", max_epochs=2)
    rows = [row for batch, _ in before.seen["train"] + after.seen["train"] for row in batch]
    assert sorted(rows[:17]) == sorted(rows[17:]) == make().indices("train").tolist()


def test_a_subclass_resumes_from_the_checkpoint_of_its_parent(make, tmp_path):
    class Renamed(Numbers):
        pass

    fit(make(), max_steps=3)[1].save_checkpoint(tmp_path / "three.ckpt")
    module = Renamed(make().path, batch_size=4, split_seed=5)
    assert_continues(fit(module, tmp_path / "three.ckpt", max_epochs=2), fit(make(), max_epochs=2), 3)


def test_a_loader_handed_to_the_trainer_resumes_too(make, tmp_path):
    saver = SaveEverywhere(tmp_path)
    unbroken = fit(make().train_dataloader(), max_epochs=2, callbacks=saver, limit_val_batches=0)
    for done in (2, 5, 7):
        file = next(file for file, seen in saver.saved if seen == done)
        assert_continues(fit(make().train_dataloader(), file, max_epochs=2, limit_val_batches=0), unbroken, done)


KILLED = """
import os, signal, sys
from lightning.pytorch.callbacks import ModelCheckpoint
from datamodules.testing import Probe, quiet_trainer
from tests.core.numbers import Numbers

class Doomed(Probe):
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 8:
            os.kill(os.getpid(), signal.SIGKILL)

saver = ModelCheckpoint(sys.argv[1], "last", every_n_train_steps=7)
trainer = quiet_trainer(max_epochs=3, callbacks=saver, enable_checkpointing=True)
trainer.fit(Doomed(), Numbers(sys.argv[1], batch_size=4, split_method="permutation"))
"""


def test_resume_after_the_process_is_killed(make, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=ROOT).returncode == -signal.SIGKILL
    assert_continues(fit(make(), tmp_path / "last.ckpt", max_epochs=3), fit(make(), max_epochs=3), 7)
