"""The contract that every DataModule keeps."""

import copy
import io
import multiprocessing
import pickle
import random
import tempfile
import threading
from collections.abc import Iterable
from itertools import combinations, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from datamodules.core.context import Context
from datamodules.core.sides import SIDES, VAL
from datamodules.core.source import Batch
from datamodules.testing.probes import Probe, assert_same, leaves, quiet_trainer
from datamodules.testing.subjects import Make, gives_plain_batches, members_of, on_each_member, on_the_whole


def add_noise(batch: Batch, context: Context) -> Batch:
    return batch | {"noise": context.random(2)}


def rows_of(batches: Iterable[Batch]) -> list[int]:
    return [row for batch in batches for row in batch["index"].tolist()]


def _small_steps(make: Make, **options: Any) -> Any:
    """A module with about five steps an epoch, and a hook that draws random numbers."""
    return make(**{"batch_size": max(1, make().count_rows("train") // 5), "transform": add_noise, **options})


def _one_epoch(module: Any) -> list[Batch]:
    try:
        return list(module.train_dataloader())
    finally:
        module.teardown()


def _evaluation(module: Any) -> list[list[Batch]]:
    loaders = module.val_dataloader()
    return [list(loader) for loader in (loaders if isinstance(loaders, list) else [loaders])]


def _workers() -> set[object]:
    return {*threading.enumerate(), *multiprocessing.active_children()}


def _through_a_file(state: dict[str, Any]) -> dict[str, Any]:
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _without_padding(padded: Any, like: Any) -> Any:
    is_array = isinstance(padded, torch.Tensor | np.ndarray) and padded.ndim == getattr(like, "ndim", None) != 0
    return padded[tuple(map(slice, like.shape))] if is_array else padded


def _scribble_on(value: Any) -> None:
    """Overwrites all that can be overwritten in a batch, as a caller may."""
    for _, leaf in leaves(value):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            leaf.fill_(1)
        elif isinstance(leaf, np.ndarray):
            assert leaf.flags.writeable, "A batch holds a read-only array. Return a copy."
            leaf[...] = np.ones((), leaf.dtype)
    _empty_containers(value)


def _empty_containers(value: Any) -> None:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _empty_containers(item)
    if isinstance(value, dict | list):
        value.clear()
    elif isinstance(value, np.ndarray) and value.dtype == object:
        value.fill(None)


def _assert_same_split(actual: Any, expected: Any, why: str) -> None:
    actual.setup()
    expected.setup()
    for one, other in zip(members_of(actual).values(), members_of(expected).values(), strict=True):
        for split in SIDES:
            assert np.array_equal(one.indices(split), other.indices(split)), f"{why}: {split} differs"
            assert np.array_equal(one.groups(split), other.groups(split)), f"{why}: the keys of {split} differ"


class DataModuleContract:
    """Inherit from this in a pytest file, and define a fixture `make`.

    `make(**arguments)` must return a new DataModule over the same small data, with those common arguments.
    The data needs at least ten training rows, and rows in val and test. For a `MixedDataModule`, pass the arguments
    to every member: what is promised of one source is then checked on each of them.
    """

    @on_the_whole
    def test_a_batch_is_a_plain_dict_that_starts_with_its_row_numbers(self, make: Make) -> None:
        module = make(batch_size=3, drop_last=True)
        module.setup()
        batch = next(iter(module.train_dataloader()))
        assert type(batch) is dict
        assert next(iter(batch)) == "index"
        assert (batch["index"].dtype, batch["index"].shape) == (torch.int64, (3,))

    @on_each_member
    def test_no_row_or_group_is_in_two_splits(self, make: Make) -> None:
        module = make()
        for a, b in combinations(SIDES, 2):
            assert len(module.indices(a)), f"{a} is empty"
            assert not np.intersect1d(module.indices(a), module.indices(b)).size, f"{a} and {b} share rows"
            assert not np.intersect1d(module.groups(a), module.groups(b)).size, f"{a} and {b} share groups"

    @on_the_whole
    def test_the_split_is_the_same_each_time_and_for_any_seed(self, make: Make) -> None:
        module, other = make(), make(seed=7, batch_size=1)
        _assert_same_split(other, module, "The split is not reproducible")

    @on_each_member
    def test_each_pass_is_a_new_epoch_over_every_row(self, make: Make) -> None:
        module = _small_steps(make)
        loader = module.train_dataloader()
        first, second = list(loader), list(loader)
        assert len(first) == len(loader)
        assert sorted(rows_of(first)) == sorted(rows_of(second)) == module.indices("train").tolist()
        assert rows_of(first) != rows_of(second)

    @on_each_member
    def test_evaluation_is_in_source_order_and_never_changes(self, make: Make) -> None:
        module = _small_steps(make)
        for split in ("val", "test", "predict"):
            loader = getattr(module, f"{split}_dataloader")()
            batches = list(loader)
            assert rows_of(batches) == module.indices(split).tolist()
            assert_same(list(loader), batches, f"Two passes over {split} differ")

    @on_the_whole
    def test_threads_never_change_a_value(self, make: Make) -> None:
        alone, threaded = (_one_epoch(_small_steps(make, num_workers=count)) for count in (0, 3))
        assert_same(threaded, alone, "Two runs differ")

    @on_each_member
    def test_a_row_does_not_depend_on_the_rest_of_its_batch(self, make: Make) -> None:
        dataset = make(transform=add_noise).dataset("train")
        items = [len(dataset) - 1, 0, len(dataset) // 2]
        for item, row in zip(items, dataset.__getitems__(items), strict=True):
            alone, padded = dict(leaves(dataset[item])), dict(leaves(row))
            unpadded = {name: _without_padding(padded.get(name), value) for name, value in alone.items()}
            assert_same(unpadded, alone, "A row differs between a batch of one and a batch of three")

    @on_each_member
    def test_a_batch_belongs_to_the_caller(self, make: Make) -> None:
        loader = make(batch_size=max(1, make().count_rows("val") // 3)).val_dataloader()  # A hook could copy.
        expected = [copy.deepcopy(batch) for batch in loader]
        held = list(loader)
        for batch in list(loader):
            _scribble_on(batch)
        assert_same(held, expected, "A later batch overwrote an earlier one")
        assert_same(list(loader), expected, "Writing to a batch changed the source")

    @on_the_whole
    def test_loading_leaves_the_global_random_state_alone(self, make: Make) -> None:
        def state() -> bytes:
            return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))

        before = state()
        list(_small_steps(make).train_dataloader())
        assert state() == before, "Draw random numbers from the context, not from a global generator"

    @on_each_member
    def test_loading_leaves_the_data_alone(self, make: Make) -> None:
        inputs = [item for item in make().inputs() if item.path.exists()]

        def listing() -> list[tuple[Path, int]]:
            folders = {item.path if item.path.is_dir() else item.path.parent for item in inputs}
            return sorted((file, file.stat().st_mtime_ns) for folder in folders for file in folder.rglob("*"))

        before = listing()
        list(_small_steps(make).train_dataloader())
        assert listing() == before, "A file beside the data was written"

    @on_the_whole
    def test_leaving_a_loop_early_leaves_no_thread(self, make: Make) -> None:
        module = _small_steps(make, num_workers=2)
        module.setup()
        before = _workers()
        for _ in module.train_dataloader():
            assert _workers() - before
            break
        assert _workers() <= before

    @on_the_whole
    def test_a_plain_loop_resumes_in_mid_epoch(self, make: Make) -> None:
        module, resumed = _small_steps(make), _small_steps(make, num_workers=1)
        batches = iter(module.train_dataloader())
        list(islice(batches, 2))
        resumed.load_state_dict(_through_a_file(module.state_dict()))
        expected = [*batches, *module.train_dataloader()]
        assert_same([*resumed.train_dataloader(), *_one_epoch(resumed)], expected, "The resumed run differs")

    @on_the_whole
    def test_a_resumed_fit_ends_with_identical_weights(self, make: Make, tmp_path: Path) -> None:
        unbroken, resumed = Probe(), Probe()
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
        quiet_trainer(max_epochs=2, callbacks=saver, enable_checkpointing=True).fit(unbroken, _small_steps(make))
        quiet_trainer(max_epochs=2).fit(resumed, _small_steps(make), ckpt_path=tmp_path / "step=3.ckpt")
        assert resumed.seen["train"] == unbroken.seen["train"][3:]
        assert torch.equal(resumed.weight, unbroken.weight)

    @on_each_member
    def test_ranks_take_equal_steps_and_share_the_rows(self, make: Make) -> None:
        for world in (2, 3):
            shares = [list(make(batch_size=2).train_dataloader().shard(rank, world)) for rank in range(world)]
            assert len({len(batches) for batches in shares}) == 1
            assert sorted(row for batches in shares for row in rows_of(batches)) == make().indices("train").tolist()

    @on_the_whole
    def test_ranks_take_the_same_member_at_each_step_and_share_its_rows(self, make: Make) -> None:
        alone = _one_epoch(make(batch_size=4, drop_last=True))
        shares = [list(make(batch_size=2, drop_last=True).train_dataloader().shard(rank, 2)) for rank in range(2)]
        members = members_of(make())
        for whole, *halves in zip(alone, *shares, strict=True):
            assert sorted(rows_of(halves)) == sorted(rows_of([whole]))
            if "" not in members:
                assert {half["source"] for half in halves} == {whole["source"]} <= members.keys()

    @on_each_member
    def test_evaluation_scores_each_row_once_even_with_fewer_rows_than_ranks(self, make: Make) -> None:
        module = make(batch_size=2)
        rows, loader = module.indices("val").tolist(), module.val_dataloader()
        assert sorted(row for rank in range(3) for row in rows_of(loader.shard(rank, 3))) == rows
        (empty,) = loader.shard(len(rows), len(rows) + 1)
        assert not len(empty["index"])
        assert empty.keys() == next(iter(loader)).keys()

    @on_each_member
    def test_the_hook_runs_once_a_batch_and_gives_the_same_on_either_side(self, make: Make) -> None:
        seen = []
        for where in ("loader", "device"):
            calls: list[int] = []

            def hook(batch: Batch, context: Context, calls: list[int] = calls) -> Batch:
                calls += batch["index"].tolist()
                return add_noise(batch, context)

            model, module = Probe(), _small_steps(make, transform=hook, transform_on=where)
            quiet_trainer(max_epochs=1, limit_val_batches=0).fit(model, module)
            assert sorted(calls) == module.indices("train").tolist()
            seen.append(model.seen["train"])
        assert seen[0] == seen[1]

    @on_the_whole
    def test_a_pickle_carries_paths_and_not_data(self, make: Make) -> None:
        module = make()
        size = len(pickle.dumps(module))
        expected = _evaluation(module)
        size += sum(len(pickle.dumps(member.data_state())) for member in members_of(module).values())  # The split.
        assert len(pickle.dumps(module)) < size + 256, "Keep data on the Source, not on the DataModule"
        assert_same(_evaluation(pickle.loads(pickle.dumps(module))), expected)

    @on_the_whole
    def test_a_checkpoint_keeps_each_group_on_its_side(self, make: Make) -> None:
        module, later = make(), make(split_seed=1, fractions=(0.4, 0.3, 0.3))
        later.setup()
        later.load_state_dict(_through_a_file(module.state_dict()))
        _assert_same_split(later, module, "The checkpoint's split was lost")

    @on_each_member
    def test_a_split_file_keeps_each_group_on_its_side(self, make: Make, tmp_path: Path) -> None:
        tmp_path.mkdir(exist_ok=True)
        file = Path(tempfile.mkdtemp(dir=tmp_path), "split.json")  # Each member of a mix needs its own.
        first = make(split_file=file)
        first.setup()
        later = make(split_file=file, split_seed=1, fractions=(0.4, 0.3, 0.3))
        _assert_same_split(later, first, "The file's split was lost")

    @on_each_member
    def test_folds_validate_on_each_group_once_and_leave_test_alone(self, make: Make) -> None:
        whole, folds = make(), [make(folds=2, fold=fold) for fold in range(2)]
        index = whole.assignment.index
        stated = index.keys[index.groups_in(index.stated_sides == VAL)]  # These are val in every fold.
        validated = [*folds[0].groups("val"), *np.setdiff1d(folds[1].groups("val"), stated)]
        assert sorted(validated) == sorted([*whole.groups("train"), *whole.groups("val")])
        assert all(np.array_equal(fold.indices("test"), whole.indices("test")) for fold in folds)

    @on_each_member
    def test_the_dataset_gives_the_split_to_a_stock_dataloader(self, make: Make) -> None:
        module = make()
        if gives_plain_batches(module):
            stock = DataLoader(module.dataset("val"), batch_size=3, collate_fn=module.collate_fn)
            assert len(module.dataset("val")) == len(module.indices("val"))
            assert len(list(stock)) == len(make(batch_size=3).val_dataloader())
        else:
            assert rows_of(DataLoader(module.dataset("val"), batch_size=3)) == module.indices("val").tolist()
