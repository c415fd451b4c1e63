import signal
import threading
import time
import traceback

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import datamodules
from datamodules import DataError
from datamodules.core import threads
from datamodules.core.samples import SOURCES
from datamodules.testing import assert_same
from datamodules.testing.contract import add_noise, rows_of
from tests.core.lightning.test_lightning import readers
from tests.core.numbers import Numbers, write
from tests.core.test_threads import Scripted


@pytest.fixture
def make(tmp_path_factory):
    file = write(tmp_path_factory.mktemp("data") / "rows.txt", range(40))
    return lambda **options: Numbers(
        file, **{"batch_size": 5, "num_workers": 2, "split_method": "permutation", **options}
    )


def test_an_error_on_a_reading_thread_arrives_with_its_own_traceback(make):
    def broken_hook(batch, context):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        list(make(transform=broken_hook).train_dataloader())
    assert traceback.extract_tb(caught.tb)[-1].name == "broken_hook"
    assert not readers()


def test_ctrl_c_while_waiting_for_a_batch_leaves_no_thread(make):
    def interrupt(batch, context):
        if batch["index"][0] == first:
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return batch

    first = next(iter(make().train_dataloader()))["index"][0]
    with pytest.raises(KeyboardInterrupt):
        list(make(transform=interrupt).train_dataloader())
    assert not readers()


def test_a_pass_that_was_left_early_counts_as_an_epoch(make):
    loader, expected = make().train_dataloader(), make().train_dataloader()
    next(iter(loader))
    expected.set_epoch(1)
    assert_same(list(loader), list(expected))


def test_drop_last_leaves_out_only_the_short_training_batch(make):
    module = make(drop_last=True)
    assert [len(batch["index"]) for batch in module.train_dataloader()] == [5] * 6
    assert len(rows_of(module.val_dataloader())) == 4
    with pytest.raises(DataError, match=r"32 training row.*batch_size=64"):
        len(make(drop_last=True, batch_size=64).train_dataloader())


def test_reading_threads_do_not_start_teams_of_their_own_or_limit_the_caller():
    torch.set_num_threads(2)
    try:
        assert list(threads.map_ahead(lambda _: torch.get_num_threads(), range(4), 2)) == [1] * 4
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_ranks_on_one_machine_share_its_cores(monkeypatch):
    monkeypatch.setattr(threads, "cores", lambda: 16)
    assert [threads.automatic_threads(ranks) for ranks in (1, 4, 8, 32)] == [8, 4, 2, 1]


def test_a_dataset_works_row_by_row_and_in_spawned_workers(make):
    module = make(transform=add_noise)
    dataset, expected = module.dataset("val"), list(module.val_dataloader())
    assert_same([default_collate(list(dataset))], expected)
    assert_same(list(DataLoader(dataset, 5, num_workers=1, multiprocessing_context="spawn")), expected)


@pytest.mark.parametrize("workers", [None, 0, 1, 2])
@pytest.mark.parametrize("batch_size", [3, 7, 40])
def test_batches_are_the_same_however_many_rows_are_read_and_finished_at_once(arguments, workers, batch_size):
    module, plain = (
        datamodules.Drop7DataModule(**arguments("drop7"), batch_size=batch_size, num_workers=n) for n in (workers, 0)
    )
    vars(module.source).update(rows_per_read=50, rows_per_finish=16)
    vars(plain.source).update(rows_per_read=0, rows_per_finish=0)
    assert_same(list(module.val_dataloader()), list(plain.val_dataloader()))
    assert not readers()


@pytest.mark.parametrize("decisions", [[False], [True], [True, False, False, False, False]], ids=str)
@pytest.mark.parametrize(
    ("name", "options"), [("libero", {"image_size": 32}), ("robot", {}), ("ugc", {}), ("ugc", {"packed": True})]
)
def test_batches_are_the_same_whoever_loads_them_and_however_many_at_once(arguments, name, options, decisions):
    kind = getattr(datamodules, SOURCES[name])
    module, plain = (kind(**arguments(name) | options, batch_size=3, num_workers=n) for n in (2, 0))
    module._paces["val"] = Scripted(decisions)
    vars(module.source).update(rows_per_read=16, rows_per_load=7)
    vars(plain.source).update(rows_per_read=0, rows_per_load=1)
    assert_same(list(module.val_dataloader()), list(plain.val_dataloader()))
    assert not readers()


def test_a_finish_on_demand_runs_on_one_of_the_callers_cores(arguments):
    module, seen = datamodules.Drop7DataModule(**arguments("drop7"), num_workers=1), set()
    module.source.finish = lambda batch, _: seen.add((threading.current_thread(), torch.get_num_threads())) or batch
    torch.set_num_threads(2)
    try:
        assert {torch.get_num_threads() for _ in module.val_dataloader()} == {2}
    finally:
        torch.set_num_threads(1)
    assert seen == {(threading.current_thread(), 1)}


def test_a_hook_on_the_threads_may_work_in_place_during_a_validation(arguments):
    def shift(batch, context):
        batch["label"] += 1
        return batch

    module = datamodules.UGCDataModule(**arguments("ugc"), batch_size=2, transform=shift, transform_on="loader")
    with torch.inference_mode():  # as under `Trainer.validate`
        batches = list(module.val_dataloader())
    assert len(batches) > 1
    assert_same(batches, list(module.val_dataloader()))


@pytest.mark.parametrize("reads_ahead", [False, True])
def test_batches_that_were_loaded_in_inference_mode_can_be_trained_on_whoever_loaded_them(arguments, reads_ahead):
    module = datamodules.UGCDataModule(**arguments("ugc"), batch_size=2, num_workers=2)
    module._paces["val"] = Scripted([reads_ahead])
    with torch.inference_mode():
        assert {value.is_inference() for batch in module.val_dataloader() for value in batch.values()} == {False}
