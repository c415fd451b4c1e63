import dataclasses
import datetime
import pickle
import random
from collections import UserList
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

from datamodules import DataError, DatasetDataModule
from datamodules.testing import DataModuleContract, assert_same
from datamodules.testing.contract import rows_of
from tests.dataset.items import Augmenting, Plain, augment, draws

ALL_TRAIN = {"fractions": (1, 0, 0)}
TABLE = {
    "patient": [f"p{row // 2}" for row in range(60)],
    "ill": [int(row < 8) for row in range(60)],
    "pulse": [60.0 + row for row in range(60)],
}


class TestTensors(DataModuleContract):
    @pytest.fixture
    def make(self):
        dataset = TensorDataset(torch.arange(120.0).view(60, 2), torch.arange(60))
        return lambda **options: DatasetDataModule(dataset, [f"patient {row // 3}" for row in range(60)], **options)

    def test_tuples_become_input_and_target_and_groups_stay_whole(self, make):
        (batch,) = make().val_dataloader()
        assert torch.equal(batch["target"], batch["index"])
        assert torch.equal(batch["input"][:, 0], 2.0 * batch["index"])
        assert set(np.unique(batch["index"] // 3, return_counts=True)[1]) == {3}


def test_a_key_is_needed_for_every_row():
    with pytest.raises(ValueError, match="one key for each of 3 rows"):
        DatasetDataModule([1, 2, 3], [0, 1])


@pytest.mark.parametrize("missing", [None, float("nan"), ""])
def test_a_missing_key_is_refused(missing):
    frame = pd.DataFrame({"patient": ["a", "b", "c", missing, "d", "e"]})
    with pytest.raises(ValueError, match="row 3"):
        DatasetDataModule(frame, "patient").setup()


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame,
        datasets.Dataset.from_dict,
        lambda table: datasets.Dataset.from_dict(table).with_format("torch"),
        lambda table: pd.DataFrame(table).to_dict("records"),
    ],
    ids=["DataFrame", "Hugging Face", "Hugging Face as torch", "list"],
)
def test_columns_name_groups_and_strata_and_a_batched_read_equals_the_items(table):
    module = DatasetDataModule(table(TABLE), "patient", strata="ill", batch_size=99)
    by_item = DatasetDataModule(table(TABLE), TABLE["patient"], lambda x: default_collate(x), strata=TABLE["ill"])
    for split in ("val", "test"):
        (batch,) = module.loader(split)
        assert batch["patient"] == [TABLE["patient"][row] for row in batch["index"]]
        assert batch["pulse"].tolist() == [60.0 + row for row in batch["index"].tolist()]
        assert set(batch["ill"].tolist()) == {0, 1}
        assert_same([batch], list(by_item.loader(split)))
    with pytest.raises(DataError, match=r"no column 'Patient'.*patient, ill, pulse"):
        DatasetDataModule(table(TABLE), "Patient")


def test_given_splits_are_used_and_checked_for_overlap():
    whole = datasets.Dataset.from_dict(TABLE)
    given = datasets.DatasetDict(test=whole.select(range(50, 60)), train=whole.select(range(40)))
    given["validation"] = whole.select(range(40, 50))
    module = DatasetDataModule(given, "patient")
    assert [len(module.indices(split)) for split in ("train", "val", "test")] == [40, 10, 10]
    assert next(iter(module.test_dataloader()))["pulse"].tolist() == TABLE["pulse"][50:]
    with pytest.raises(DataError, match="p19"):
        DatasetDataModule(given | {"test": whole.select(range(39, 40))}, "patient").setup()
    with pytest.raises(ValueError, match="unsupervised"):
        DatasetDataModule(given | {"unsupervised": whole})


def test_without_groups_subsets_of_one_dataset_are_compared_by_their_rows():
    whole = Plain()
    DatasetDataModule({"train": Subset(whole, range(16)), "val": Subset(whole, range(16, 24)), "test": Plain()}).setup()
    with pytest.raises(DataError, match="share 1 group"):
        DatasetDataModule({"train": Subset(whole, range(17)), "val": Subset(whole, range(16, 24))}).setup()


def test_without_the_dict_a_batch_is_what_the_collator_made():
    module = DatasetDataModule(Plain(), as_dict=False, batch_size=5)
    expected = list(DataLoader(Subset(Plain(), module.indices("val").tolist()), 5))
    assert_same(list(module.val_dataloader()), expected)
    assert_same(list(DataLoader(module.dataset("val"), 5)), expected)
    made = np.zeros(3)
    assert next(iter(DatasetDataModule(Plain(), None, lambda items: made, as_dict=False).train_dataloader())) is made


def test_a_batched_read_is_used_where_the_dataset_has_one():
    class Batched(Plain):
        def __getitems__(self, rows):
            reads.append(len(rows))
            return [Plain.__getitem__(self, row) for row in rows]

    reads, loader = (
        [],
        DatasetDataModule(Batched(), batch_size=12, train_transform=augment, **ALL_TRAIN).train_dataloader(),
    )
    len(loader)
    reads.clear()
    assert len(list(loader)) == 2
    assert reads == [12, 12]


def by_row(module):
    batches = module.train_dataloader()
    return {
        row: x for batch in batches for row, x in zip(batch["index"].tolist(), batch["input"].tolist(), strict=True)
    }


def test_an_items_random_numbers_depend_on_seed_epoch_and_row_and_leave_the_generators_alone():
    def state():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))

    before, module = state(), DatasetDataModule(Augmenting(), batch_size=5, **ALL_TRAIN)
    first, second = by_row(module), by_row(module)
    assert state() == before
    assert first == by_row(DatasetDataModule(Plain(), train_transform=augment, batch_size=7, **ALL_TRAIN))
    other_seed = by_row(DatasetDataModule(Augmenting(), seed=1, **ALL_TRAIN))
    numbers = [round(x - row, 5) for epoch in (first, second, other_seed) for row, xs in epoch.items() for x in xs]
    assert len(set(numbers)) >= len(numbers) - 2


def test_a_random_collator_repeats_itself():
    def epoch():
        return list(DatasetDataModule(Plain(), None, lambda items: draws(), batch_size=5).train_dataloader())

    assert_same(epoch(), epoch())
    assert len({batch["input"][0].item() for batch in epoch()}) == len(epoch())


def test_each_split_gets_its_own_transform():
    module = DatasetDataModule(Plain(), train_transform=augment, eval_transform=lambda item: (-item[0], item[1]))
    (batch,) = module.val_dataloader()
    assert torch.equal(batch["input"][:, 0], -batch["index"].float())
    assert all(row < x[0] < row + 1 for row, x in by_row(module).items())


class OwnGenerator(Plain):
    generator = np.random.default_rng(0)

    def __getitem__(self, row):
        return self.generator.random(3)


class SometimesRandom(Plain):
    def __getitem__(self, row):
        return draws() if row == 23 else torch.zeros(3)


@pytest.mark.parametrize("kind", [Augmenting, OwnGenerator, SometimesRandom])
def test_a_random_dataset_is_refused_for_evaluation_and_the_error_names_the_remedy(kind):
    with pytest.raises(DataError, match=f"{kind.__name__}: draws random numbers.*train_transform"):
        list(DatasetDataModule(kind(), fractions=(0, 1, 0)).val_dataloader())
    assert list(DatasetDataModule({"train": kind(), "val": Plain()}).val_dataloader())


def test_a_dataset_that_seeds_itself_is_not_random():
    class Seeded(Plain):
        def __getitem__(self, row):
            np.random.seed(row)
            return np.random.random(3)

    assert list(DatasetDataModule(Seeded()).val_dataloader())


def test_balanced_weights_draw_each_stratum_as_often_and_each_draw_has_its_own_numbers():
    options = {"strata": "targets", "sample_weights": "balanced", "train_transform": augment, **ALL_TRAIN}
    (batch,) = DatasetDataModule(Plain(), **options).train_dataloader()
    assert (len(batch["target"]), batch["target"].sum()) == (24, 12)
    assert len(set(batch["index"].tolist())) < 24 == len(set(batch["input"][:, 0].tolist()))


def test_weights_apply_to_training_alone_and_are_checked():
    module = DatasetDataModule(Plain(), sample_weights=[row % 2 for row in range(24)], eval_batch_size=1)
    assert {row % 2 for row in rows_of(module.train_dataloader())} == {1}
    assert [batch["index"].item() for batch in module.predict_dataloader()] == list(range(24))
    for weights, message in [([1, 2], "2 values for 24 rows"), ([-1] * 24, "row 0"), ("balanced", "needs strata")]:
        with pytest.raises(ValueError, match=message):
            DatasetDataModule(Plain(), sample_weights=weights).setup()


@dataclasses.dataclass
class Padded:
    time_first: torch.Tensor
    names: list


def test_a_rank_without_rows_gets_a_batch_of_the_same_form():
    def collate(items):
        return Padded(pad_sequence([x for x, _ in items]), ["a"] * len(items)), default_collate(items)

    (empty,) = DatasetDataModule({"val": Plain(1)}, None, collate, as_dict=False).val_dataloader().shard(1, 2)
    assert (empty[0].time_first.shape, empty[0].names) == ((3, 0), [])
    assert [x.shape for x in empty[1]] == [(0, 3), (0,)]


def test_a_packed_sequence_stays_whole_and_moves():
    module = DatasetDataModule([torch.ones(2)] * 20, None, pack_sequence)
    packed = next(iter(module.train_dataloader().to("meta")))["input"]
    assert (packed.data.device.type, packed.batch_sizes.device.type) == ("meta", "cpu")


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_a_transform_that_writes_to_its_item_leaves_the_data_as_it_was(zeros):
    def in_place(item):
        item["x"] += 1
        item["count"] += 1
        return item

    whole = zeros((20, 2))
    module = DatasetDataModule([{"x": x, "count": 0} for x in whole], train_transform=in_place)
    for _ in range(2):
        (batch,) = module.train_dataloader()
        assert batch["x"].unique().tolist() == batch["count"].unique().tolist() == [1]
    assert not whole.any()


def test_a_concatenation_has_the_columns_and_the_rows_of_its_datasets():
    whole, other = Plain(), Plain(10)
    joined = ConcatDataset([Subset(whole, range(5, 15)), Plain(0), other])
    module = DatasetDataModule(joined, strata="targets", sample_weights="balanced", **ALL_TRAIN)
    (batch,) = module.train_dataloader()
    assert_same([batch["input"], batch["target"]], default_collate([joined[row] for row in batch["index"].tolist()]))
    assert batch["target"].sum() == 10
    with pytest.raises(DataError, match="share 1 group"):
        DatasetDataModule({"train": joined, "val": Subset(whole, range(14, 24))}).setup()


@pytest.mark.parametrize("transform", [None, lambda item: item], ids=["by column", "by item"])
def test_a_frames_dates_decimals_and_intervals_come_as_text_and_numbers(transform):
    columns = {
        "day": [datetime.date(2020, 1, 2)] * 2,
        "month": pd.period_range("2020-01", periods=2, freq="M"),
        "band": pd.cut([1, 3], [0, 2, 4]),
        "price": [Decimal("1.5"), Decimal(2)],
        "swapped": np.array([1, 2], ">i4"),
    }
    (batch,) = DatasetDataModule({"test": pd.DataFrame(columns)}, eval_transform=transform).test_dataloader()
    assert [batch[name][1] for name in columns] == ["2020-01-02", "2020-02", "(2, 4]", 2.0, 2]


def test_a_column_of_objects_stays_a_list_and_a_ragged_one_is_named():
    files = [Path("a"), Path("b")]
    assert next(iter(DatasetDataModule({"test": pd.DataFrame({"file": files})}).test_dataloader()))["file"] == files
    with pytest.raises(DataError, match=r"column 'tokens' cannot be stacked.*collate_fn"):
        list(DatasetDataModule({"test": pd.DataFrame({"tokens": [[1], [1, 2]]})}).test_dataloader())


def test_a_configurations_own_kind_of_list_is_stored_as_a_list():
    assert DatasetDataModule(Plain(), fractions=UserList([0.5, 0.5, 0])).hparams["fractions"] == [0.5, 0.5, 0]


def test_data_that_is_too_small_to_split_is_good_for_predicting_alone():
    module = DatasetDataModule(Plain(2))
    assert rows_of(module.predict_dataloader()) == [0, 1]
    with pytest.raises(DataError):
        list(module.train_dataloader())


def negated(item):
    return -item


@pytest.mark.parametrize(
    "change",
    [
        {"train_transform": negated},
        {"eval_transform": negated},
        {"collate_fn": sum},
        {"as_dict": False},
        {"sample_weights": [row % 2 for row in range(40)]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_argument_that_is_set_after_set_up_holds_from_the_next_pass(change):
    def batches(module):
        module.train_dataloader().set_epoch(0)
        return [*module.train_dataloader(), *module.val_dataloader()]

    module = DatasetDataModule(torch.arange(40.0))
    before = batches(module)
    setattr(module, *next(iter(change.items())))
    assert_same(after := batches(module), batches(DatasetDataModule(torch.arange(40.0), **change)))
    assert str(after) != str(before)


def test_workers_that_are_running_get_a_new_transform():
    module = DatasetDataModule(torch.arange(40.0), num_workers=1)
    (before,) = module.val_dataloader()
    module.eval_transform = negated
    (after,) = module.val_dataloader()
    module.teardown()
    assert torch.equal(after["input"], -before["input"])
