import numpy as np
import pandas as pd
import pytest
import torch

from datamodules import DataError
from tests.core.splitting.helpers import side_of, split


def test_lists_serve_as_arrays():
    result = split(
        ["a", "b", "c"],
        run_lengths=[2, 1, 2],
        strata=["x", "y", "y"],
        usable=[1, 0, 1, 1, 1],
        lengths=[5, 4, 3, 2, 1],
        origins=[0, 0, 0],
        stated_sides=[0, 1, 2],
    )
    assert [result.rows(name).tolist() for name in ("train", "val", "test")] == [[0], [2], [3, 4]]
    assert result.lengths.tolist() == [5, 4, 3, 2, 1]
    assert result.strata_of([0, 1, 4]).tolist() == [0, 0, 1]
    assert result.splits_of([1, 2, 3]) == ["train", "val", "test"]


@pytest.mark.parametrize(
    "name", ["run_lengths", "lengths", "usable", "origins", "strata", "stated_sides", "has_own_val", "former_groups"]
)
def test_a_declaration_of_the_wrong_size_is_named(name):
    with pytest.raises(ValueError, match=rf"Source\.{name} must hold one value for each of 4 .*\(3,\)"):
        split([1, 2, 3, 4], **{name: [0, 0, 0]})


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"run_lengths": [1, -1, 1]}, "run_lengths holds -1"),
        ({"run_lengths": [1.5, 1, 1]}, "run_lengths must hold integers"),
        ({"origins": [0, 1, 0]}, r"origins holds 1 \(valid: 0 to 0\)"),
        ({"stated_sides": [0, 9, 0]}, "stated_sides holds 9"),
        ({"usable": [0, 1, 2]}, "usable must hold only True and False"),
        ({"lengths": [1, np.nan, 2]}, "lengths must hold numbers"),
        ({"former_groups": ["a", "b", "c"]}, "both hold integers"),
        ({"labels": [0, 1]}, "^strata must hold one value for each of 3 rows"),
        ({"labels": [[0], [1, 2], []]}, "^strata .* not lists"),
        ({"identify": lambda keys: keys[:1]}, "Source.identify must hold"),
        ({"select": lambda sides: [True]}, "Source.select must hold"),
    ],
)
def test_a_bad_declaration_is_named(declared, cause):
    with pytest.raises(ValueError, match=cause):
        split([1, 2, 3], **declared)


def test_given_splits_need_origins():
    with pytest.raises(TypeError, match="must set `origins`"):
        split([1, 2, 3], given=("train", "test"))


@pytest.mark.parametrize(
    "groups",
    [
        *(["a", "b", missing, "c"] for missing in (None, float("nan"), "", " \t", pd.NA, pd.NaT)),
        [1, 2, None, 3],
        [b"a", b"b", b"", b"c"],
        np.array([1, 2, np.nan, 3]),
        torch.tensor([1, 2, np.nan, 3]),
        np.array(["2020", "2021", "NaT", "2022"], "datetime64[Y]"),
        *(pd.Series(["a", "b", None, "c"], [9, 8, 7, 6], kind) for kind in (object, "string", "category")),
        pd.Series([1, 2, None, 3], dtype="Int64"),
    ],
    ids=lambda groups: type(groups).__name__,
)
def test_a_missing_key_is_refused_with_its_row(groups):
    with pytest.raises(DataError, match="input_0: row 2 has no group key"):
        split(groups)
    with pytest.raises(DataError, match="row 5 has no"):
        split(groups, run_lengths=[2, 3, 1, 1])


@pytest.mark.parametrize(
    "groups",
    [
        [1.0, 2.5, 3.0],
        np.array([1, 2, 3], object),
        [1, "a", 2.5],
        ["nan", "None", "é"],
        [b"a", b"b", b"c"],
        np.array([2**63 + 1, 2, 3], np.uint64),
        np.array([0.1, 0.2, 0.3], np.float32),
        np.array(["2020", "2021", "2022"], "datetime64[D]"),
    ],
    ids=str,
)
def test_keys_have_the_form_in_which_version_1_stored_them(groups):
    array = np.asarray(groups)
    stored = np.unique(array.astype(np.int64 if array.dtype.kind in "iub" else str))
    assert split(groups).remembered.keys.tolist() == stored.tolist()


def test_a_key_that_would_differ_in_the_next_run_is_refused():
    with pytest.raises(ValueError, match="no lasting text"):
        split([object(), object(), object()])
    with pytest.raises(ValueError, match=r"shape \(3, 2\)"):
        split([(1, 2), (3, 4), (5, 6)])


def test_ids_keep_their_side_when_a_table_changes_their_type():
    ids = np.arange(-50, 200)
    expected = split(ids).splits_of(range(250))
    for form in (ids.astype(float), ids.astype(str), ids.astype(object), [f"{key:05}" for key in ids]):
        assert split(form).splits_of(range(250)) == expected


def test_labels_of_several_types_and_missing_ones_are_strata_too():
    strata = split(range(6), labels=np.array(["a", None, 1, "a", None, 1], object)).strata_of(range(6))
    assert strata[:3].tolist() == strata[3:].tolist()
    assert len(set(strata)) == 3


def test_keys_of_one_identity_are_one_group():
    def content(keys):
        return [key[-1] for key in keys]

    assert sorted(side_of(split(["b#1", "a#1", "c#2", "d#3"], identify=content))) == ["a#1", "c#2", "d#3"]
    with pytest.raises(DataError, match=r"copies count as one.*2 group\(s\) cannot fill"):
        split(["a#1", "b#1", "c#2", "d#2", "e#1"], identify=content)
