"""A resumed run ends as the unbroken one does with torchmetrics objects, and with Lightning's other callbacks."""

import os
import signal

import pytest
import torch
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    BatchSizeFinder,
    EMAWeightAveraging,
    LearningRateFinder,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
)
from torch.optim.swa_utils import SWALR
from torchmetrics import CatMetric, MaxMetric, MeanMetric, MetricCollection
from torchmetrics.classification import BinaryPrecision, BinaryRecall

from tests.core.lightning.runs import Everything, SaveAt, data, run


class Measuring(Everything):
    """Uses metrics in each of the usual ways, and adds up what they give."""

    def __init__(self):
        super().__init__("logged")
        self.logged, self.at_the_end, self.in_validation = MeanMetric(), MeanMetric(), MeanMetric()
        self.by_hand, self.best = CatMetric(), MaxMetric()
        self.sharing_state = MetricCollection([BinaryPrecision(), BinaryRecall()])
        self.register_buffer("results", torch.zeros(5))

    def training_step(self, batch):
        loss = super().training_step(batch)
        for metric in (self.logged, self.at_the_end, self.by_hand):
            metric.update(loss.detach())
        self.sharing_state.update(batch["input"][:, 0] > 0, batch["target"] > 0)
        self.log("logged", self.logged, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.in_validation.update(self.loss(batch))
        self.log("val", self.in_validation)

    def on_validation_epoch_end(self):
        self.best.update(-self.in_validation.compute())

    def on_train_epoch_end(self):
        self.log("at_the_end", self.at_the_end)
        logged = [self.trainer.callback_metrics[name] for name in ("logged", "at_the_end")]
        recall = self.sharing_state.compute()["BinaryRecall"]
        self.results += torch.stack([*logged, self.by_hand.compute().sum(), self.best.compute(), recall])
        self.by_hand.reset()


def test_torchmetrics_objects_keep_what_they_have_collected(tmp_path):
    options = {"max_epochs": 2, "limit_train_batches": 3, "accumulate_grad_batches": 2, "num_sanity_val_steps": 0}
    saver = SaveAt(tmp_path, ("on_train_batch_end", "on_validation_batch_end", "on_validation_end"))
    savers = [saver, ModelCheckpoint(tmp_path, "first", every_n_epochs=1, save_top_k=-1)]
    unbroken = run(data(), model=Measuring, callbacks=savers, enable_checkpointing=True, **options)
    for file in [*saver.saved[:7], tmp_path / "first.ckpt"]:
        assert run(data(), file, Measuring, **options) == unbroken, file.name


class OneScheduler(Everything):
    def __init__(self):
        super().__init__()
        self.backbone = self.net[:2]

    def configure_optimizers(self):
        return torch.optim.Adam([value for value in self.parameters() if value.requires_grad], 0.01)


@pytest.mark.parametrize(
    "callback",
    [
        lambda: StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=3),
        lambda: EMAWeightAveraging(decay=0.9),
        lambda: BackboneFinetuning(1, train_bn=False),
    ],
    ids=["stochastic averaging", "moving average", "fine-tuning"],
)
@pytest.mark.parametrize("when", [{"every_n_train_steps": 1}, {}], ids=["steps", "epochs"])
def test_a_callback_that_changes_the_weights_resumes(tmp_path, callback, when):
    if isinstance(callback(), StochasticWeightAveraging) and "state_dict" not in vars(SWALR):
        pytest.skip("this version of torch cannot load its own SWALR with weights_only")
    options = {"model": OneScheduler, "max_epochs": 3, "limit_train_batches": 2, "limit_val_batches": 1}
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    unbroken = run(data(), callbacks=[callback(), saver], enable_checkpointing=True, **options)
    files = sorted(tmp_path.glob("*.ckpt"))
    assert len(files) >= 3
    for file in files:
        assert run(data(), file, callbacks=callback(), **options) == unbroken, file.name


class Tuned(OneScheduler):
    """Its loss reads `lr`, as a warm-up that is written by hand does."""

    lr = 0.01

    def training_step(self, batch):
        return super().training_step(batch) + self.lr * self.net[0].bias.sum()


def rate_finder():
    return LearningRateFinder(1e-4, 0.1, num_training_steps=14, early_stop_threshold=None)


@pytest.mark.parametrize("finder", [rate_finder, lambda: BatchSizeFinder(steps_per_trial=1, init_val=3, max_trials=2)])
def test_a_resumed_run_takes_what_a_finder_has_found(tmp_path, finder):
    options = {"model": Tuned, "max_epochs": 5, "limit_val_batches": 0, "default_root_dir": tmp_path}
    saver = SaveAt(tmp_path, ["on_train_batch_end"], nth=5)
    unbroken = run(first := data(), callbacks=[finder(), saver], **options)
    assert first.batch_size != 4 or unbroken["lr"] != [0.01]
    assert run(data(), saver.saved[0], callbacks=(again := finder()), **options) == unbroken
    assert not {"lr_find", "scale_batch_size"} & vars(again).keys()


def test_a_finder_is_refused_when_bare_loaders_are_resumed(tmp_path):
    options = {"model": Tuned, "max_epochs": 1, "limit_val_batches": 0, "default_root_dir": tmp_path}
    run(data().train_dataloader(), callbacks=(saver := SaveAt(tmp_path, ["on_train_batch_end"], nth=2)), **options)
    with pytest.raises(RuntimeError, match="would start this resumed run afresh"):
        run(data().train_dataloader(), saver.saved[0], callbacks=rate_finder(), **options)
    assert list(tmp_path.glob("*.ckpt")) == saver.saved


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_validation_end", "on_train_epoch_end"])
def test_a_run_that_sigterm_ends_loses_no_epoch(tmp_path, hook):
    class Terminating(SaveAt):
        def save(self, trainer, hook):
            if not trainer.sanity_checking:
                os.kill(os.getpid(), signal.SIGTERM)

    callbacks = [Terminating(tmp_path, [hook]), OnExceptionCheckpoint(tmp_path)]
    with pytest.raises(SystemExit):
        run(data(), max_epochs=2, callbacks=callbacks, enable_checkpointing=True)
    assert run(data(), tmp_path / "on_exception.ckpt", max_epochs=2) == run(data(), max_epochs=2)


def test_a_bare_loaders_checkpoint_from_the_first_release_continues_with_the_next_epoch(tmp_path):
    """Such a checkpoint has the loader's position, and no save point."""
    seen = []

    class Watched(OneScheduler):
        def on_train_batch_start(self, batch, batch_idx):
            seen.append((self.current_epoch, batch_idx, self.global_step, batch["index"].tolist()))

    options, saver = {"max_steps": 7, "limit_val_batches": 0}, ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    run(data().train_dataloader(), None, Watched, callbacks=saver, enable_checkpointing=True, **options)
    checkpoint = torch.load(file := tmp_path / "step=5.ckpt")
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]["save_point"]
    torch.save(checkpoint, file)
    run(data().train_dataloader(), file, Watched, **options)
    assert seen[7:] == seen[5:7]
