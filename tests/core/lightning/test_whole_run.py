"""A resumed run ends as the unbroken one does: weights, statistics, learning rate and the count of each hook."""

import os
import signal

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback, LightningDataModule, seed_everything
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    RichProgressBar,
    TQDMProgressBar,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader

from datamodules import DatasetDataModule
from datamodules.testing import quiet_trainer
from tests.core.lightning.runs import Everything, SaveAt, data, outcome, run
from tests.core.numbers import Numbers, write

STEPS = ("on_train_batch_end", "on_train_epoch_end")


def assert_every_save_point_continues(folder, make, hooks=STEPS, callbacks=list, **options):
    saver = SaveAt(folder, hooks)
    unbroken = run(make(), callbacks=[saver, *callbacks()], **options)
    assert saver.saved
    for file in saver.saved:
        assert run(make(), file, callbacks=callbacks(), **options) == unbroken, file.name
    return unbroken


def test_every_moment_of_a_run_is_a_save_point(tmp_path):
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "val_check_interval": 3}
    assert assert_every_save_point_continues(tmp_path, data, SaveAt.HOOKS, **options)["epoch_ends"] == 2


SETTINGS = st.fixed_dictionaries(
    {"accumulate_grad_batches": st.integers(1, 3), "num_sanity_val_steps": st.integers(0, 1)},
    optional={"limit_train_batches": st.integers(3, 4), "reload_dataloaders_every_n_epochs": st.integers(1, 2)},
)
LIMITS = st.sampled_from([{"max_epochs": 3}, {"max_steps": 7}, {"max_steps": 10, "max_epochs": 3}])
VALIDATION = st.sampled_from(
    [
        {},
        {"val_check_interval": 2},
        {"val_check_interval": 0.5},
        {"check_val_every_n_epoch": 2},
        {"val_check_interval": 4, "check_val_every_n_epoch": None},
    ]
)
CALLBACKS = {
    "stop on val": lambda: EarlyStopping("val", min_delta=0.5, patience=2, strict=False),
    "stop on train": lambda: EarlyStopping("train_epoch", 0.5, 1, check_on_train_epoch_end=True),
}


@settings(max_examples=30, phases=[Phase.generate])
@given(SETTINGS, LIMITS, VALIDATION, st.sets(st.sampled_from(list(CALLBACKS))), st.booleans(), st.integers(0, 10**6))
def test_any_settings_resume_from_any_moment(tmp_path_factory, options, limit, validation, names, on_train, moment):
    def fit(*savers, checkpoint=None):
        callbacks = [*savers, *(CALLBACKS[name]() for name in sorted(names))]
        model = lambda: Everything("train_epoch" if on_train else "val")  # noqa: E731
        return run(data(), checkpoint, model, callbacks=callbacks, **options, **limit, **validation)

    folder = tmp_path_factory.mktemp("run")
    unbroken = fit(counter := SaveAt(folder, nth=0))
    assert fit(saver := SaveAt(folder, nth=1 + moment % counter.calls)) == unbroken
    assert fit(checkpoint=saver.saved[0]) == unbroken, saver.saved[0].name


@pytest.mark.parametrize("when", [{"every_n_train_steps": 1}, {}, {"save_on_train_epoch_end": False}], ids=str)
def test_lightnings_own_checkpoints_continue_and_early_stopping_holds(tmp_path, when):
    def stopper():
        return EarlyStopping("val", min_delta=1e9, patience=2)

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    unbroken = run(data(), max_epochs=9, callbacks=[stopper(), saver], enable_checkpointing=True)
    assert unbroken["epoch_ends"] == 3
    for file in tmp_path.glob("*.ckpt"):
        assert run(data(), file, max_epochs=9, callbacks=stopper()) == unbroken, file.name


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_progress_bars_and_loggers_bear_a_resume_into_the_middle_of_their_hooks(tmp_path, bar):
    def callbacks():
        return [bar(), LearningRateMonitor()]

    options = {"logger": CSVLogger(tmp_path), "enable_progress_bar": True, "limit_train_batches": 2, "max_epochs": 2}
    hooks = ("on_train_epoch_start", "on_validation_end", *STEPS)
    assert_every_save_point_continues(tmp_path, data, hooks, callbacks, **options)


def test_one_epoch_jobs_in_a_row_decay_the_rate_as_one_job_does(tmp_path):
    last = None
    for epochs in range(1, 5):
        saver = ModelCheckpoint(tmp_path / str(epochs), "last")
        result = run(data(), last, max_epochs=epochs, callbacks=saver, enable_checkpointing=True)
        last = saver.best_model_path
    assert result == run(data(), max_epochs=4)


class StopAt(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 7


@pytest.mark.parametrize("stop", [{"max_steps": 7}, {"max_epochs": 4, "callbacks": [StopAt()]}], ids=["steps", "time"])
def test_the_extra_checks_at_a_stop_in_mid_epoch_leave_no_trace(tmp_path, stop):
    class Quiet(Everything):
        on_validation_end = on_train_epoch_end = lambda self: None

    def stopper():
        return EarlyStopping("val", min_delta=1e9, patience=2)

    saver = ModelCheckpoint(tmp_path, "last")
    callbacks = [stopper(), saver, *stop.get("callbacks", [])]
    assert run(data(), model=Quiet, **stop | {"callbacks": callbacks}, enable_checkpointing=True)["global_step"] == 7
    unbroken = run(data(), model=Quiet, max_epochs=4, callbacks=stopper())
    assert run(data(), saver.best_model_path, Quiet, max_epochs=4, callbacks=stopper()) == unbroken


def test_a_second_fit_finishes_the_epoch_that_the_first_left():
    seen = []

    class Watched(Everything):
        def on_train_batch_start(self, batch, batch_idx):
            seen.append((self.current_epoch, batch_idx, batch["index"].tolist()))

    run(data(), model=Watched, max_steps=10)
    expected, model, module, trainer = seen.copy(), Watched(), data(), quiet_trainer(max_steps=3)
    seen.clear()
    trainer.fit(model, module)
    trainer.fit_loop.epoch_loop.max_steps = 10
    trainer.fit(model, module)
    assert seen == expected


def failing_in(hook, nth, after, how):
    def fail_once(self, *arguments, **options):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls == nth and not after:
            how()
        result = getattr(Everything, hook)(self, *arguments, **options)
        if self.calls == nth and after:
            how()
        return result

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        return fail_once(self, epoch, batch_idx, optimizer, optimizer_closure)

    def lr_scheduler_step(self, scheduler, metric):
        return fail_once(self, scheduler, metric)

    named = {"optimizer_step": optimizer_step, "lr_scheduler_step": lr_scheduler_step}
    return type("Failing", (Everything,), {hook: named.get(hook, fail_once)})


def interrupt():
    raise KeyboardInterrupt


def resumed_after_interrupt(folder, model):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        run(data(), model=model, max_epochs=2, callbacks=OnExceptionCheckpoint(folder), enable_checkpointing=True)
    signal.signal(signal.SIGINT, handler)
    return run(data(), folder / "on_exception.ckpt", max_epochs=2)


@pytest.mark.parametrize(
    ("hook", "nth", "after"),
    [
        *[("optimizer_step", nth, after) for nth in (2, 5) for after in (False, True)],
        *[("lr_scheduler_step", nth, after) for nth in (3, 10, 11, 12) for after in (False, True)],
        ("on_after_backward", 3, False),
        ("on_train_batch_end", 5, True),
        ("on_validation_batch_end", 1, False),
        ("on_train_epoch_end", 1, False),
        ("on_train_epoch_start", 2, False),
    ],
)
def test_an_exception_anywhere_applies_no_batch_and_no_scheduler_twice(tmp_path, hook, nth, after):
    resumed = resumed_after_interrupt(tmp_path, failing_in(hook, nth, after, interrupt))
    assert resumed | {"batch_ends": 0} == run(data(), max_epochs=2) | {"batch_ends": 0}


def test_ctrl_c_in_the_middle_of_an_update_waits_for_the_end_of_the_batch(tmp_path):
    model = failing_in("on_before_optimizer_step", 3, False, lambda: os.kill(os.getpid(), signal.SIGINT))
    assert resumed_after_interrupt(tmp_path, model) == run(data(), max_epochs=2)
    assert torch.load(tmp_path / "on_exception.ckpt")["global_step"] == 3


def test_an_accumulation_schedule_resumes(tmp_path):
    def callbacks():
        return [GradientAccumulationScheduler({0: 3, 1: 2})]

    assert assert_every_save_point_continues(tmp_path, data, callbacks=callbacks, max_epochs=2)["global_step"] == 5


class Manual(Everything):
    """Steps after every other batch, by its own count."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2 or self.trainer.is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return super().configure_optimizers()[0]


class TwoBatchesAStep(Everything):
    def training_step(self, dataloader_iter):
        return sum(self.loss(batch) for _, (batch, *_) in zip(range(2), dataloader_iter, strict=False))


@pytest.mark.parametrize("model", [Manual, TwoBatchesAStep])
def test_steps_and_batches_need_not_be_one_to_one(tmp_path, model):
    assert assert_every_save_point_continues(tmp_path, data, model=model, max_epochs=2)["global_step"] == 6


@pytest.mark.parametrize("every", [1, 2])
def test_a_batch_size_that_follows_the_epoch_resumes(tmp_path, every):
    class Growing(DatasetDataModule):
        def train_dataloader(self):
            self.batch_size = (4, 7, 10, 20)[self.trainer.current_epoch]
            return super().train_dataloader()

    options = {"max_epochs": 4, "reload_dataloaders_every_n_epochs": every}
    assert_every_save_point_continues(tmp_path, lambda: data(kind=Growing), **options)


class Foreign(LightningDataModule):
    def __init__(self, mode):
        super().__init__()
        self.mode, self.long, self.short = mode, data(), data(12)

    def train_dataloader(self):
        return CombinedLoader({"long": self.long.train_dataloader(), "short": self.short.train_dataloader()}, self.mode)

    def val_dataloader(self):
        return self.long.val_dataloader()


@pytest.mark.parametrize("mode", ["max_size_cycle", "min_size", "max_size"])
def test_combined_loaders_in_another_datamodule_resume(tmp_path, mode):
    assert_every_save_point_continues(tmp_path, lambda: Foreign(mode), max_epochs=2)


def test_each_cycle_of_the_shorter_loader_has_a_new_order_and_new_random_numbers():
    seen = []

    class Watched(Everything):
        def on_train_batch_start(self, batch, batch_idx):
            seen.append(dict(zip(batch["short"]["index"].tolist(), batch["short"]["noise"].tolist(), strict=True)))

    module = Foreign("max_size_cycle")
    module.short = data(12, transform=lambda batch, context: batch | {"noise": context.random()})
    run(module, model=Watched, max_epochs=1)
    first, second = seen[0] | seen[1], seen[2] | seen[3]
    assert sorted(first) == sorted(second)
    assert list(first) != list(second)
    assert not set(first.values()) & set(second.values())


def test_a_bare_loader_resumes_when_the_model_asks_for_the_length_of_the_run(tmp_path):
    class Asking(Everything):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 10
            return super().configure_optimizers()

    for model in (Everything, Asking):
        options = {"model": model, "max_epochs": 2, "limit_val_batches": 0}
        assert_every_save_point_continues(tmp_path, lambda: data().train_dataloader(), **options)


def test_a_companion_without_a_length_makes_lightning_read_ahead_and_loses_nothing(tmp_path):
    class Endless:
        def __iter__(self):
            return iter(lambda: None, 0)

    def make():
        return CombinedLoader({"ours": data().train_dataloader(), "other": Endless()}, "min_size")

    assert assert_every_save_point_continues(tmp_path, make, max_epochs=2, limit_val_batches=0)["global_step"] == 10


@pytest.mark.parametrize("where", ["auto", "loader", "device"])
def test_a_hook_that_draws_from_global_generators_resumes_on_threads(tmp_path, where):
    def hook(batch, context):
        values = torch.randn(len(batch["index"]), 4)
        return {"index": batch["index"], "input": values[:, :3], "target": values[:, 3]}

    def make(num_workers=2):
        options = {"transform": hook, "transform_on": where, "split_method": "permutation"}
        return Numbers(write(tmp_path / "rows.txt", range(20)), batch_size=4, num_workers=num_workers, **options)

    assert assert_every_save_point_continues(tmp_path, make, max_epochs=1) == run(make(0), max_epochs=1)


def test_saving_after_a_test_still_names_the_place_where_fit_stopped(tmp_path):
    seed_everything(1, verbose=False)
    model, module, trainer = Everything(), data(), quiet_trainer(max_epochs=1)
    trainer.fit(model, module)
    trainer.validate(model, module, verbose=False)
    trainer.save_checkpoint(tmp_path / "later.ckpt", weights_only=False)
    assert outcome(model, trainer)["validations"] == 2
    assert run(data(), tmp_path / "later.ckpt", max_epochs=2) == run(data(), max_epochs=2) | {"validations": 3}
