import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError, DatasetDataModule, Drop7DataModule, MixedDataModule
from datamodules.core.loading.mixture import turns
from datamodules.testing import Probe, assert_same, quiet_trainer
from tests.core.lightning.runs import Everything, SaveAt, data, run
from tests.dataset.items import Plain, augment


def members():
    return {
        "a": DatasetDataModule(Plain(12), train_transform=augment, batch_size=4, fractions=(1, 0, 0)),
        "b": DatasetDataModule(torch.arange(40.0), batch_size=5, split_method="permutation"),
    }


@given(st.lists(st.sampled_from([0, 0.01, 0.3, 1, 2, 7]), min_size=1, max_size=5).filter(any), st.integers(0, 300))
def test_shares_hold_over_any_stretch_and_any_step_is_found_at_once(weights, first):
    whole = list(islice(turns(weights), first + 40))
    assert list(islice(turns(weights, first), 40)) == whole[first:]
    counts = np.bincount([member for member, _ in whole[first:]], minlength=len(weights))
    assert np.abs(counts - 40 * np.array(weights) / sum(weights)).max() <= max(1, len(weights) / 2)


def test_by_default_an_epoch_is_one_epoch_of_each_member():
    mix, alone = MixedDataModule(members()), members()
    for _ in range(2):
        batches = list(mix.train_dataloader())
        assert len(batches) == len(mix.train_dataloader()) == 3 + 7
        for name, member in alone.items():
            expected = [batch | {"source": name} for batch in member.train_dataloader()]
            assert_same([batch for batch in batches if batch["source"] == name], expected)


def test_a_member_that_runs_out_goes_on_with_its_next_epoch():
    batches = list(MixedDataModule(members(), {"a": 3, "b": 1}, steps_per_epoch=12).train_dataloader())
    assert "".join(batch["source"] for batch in batches) == "aaba" * 3
    alone = members()["a"]
    expected = [batch | {"source": "a"} for _ in range(3) for batch in alone.train_dataloader()]
    assert_same([batch for batch in batches if batch["source"] == "a"], expected)


def test_ranks_take_the_same_member_at_each_step_and_share_its_rows():
    first, second = (list(MixedDataModule(members()).train_dataloader().shard(rank, 2)) for rank in range(2))
    assert [batch["source"] for batch in first] == [batch["source"] for batch in second]
    rows = [row for batch in first + second if batch["source"] == "b" for row in batch["index"].tolist()]
    assert sorted(rows) == members()["b"].indices("train").tolist()


def test_a_plain_loop_resumes_at_any_step_with_every_members_split():
    def mix(**options):
        return MixedDataModule(members() | options, {"a": 2, "b": 1}, steps_per_epoch=7)

    unbroken, states, batches = mix(), [], []
    for _ in range(3):
        for batch in unbroken.train_dataloader():
            batches.append(batch)
            states.append(unbroken.state_dict())
    for done, state in enumerate(states[:14], 1):
        resumed = mix(b=DatasetDataModule(torch.arange(40.0), batch_size=5, split_seed=3))
        resumed.load_state_dict(state)
        rest = list(resumed.train_dataloader())
        assert len(rest) == 7 - done % 7
        assert_same(rest, batches[done : done + len(rest)])


@pytest.mark.parametrize(("batch_size", "world", "warnings"), [(4, 1, 0), (2, 2, 0), (2, 1, 1), (4, 2, 1)])
def test_a_resume_with_another_global_batch_is_reported_once(caplog, batch_size, world, warnings):
    first, resumed = (MixedDataModule({"a": data(batch_size=size)}) for size in (4, batch_size))
    next(iter(first.train_dataloader()))
    resumed.load_state_dict(state := first.state_dict())
    list(resumed.train_dataloader().shard(0, world))
    del state["global_batches"]  # which a state need not have
    resumed.load_state_dict(state)
    list(resumed.train_dataloader().shard(0, world))
    assert caplog.text.count("The global batch of a has changed") == warnings


def test_a_whole_run_resumes(tmp_path):
    class Model(Everything):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("val", self.loss(batch), add_dataloader_idx=False) if dataloader_idx == 0 else None

    def mix():
        return MixedDataModule({"a": data(), "b": data(12)}, {"a": 1, "b": 2}, 5, on_overlap="keep")

    saver = SaveAt(tmp_path, ("on_train_batch_end", "on_train_epoch_end"))
    unbroken = run(mix(), model=Model, max_epochs=2, callbacks=saver)
    assert [run(mix(), file, Model, max_epochs=2) for file in saver.saved] == [unbroken] * 12


def test_members_of_different_kinds_are_evaluated_one_by_one(sample):
    mix = MixedDataModule({"games": Drop7DataModule(sample("drop7")), "b": members()["b"]}, {"games": 0, "b": 1})
    assert {batch["source"] for batch in mix.train_dataloader()} == {"b"}
    games, other = (next(iter(loader)) for loader in pickle.loads(pickle.dumps(mix)).val_dataloader())
    assert (games["source"], games["planes"].shape[1], other["source"]) == ("games", 18, "b")

    class Naming(Probe):
        def predict_step(self, batch, batch_idx, dataloader_idx):
            return batch["source"]

    predictions = quiet_trainer().predict(Naming(), mix)
    assert [set(each) for each in predictions] == [{"games"}, {"b"}]
    assert mix.summary()["splits"]["val"]["rows"] == sum(len(x.indices("val")) for x in mix.members.values())


def sharing(on_overlap, names="ab"):
    patients = [f"p{row}" for row in range(40)]
    modules = {name: DatasetDataModule(torch.arange(40.0), patients, split_seed=ord(name)) for name in names}
    return MixedDataModule(modules, on_overlap=on_overlap)


def leaks(mix):
    held_out = {key for x in mix.members.values() for split in ("val", "test") for key in x.groups(split)}
    return held_out & {key for x in mix.members.values() for key in x.groups("train")}


def test_a_group_that_one_member_trains_on_and_another_holds_out_follows_on_overlap():
    with pytest.raises(DataError, match=r"'a' trains on \d+ group\(s\) that are in val of 'b', such as group 'p\d+'"):
        list(sharing("error").train_dataloader())
    kept, dropped = sharing("keep"), sharing("drop")
    dropped.setup()
    assert leaks(kept)
    assert "LEAKS" in (kept.setup(), str(kept))[1]
    assert not leaks(dropped)
    assert dropped.members["b"].groups("test").tolist() == kept.members["b"].groups("test").tolist()


def test_a_new_member_does_not_hold_out_what_the_checkpoint_has_trained_on():
    first, later = sharing("drop", "a"), sharing("drop")
    later.load_state_dict(first.state_dict())
    later.setup()
    assert not leaks(later)
    assert later.members["a"].groups("train").tolist() == first.members["a"].groups("train").tolist()
    with pytest.raises(DataError, match="renamed"):
        sharing("drop", "b").load_state_dict(first.state_dict())


@pytest.mark.parametrize("weights", [{"a": 1}, {"a": 1, "b": -1}, {"a": 0, "b": 0}, [1, 2]], ids=str)
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights must"):
        MixedDataModule(members(), weights)
