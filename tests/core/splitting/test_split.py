import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.core.splitting.permutation import permuted_sides
from tests.core.numbers import Numbers, sides, write

shares = st.tuples(*[st.integers(0, 10)] * 3).filter(any).map(lambda parts: tuple(p / sum(parts) for p in parts))


@pytest.mark.parametrize(
    ("seed", "val", "test"),
    [(0x5911_7000, [13, 14, 17], [6, 19, 24]), (0, [9, 22, 27], [1, 15, 24]), (12345, [2, 16, 25], [13, 21, 29])],
)
def test_membership_is_pinned_against_numpy_upgrades(tmp_path, seed, val, test):
    found = sides(Numbers(write(tmp_path / "a.txt", range(30)), split_seed=seed, split_method="permutation"))
    assert (found["val"], found["test"]) == (val, test)


def test_fold_membership_is_pinned_against_numpy_upgrades(tmp_path):
    module = Numbers(write(tmp_path / "a.txt", range(30)), folds=5, fold=1, split_method="permutation")
    assert sides(module)["val"] == [1, 2, 10, 14, 21, 26]


@given(st.lists(st.integers(0, 40), min_size=3).filter(lambda keys: len(set(keys)) > 2), shares, st.randoms())
def test_splits_are_disjoint_complete_and_independent_of_row_and_file_order(tmp_path, keys, fractions, rng):
    module = Numbers(write(tmp_path / "a.txt", keys), fractions=fractions)
    found = sides(module)
    assert sorted(key for side in found.values() for key in side) == sorted(set(keys))
    assert [bool(side) for side in found.values()] == [share > 0 for share in fractions]
    for split, groups in found.items():
        assert module.indices(split).tolist() == [row for row, key in enumerate(keys) if key in groups]
    rng.shuffle(keys)
    files = [write(tmp_path / "c.txt", keys[:2]), write(tmp_path / "b.txt", keys[2:])]
    assert sides(Numbers(files, fractions=fractions)) == found


@given(st.integers(3, 500), shares, st.integers(0, 2**32))
def test_membership_equals_the_reference_whenever_that_fills_the_wanted_splits(reference, count, fractions, seed):
    masks = reference("drop7").split_by_origin({"gameSeed": np.arange(count)}, fractions, seed)
    ours = permuted_sides(count, fractions, seed)
    if [mask.any() for mask in masks] == [share > 0 for share in fractions]:
        assert all(np.array_equal(ours == side, mask) for side, mask in enumerate(masks))


def test_a_share_of_zero_gets_none_of_the_remainder():
    assert np.bincount(permuted_sides(399, (0.8, 0.2, 0), 0), minlength=3).tolist() == [319, 80, 0]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6).filter(lambda sizes: sum(sizes) > 2))
def test_each_stratum_with_enough_groups_is_in_every_split(sizes):
    strata = np.repeat(np.arange(len(sizes)), sizes)
    found = permuted_sides(len(strata), (0.8, 0.1, 0.1), 0, strata)
    assert set(found) == {0, 1, 2}
    assert all(set(found[strata == stratum]) == {0, 1, 2} for stratum, size in enumerate(sizes) if size > 2)


def test_too_few_groups_is_an_error_that_says_what_to_pass(tmp_path):
    with pytest.raises(DataError, match=r"a\.txt.*1 group.*fractions=\(1, 0, 0\)"):
        Numbers(write(tmp_path / "a.txt", [4, 4])).setup()
    assert sides(Numbers(tmp_path, fractions=(1, 0, 0))) == {"train": [4], "val": [], "test": []}


@pytest.mark.parametrize(
    "bad",
    [
        *({"fractions": x} for x in [(0.8, 0.1, 0), (80, 10, 10), (0.8, -0.1, 0.3), (0.5, 0.5), (np.nan, 0, 1), "abc"]),
        *({"batch_size": x} for x in [0, 1.5, True]),
        {"folds": 3},
        {"folds": 3, "fold": 3},
        {"folds": 1, "fold": 0},
        {"on_overlap": "ignore"},
        {"num_workers": -1},
        {"seed": -1},
        {"transform": 3},
        {"transform_on": "gpu"},
        {"path": {"valid": "x"}},
        {"path": []},
    ],
    ids=str,
)
def test_a_bad_argument_fails_in_the_constructor(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Numbers(**{"path": "nowhere", **bad})


@pytest.fixture
def overlapping(tmp_path):
    keys = {"train": [1, 2, 3, 3, 5], "val": [3, 4, 6], "test": [4, 5], "predict": [1]}
    return {split: write(tmp_path / f"{split}.txt", found) for split, found in keys.items()}


def test_overlap_between_given_splits_is_an_error_that_names_them(overlapping):
    with pytest.raises(DataError, match=r"train and val share 1 group.*3.*train\.txt and .*val\.txt") as caught:
        Numbers(overlapping).setup()
    assert len(caught.value.problems) == 3


def test_overlap_is_dropped_from_the_earlier_split_or_kept(overlapping):
    assert sides(Numbers(overlapping, on_overlap="drop")) == {"train": [1, 2], "val": [3, 6], "test": [4, 5]}
    kept = Numbers(overlapping, on_overlap="keep")
    assert sides(kept)["train"] == [1, 2, 3, 5]
    assert kept.indices("predict").tolist() == [10]
    assert "LEAKS" in repr(kept)


def test_val_is_cut_from_a_given_train_by_group(tmp_path):
    path = {"train": write(tmp_path / "a.txt", [*range(18)] * 2), "test": write(tmp_path / "b.txt", [99])}
    found = sides(Numbers(path, split_method="permutation"))
    assert (len(found["train"]), len(found["val"]), found["test"]) == (16, 2, [99])
    assert sides(Numbers(path, fractions=(1, 0, 0)))["val"] == []


def test_folders_and_globs_are_read_in_numeric_order_without_stray_files(tmp_path):
    for name in ("10.txt", "2.TXT", "1.txt"):
        write(tmp_path / name, [name.split(".")[0]])
    (tmp_path / "._1.txt").write_bytes(b"\0\5")
    assert Numbers(tmp_path).source.groups.tolist() == [1, 2, 10]
    assert Numbers([tmp_path / "1*", tmp_path / "1.txt"], fractions=(1, 0, 0)).source.groups.tolist() == [1, 10]
    with pytest.raises(DataError, match=r"absent\*: no such file"):
        Numbers(tmp_path / "absent*").setup()
