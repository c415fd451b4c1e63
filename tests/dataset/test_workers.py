import multiprocessing
import os
import signal

import pytest
from lightning.pytorch import Callback

from datamodules import DatasetDataModule
from datamodules.testing import Probe, assert_same, quiet_trainer
from tests.dataset.items import Augmenting, Plain, Where, draws

OPTIONS = {"fractions": (1, 0, 0), "batch_size": 5}


def noisy_hook(batch, context):
    return batch | {"noise": draws()}


def processes_of(batches):
    return {process for batch in batches for process in batch["process"].tolist()}


@pytest.mark.parametrize(("start", "count"), [("fork", 2), ("spawn", 1)])
def test_workers_never_change_a_value(start, count):
    def epochs(**options):
        module = DatasetDataModule(Augmenting(), transform=noisy_hook, **OPTIONS, **options)
        batches = [*module.train_dataloader(), *module.train_dataloader()]
        module.teardown()
        return batches

    assert_same(epochs(num_workers=count, multiprocessing_context=start), epochs())


def test_workers_stay_for_the_next_epoch_and_stop_when_a_loop_is_left():
    before, module = set(multiprocessing.active_children()), DatasetDataModule(Where(), num_workers=2, **OPTIONS)
    first = list(module.train_dataloader())
    assert all((batch["large"] == batch["index"][:, None]).all() for batch in first)
    assert len(processes_of(first) - {os.getpid()}) == 2
    assert processes_of(module.train_dataloader()) == processes_of(first)
    for _ in module.train_dataloader():
        break
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("bare", [False, True])
def test_under_a_trainer_workers_outlast_short_epochs_and_a_look_at_the_data_and_stop_with_it(bare):
    class Watcher(Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            seen.update(processes_of([batch]))
            next(iter(trainer.train_dataloader))

    before, seen = set(multiprocessing.active_children()), set()
    trainer = quiet_trainer(max_epochs=3, limit_train_batches=2, limit_val_batches=0, callbacks=Watcher())
    module = DatasetDataModule(Where(), num_workers=2, **OPTIONS)
    trainer.fit(Probe(), module.train_dataloader() if bare else module)
    assert len(seen - {os.getpid()}) == 2
    assert set(multiprocessing.active_children()) <= before


def test_large_batches_are_the_callers_own_though_the_workers_reuse_their_memory():
    module = DatasetDataModule(Where(60), num_workers=2, **OPTIONS | {"batch_size": 2})
    held = [*module.train_dataloader(), *module.train_dataloader()]
    module.teardown()
    assert len(held) == 60
    assert all((batch["large"] == batch["index"][:, None]).all() for batch in held)


def test_a_workers_exception_keeps_its_traceback():
    def broken_transform(item):
        raise ArithmeticError("mine")

    with pytest.raises(ArithmeticError, match=r"(?s)in broken_transform.*mine"):
        list(DatasetDataModule(Plain(), train_transform=broken_transform, num_workers=1).train_dataloader())


def test_a_killed_worker_is_an_error():
    def fatal(item):
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RuntimeError, match="worker"):
        list(DatasetDataModule(Plain(), train_transform=fatal, num_workers=1).train_dataloader())
