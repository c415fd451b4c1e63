"""The default split: a group's side follows from its own key, and repairs are few and safe."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.core.index import Membership
from datamodules.core.keys import hash_keys
from datamodules.core.sides import SIDES
from datamodules.core.splitting.hashing import hashed_sides
from datamodules.core.splitting.repair import fill_empty_places
from tests.core.splitting.helpers import groups_of, side_of, split

seeds = st.integers(0, 2**32)
fractions = st.sampled_from([(0.8, 0.1, 0.1), (0.5, 0.3, 0.2), (0.9, 0.1, 0), (0.7, 0, 0.3), (0.98, 0.01, 0.01)])


def unrepaired(keys, shares, seed):
    sides = hashed_sides(hash_keys(np.array(keys)), shares, seed)
    return {key: SIDES[side] for key, side in zip(keys, sides, strict=True)}


def test_the_hash_is_pinned():
    names = [f"patient é{number}" for number in range(30)]
    assert groups_of(split(range(40)))[1:] == [[6, 11, 13, 19, 33], [29, 35]]
    assert [[names.index(key) for key in side] for side in groups_of(split(names))[1:]] == [[13, 16, 25, 5], [12, 27]]
    assert groups_of(split(range(40), folds=5, fold=1, seed=3))[1:] == [[3, 12, 22, 26, 28, 34, 39], [17, 38]]
    assert groups_of(split(range(9), labels=[0, 1, 2] * 3))[1:] == [[6, 7, 8], [2, 3, 4]]


@pytest.mark.parametrize("keys", [np.arange(50_000), np.arange(50_000) << 32, [f"p{n}" for n in range(50_000)]])
def test_shares_and_folds_come_out_near_those_asked_for(keys):
    assert [len(side) / 50_000 for side in groups_of(split(keys))] == pytest.approx([0.8, 0.1, 0.1], abs=0.006)
    assert len(split(keys, folds=3, fold=2).groups("val")) / 50_000 == pytest.approx(0.3, abs=0.008)


def test_another_seed_gives_an_independent_split():
    first, second = (set(split(range(20_000), seed=seed).groups("test")) for seed in (0, 1))
    assert len(first & second) == pytest.approx(200, abs=50)


@settings(max_examples=25)
@given(seeds, st.sampled_from([{}, {"folds": 4, "fold": 1}]))
def test_adding_removing_renaming_and_reordering_move_no_other_group(seed, folds):
    rng = np.random.default_rng(seed)

    def sides(name):
        keys = [f"{name}{rng.integers(9)}#x{content}" for content in rng.choice(600, 400, replace=False)]
        result = split(keys, seed=seed, identify=lambda keys: [key.partition("#")[2] for key in keys], **folds)
        return {key.partition("#")[2]: side for key, side in side_of(result).items()}

    before, after = sides("old"), sides("new")
    assert all(after[key] == before[key] for key in before.keys() & after.keys())


def test_val_is_the_same_groups_when_it_is_cut_from_a_given_train():
    train, val, _ = groups_of(split(range(500)))
    assert groups_of(split(train + val, given=["train"])) == [train, val, []]


@given(st.lists(st.integers(3, 9), min_size=1, max_size=5), fractions, seeds)
def test_each_empty_side_of_a_stratum_costs_exactly_one_move(sizes, shares, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes).tolist()
    keys = list(range(len(labels)))
    before, after = unrepaired(keys, shares, seed), side_of(split(keys, fractions=shares, seed=seed, labels=labels))
    wanted = {(label, side) for label in labels for side, share in zip(SIDES, shares, strict=True) if share}
    assert {(labels[key], after[key]) for key in keys} == wanted
    assert sum(before[key] != after[key] for key in keys) == len(wanted - {(labels[key], before[key]) for key in keys})


@given(st.integers(1, 3), st.booleans(), fractions, seeds)
def test_growth_never_holds_out_a_trained_group(strata, mixed, shares, seed):
    """The one limit: a stratum must start with three groups, of which the hash itself trains on one."""
    count = 3 * strata + 14
    natural = unrepaired(list(range(count)), shares, seed)
    trained = set()
    for size in range(3 * strata, count):
        rows = [(key, key % strata) for key in range(size)] + [(key, -1) for key in range(size) if mixed]
        found = side_of(split([key for key, _ in rows], labels=[x for _, x in rows], fractions=shares, seed=seed))
        assert all(found[key] == "train" for key in trained)
        if all(any(natural[key] == "train" for key in range(x, size, strata)) for x in range(strata)):
            trained = {key for key, side in found.items() if side == "train"}


def test_a_repair_is_logged_and_a_split_that_needs_none_is_silent(caplog):
    split(range(500))
    assert not caplog.records
    split(range(3))
    assert "were moved so that no split or fold is empty" in caplog.text


@pytest.mark.parametrize("method", ["hash", "permutation"])
def test_patients_with_one_rare_positive_row_reach_every_split_and_fold(method):
    patients = np.repeat(np.arange(100), 4)
    positive = (patients % 10 == 0) & (np.arange(400) % 4 == 1)
    for seed in range(25):
        options = {"labels": positive, "seed": seed, "method": method}
        whole = split(patients, **options)
        assert all(positive[whole.rows(name)].any() for name in SIDES)
        folds = [split(patients, folds=3, fold=fold, **options) for fold in range(3)]
        assert all(positive[fold.rows("val")].any() for fold in folds if positive[whole.rows("test")].sum() <= 7)
        assert Counter(key for fold in folds for key in fold.groups("val")) == Counter(
            set(range(100)) - set(whole.groups("test"))
        )
        assert positive[split(patients, given=["train"], **options).rows("val")].any()


def test_a_move_that_empties_another_stratum_is_made_up_for():
    """Stratum 2 can only be filled by a group that stratum 0 or 1 has on its only train place."""
    pairs = sorted([(0, 0), (1, 0), (2, 0), (3, 1), (4, 1), (5, 1), (0, 2), (3, 2), (6, 2)])
    groups, strata = np.array(pairs).T
    places = np.array([0, 1, 2, 0, 1, 2, 0])
    filled = fill_empty_places(places, np.arange(7), Membership(groups, strata), np.ones((3, 3), bool), train=0)
    assert all(set(filled[groups[strata == stratum]]) == {0, 1, 2} for stratum in range(3))


@given(st.integers(2, 6), st.integers(1, 8), seeds)
def test_no_fold_is_empty_and_each_group_is_val_once(folds, spare, seed):
    keys = range(folds + spare)
    options = {"fractions": (0.9, 0.1, 0), "seed": seed, "folds": folds}
    vals = [split(keys, fold=fold, **options).groups("val").tolist() for fold in range(folds)]
    assert all(vals)
    assert sorted(key for val in vals for key in val) == list(keys)
