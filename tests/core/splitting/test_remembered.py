import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError, DatasetDataModule
from datamodules.core.splitting.remembered import RememberedSplit
from datamodules.core.splitting.split_file import read_split_file, write_split_file
from datamodules.testing import Probe, quiet_trainer
from datamodules.testing.contract import rows_of
from tests.core.numbers import Numbers, sides, write

STORED = Path(__file__).parents[2] / "stored"
keys = st.sets(st.integers(0, 60), min_size=3).map(sorted)


def side_of(module):
    return {key: split for split, groups in sides(module).items() for key in groups}


def restored(module, state):
    module.load_state_dict(state)
    return module


@given(keys, keys, st.integers(0, 9), st.booleans())
def test_known_groups_keep_their_side_and_new_ones_take_the_fresh_one(tmp_path_factory, old, new, seed, by_file):
    folder = tmp_path_factory.mktemp("growth")
    options = {"split_file": folder / "split.json"} if by_file else {}
    first = Numbers(write(folder / "old.txt", old), **options)
    before, file = side_of(first), write(folder / "new.txt", new)
    second, third = (Numbers(data, split_seed=seed, **options) for data in (file, first.path))
    if not by_file:
        third.load_state_dict(restored(second, first.state_dict()).state_dict())
    assert side_of(second) == {
        key: before.get(key, fresh) for key, fresh in side_of(Numbers(file, split_seed=seed)).items()
    }
    assert side_of(third) == before  # also the groups that were absent in between


@pytest.mark.parametrize("stage", ["fit", "validate", "test"])
@pytest.mark.parametrize("weights_only", [False, True])
def test_the_trainer_never_scores_a_group_that_the_checkpoint_trained_on(tmp_path, caplog, stage, weights_only):
    first, trainer, model = (Numbers(write(tmp_path / "a.txt", range(1, 100))), quiet_trainer(max_epochs=1), Probe())
    trainer.fit(Probe(), first)
    trainer.save_checkpoint(tmp_path / "a.ckpt", weights_only=weights_only and stage != "fit")
    grown = Numbers(write(tmp_path / "a.txt", range(103)), split_method="permutation")
    trained = set(first.groups("train"))
    assert trained & set(grown.groups("test"))
    getattr(quiet_trainer(max_epochs=2), stage)(model, grown, ckpt_path=tmp_path / "a.ckpt")
    scored = {row for rows, _ in model.seen["val"] + model.seen["test"] for row in rows}
    assert scored
    assert not scored & trained
    (line,) = [record.message for record in caplog.records if record.name == "datamodules"]
    assert "4 new" in line


def test_a_trained_group_in_a_given_test_split_is_handled_by_on_overlap(tmp_path):
    state = Numbers({"train": write(tmp_path / "a.txt", [1, 2, 3])}, fractions=(1, 0, 0)).state_dict()
    path = {"test": write(tmp_path / "b.txt", [3, 4])}
    with pytest.raises(DataError, match=r"test: 1 group.*the checkpoint.*3.*b\.txt"):
        restored(Numbers(path), state).setup()
    assert sides(restored(Numbers(path, on_overlap="drop"), state))["test"] == [4]
    assert sides(restored(Numbers(path, on_overlap="keep"), state))["test"] == [3, 4]
    assert rows_of(restored(Numbers({"predict": path["test"]}), state).predict_dataloader()) == [0, 1]


def test_held_out_groups_stay_held_out_when_all_data_is_given_as_train(tmp_path):
    file = write(tmp_path / "a.txt", range(30))
    first = Numbers(file, split_file=tmp_path / "split.json")
    state, text = first.state_dict(), (tmp_path / "split.json").read_text()
    assert sides(restored(Numbers({"train": file}, split_seed=1), state)) == sides(first)
    assert sides(Numbers({"train": file}, split_seed=1, split_file=tmp_path / "split.json")) == sides(first)
    assert (tmp_path / "split.json").read_text() == text


def test_a_split_file_that_is_first_written_on_resume_has_the_checkpoints_split(tmp_path):
    first = Numbers(write(tmp_path / "a.txt", range(30)))
    resumed = Numbers(first.path, split_seed=3, split_file=tmp_path / "split.json")
    resumed.setup()
    resumed.load_state_dict(first.state_dict())
    assert sides(Numbers(first.path, split_seed=3, split_file=tmp_path / "split.json")) == sides(first)


def test_one_split_file_serves_every_fold(tmp_path):
    file = write(tmp_path / "a.txt", range(30))
    folds = [sides(Numbers(file, folds=3, fold=fold, split_file=tmp_path / "split.json")) for fold in range(3)]
    assert sorted(key for fold in folds for key in fold["val"]) == sorted(set(range(30)) - set(folds[0]["test"]))


def test_racing_writers_lose_no_group(tmp_path):
    files = [write(tmp_path / f"{n}.txt", range(10 * n, 10 * n + 20)) for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda file: side_of(Numbers(file, split_file=tmp_path / "out/split.json")), files))
    stored = json.loads((tmp_path / "out/split.json").read_text())
    assert all(key in stored[split] for module in found for key, split in module.items())
    assert {file.name for file in (tmp_path / "out").iterdir()} <= {"split.json", ".split.json.lock"}


@given(
    st.sets(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=1)
    | st.sets(st.integers(-(2**63), 2**63 - 1), min_size=1)
)
def test_any_keys_survive_both_formats(tmp_path, names):
    memory = RememberedSplit("name", np.unique(list(names)), (np.arange(len(names)) % 3).astype(np.uint8))
    torch.save(memory.state, file := io.BytesIO())
    write_split_file(tmp_path / "split.json", memory)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for copy in (RememberedSplit.from_state(state), read_split_file(tmp_path / "split.json")):
        assert (copy.keys.tolist(), copy.sides.tolist()) == (memory.keys.tolist(), memory.sides.tolist())


def test_a_key_from_a_name_that_is_not_utf8_survives_the_split_file(tmp_path):
    write_split_file(tmp_path / "split.json", RememberedSplit("name", np.array(["caf\udce9"]), np.zeros(1, np.uint8)))
    assert read_split_file(tmp_path / "split.json").keys.tolist() == ["caf\udce9"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "cannot be read"),
        ("[]", "not a split file"),
        ('{"version": 2, "grouped_by": "group"}', "version 2"),
        ('{"version": "1", "grouped_by": "group"}', "must be a whole number"),
        ('{"version": 1, "grouped_by": "group", "train": [1], "train": [2]}', "'train' is there twice"),
        ('{"version": 1, "grouped_by": "scene"}', "lists groups by scene"),
        ('{"version": 1, "grouped_by": "group", "train": [1], "test": [1]}', "group 1 on two sides"),
        ('{"version": 1, "grouped_by": "group", "train": [1, "2"]}', "all integers or all strings"),
        ('{"version": 1, "grouped_by": "group", "valid": [1]}', "'valid'"),
    ],
)
def test_a_bad_split_file_is_reported_and_left_as_it_is(tmp_path, content, cause):
    (file := tmp_path / "split.json").write_text(content)
    with pytest.raises(DataError, match=f"split.json.*{cause}"):
        Numbers(write(tmp_path / "a.txt", range(9)), split_file=file).setup()
    assert file.read_text() == content


def test_a_checkpoint_with_other_kinds_of_groups_is_refused(tmp_path):
    state = DatasetDataModule(range(3), ["a", "b", "c"]).state_dict()
    with pytest.raises(DataError, match="such as 'a', and this run of another type, such as 0, so a leak cannot"):
        restored(Numbers(write(tmp_path / "a.txt", range(9))), state).setup()
    with pytest.raises(DataError, match="version 2"):
        restored(Numbers(tmp_path), state | {"version": 2})


VERSION_1 = {"train": [0, 1, 2, 7, 8, 9, 10], "val": [4, 6], "test": [3, 5, 11]}


def test_a_version_1_split_file_opens(tmp_path):
    file = Path(shutil.copy(STORED / "split-v1.json", tmp_path))
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")  # as an editor on Windows saves it
    assert sides(Numbers(write(tmp_path / "a.txt", range(12)), split_file=file)) == VERSION_1


def test_a_version_1_checkpoint_resumes(tmp_path):
    module, model = Numbers(write(tmp_path / "a.txt", range(12)), batch_size=2), Probe()
    quiet_trainer(max_epochs=2).fit(model, module, ckpt_path=STORED / "checkpoint-v1.ckpt", weights_only=True)
    assert sides(module) == VERSION_1
    assert [rows for rows, _ in model.seen["train"]] == [[10, 0], [8, 2], [9]]


def test_version_1_state_with_string_keys_opens():
    module = DatasetDataModule(range(5), list("abcdé"))
    assert sides(restored(module, torch.load(STORED / "state-v1.pt", weights_only=True))) == {
        "train": ["c"],
        "val": ["a", "é"],
        "test": ["b", "d"],
    }


def test_a_group_that_the_checkpoint_does_not_know_was_in_no_split_of_training():
    trained, grown = DatasetDataModule(range(30)), DatasetDataModule(range(60))
    given = DatasetDataModule({"test": range(3)}, groups=[70, 71, 72])
    assert grown.assignment.splits_in_training(range(60)) == grown.splits_of(range(60))
    grown.load_state_dict(trained.state_dict())
    assert grown.assignment.splits_in_training(range(60)) == trained.splits_of(range(30)) + ["new"] * 30
    given.load_state_dict(DatasetDataModule(range(30), groups=range(30)).state_dict())
    assert given.assignment.splits_in_training(range(3)) == ["test"] * 3
