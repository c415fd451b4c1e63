"""Sides that files state, former keys, selection, and what a finished split offers."""

import dataclasses
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.core.sides import NOWHERE, TEST, TRAIN, VAL
from datamodules.core.splitting import split_file
from datamodules.core.splitting.remembered import RememberedSplit
from datamodules.core.splitting.selection import keep_at_most
from datamodules.core.splitting.split_file import SplitFile
from tests.core.splitting.helpers import groups_of, side_of, split

methods = pytest.mark.parametrize("method", ["hash", "permutation"])


def stored(**sides):
    pairs = sorted((key, side) for side, name in enumerate(("train", "val", "test")) for key in sides.get(name, []))
    return RememberedSplit("group", np.array([key for key, _ in pairs]), np.array([x for _, x in pairs], np.uint8))


@methods
def test_stated_sides_stay_and_val_is_cut_only_where_the_files_state_none(method):
    stated = [TRAIN] * 30 + [VAL, TEST] + [TRAIN] * 30 + [TEST]
    origins = [0] * 32 + [1] * 31
    found = side_of(split(range(63), given=[None, None], origins=origins, stated_sides=stated, method=method))
    assert [found[key] for key in range(32)] == ["train"] * 30 + ["val", "test"]
    assert ({found[key] for key in range(32, 62)}, found[62]) == ({"train", "val"}, "test")
    one_capture = split(range(63), [None, None], origins=origins, stated_sides=stated, has_own_val=[True] * 63)
    assert one_capture.groups("val").tolist() == [30]


def test_runs_that_state_nothing_are_placed_by_the_rules_or_stay_with_their_group():
    found = side_of(split([*range(300), 7], stated_sides=[NOWHERE] * 300 + [TEST]))
    assert found == side_of(split(range(300))) | {7: "test"}
    assert len(side_of(split(range(4), stated_sides=[TRAIN, VAL, TEST, NOWHERE]))) == 4


@methods
@pytest.mark.parametrize("more", [{}, {"given": ["train"]}, {"folds": 2, "fold": 0}, {"folds": 2, "fold": 1}])
def test_what_the_files_hold_out_is_never_trained_on(method, more):
    found = side_of(split(range(12), stated_sides=[TRAIN] * 8 + [VAL, VAL, TEST, TEST], method=method, **more))
    assert [found[key] for key in range(8, 12)] == ["val", "val", "test", "test"]


def test_a_given_test_split_is_all_of_its_input():
    assert groups_of(split(range(3), given=["test"], stated_sides=[TRAIN, VAL, TEST])) == [[], [], [0, 1, 2]]


def test_a_group_that_is_stated_on_two_sides_goes_through_on_overlap():
    options = {"stated_sides": [TRAIN, TRAIN, VAL, TEST], "label": lambda key: f"<text of {key}>"}
    with pytest.raises(DataError, match=r"train and test share 1 group.*<text of 2>"):
        split([1, 2, 3, 2], **options)
    dropped = split([1, 2, 3, 2], on_overlap="drop", **options)
    assert groups_of(dropped) == [[1], [3], [2]]
    assert dropped.splits_of(dropped.rows("predict")) == ["train", "none", "val", "test"]
    with pytest.raises(DataError, match=r"test: 1 group.* were in train"):
        split([1, 2, 3, 4], remembered=stored(train=[4]), **options)


@methods
def test_a_group_that_was_trained_on_under_any_former_key_stays_in_train(method):
    before = stored(train=["a1"], val=["b1", "c1"], test=["a2", "b2", "d1"])
    former = ["a1", "a2", "b1", "b2", "c1", "d1"]
    for seed in range(5):
        result = split([key[0] for key in former], remembered=before, former_groups=former, seed=seed, method=method)
        assert groups_of(result) == [["a"], ["b", "c"], ["d"]]


def test_copies_that_version_1_split_by_name_stay_in_train():
    before = stored(train=["z#1"], val=["b#2"], test=["a#1", "c#3"])
    result = split(["a#1", "z#1", "b#2", "c#3"], remembered=before, identify=lambda keys: [x[-1] for x in keys])
    assert groups_of(result) == [["a#1"], ["b#2"], ["c#3"]]


def test_predict_is_every_row_of_a_plain_path_and_else_the_predict_or_test_split():
    assert split(range(20), usable=[False] + [True] * 19).rows("predict").tolist() == list(range(1, 20))
    assert split([5], allow_empty=True).groups("predict").tolist() == [5]
    assert split(range(4), ["train", "test"], origins=[0, 0, 0, 1]).rows("predict").tolist() == [3]
    assert split(range(3), ["test", "predict"], origins=[0, 1, 1]).rows("predict").tolist() == [1, 2]


def test_a_row_that_no_split_may_have_can_still_be_predicted():
    second = np.arange(9) == 1
    result = split(range(9), select=lambda sides: np.arange(9) > 1, predict_only=second, in_no_split=second)
    assert result.rows("predict").tolist() == result.groups("predict").tolist() == list(range(1, 9))
    assert (result.splits_of([1]), 1 in side_of(result)) == (["none"], False)


def test_selection_comes_after_the_split_and_moves_nothing():
    whole = split(range(100))
    part = split(range(100), select=lambda sides: keep_at_most(5, range(100), sides))
    assert side_of(part).items() < side_of(whole).items()
    assert (len(side_of(part)), set(side_of(part).values())) == (5, {"train", "val", "test"})
    assert part.rows("predict").tolist() == sorted(side_of(part))
    assert part.remembered.sides.tolist() == whole.remembered.sides.tolist()
    clips = split(range(100), select=lambda sides: keep_at_most(5, range(100), sides), rows_span_groups=True)
    assert (side_of(clips), len(clips.rows("predict"))) == (side_of(whole), 5)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.booleans()), min_size=1), st.integers(1, 5))
def test_a_limit_holds_unless_a_side_would_be_lost(runs, limit):
    strata, sides, among = (np.array(column) for column in zip(*runs, strict=True))
    kept = keep_at_most(limit, range(len(runs)), sides, strata, among)
    assert not (kept & ~among).any()
    assert set(sides[kept]) == set(sides[among])
    for stratum in set(strata[among]):
        size, offered = (kept & (strata == stratum)).sum(), among & (strata == stratum)
        assert min(limit, offered.sum()) <= size <= max(limit, 3)
        assert limit < 3 or set(sides[kept & offered]) == set(sides[offered])


def test_a_split_cannot_be_changed_and_without_makes_another():
    result = split(range(50))
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.sides = None
    with pytest.raises(ValueError, match="read-only"):
        result.rows("train")[0] = 1
    first, *rest = result.identities("train").tolist()
    assert result.without("train", [first, *result.identities("test")]).groups("train").tolist() == rest
    assert result.without("train", [first]).groups("test").tolist() == result.groups("test").tolist()
    assert first in result.groups("train")


def test_fingerprints_tell_groups_and_rows_apart():
    keys = list(range(50))
    plain, reversed_rows = split(keys), split(keys[::-1])
    assert plain.fingerprint() == reversed_rows.fingerprint() != split(keys, seed=1).fingerprint()
    others = [reversed_rows, split(keys, seed=1), split(keys, run_lengths=[2] * 50), split(keys, lengths=keys)]
    assert len({result.row_fingerprint() for result in (plain, split(keys), *others)}) == 5


def test_a_split_file_that_lists_every_group_is_only_read(tmp_path, monkeypatch):
    file = tmp_path / "split.json"
    first = split(range(30), split_file=pickle.loads(pickle.dumps(SplitFile(file))))
    assert json.loads(file.read_text())["test"] == first.groups("test").tolist()

    def refuse(path):
        raise PermissionError("read-only folder")

    monkeypatch.setattr(split_file, "FileLock", refuse)
    assert side_of(split(range(30), split_file=SplitFile(file), seed=9)) == side_of(first)
    with pytest.raises(DataError, match=r"split\.json: has groups to be added, and cannot be written"):
        split(range(31), split_file=SplitFile(file))
