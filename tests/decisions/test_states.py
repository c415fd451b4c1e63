import json
import shutil
import unicodedata
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError, DecisionsDataModule
from datamodules.decisions import states
from datamodules.decisions.states import normal_text, state_keys
from tests.decisions.helpers import ROW, make_tokenizer, write_rows

TOKENIZER = make_tokenizer(model_max_length=512)
STORED = Path(__file__).parent / "stored"
"""Generated rows, and the split file, the checkpoint and the rows of each split that release 0.1.0 made of them."""

words = st.lists(st.text("aé한ﬁ²\u0323.", min_size=1, max_size=4), max_size=6)
gaps = st.text(" \n\t\xa0\u2003", min_size=1, max_size=3)


@given(words, gaps, st.sampled_from(["NFC", "NFD", "NFKC", "NFKD"]))
def test_whitespace_and_normal_form_do_not_change_a_key(words, gap, form):
    plain, other = " ".join(words), unicodedata.normalize(form, gap + gap.join(words) + gap)
    assert state_keys(other)[0] == state_keys(plain)[0] != state_keys(plain + "b")[0]
    assert (
        state_keys(json.dumps({"turns": [other], "n": 1.0, "x": None}))[0] == state_keys({"n": 1, "turns": [plain]})[0]
    )
    expected = normal_text(other)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(states, "SLICE_CHARACTERS", 3)
        assert normal_text(other) == expected
        patch.setattr(states, "LONGEST_NORMAL_TEXT", 0)
        long = [f"a long {text}" for text in (other, plain, plain + "b")]
        assert normal_text(long[0]) == normal_text(long[1]) != normal_text(long[2])


def test_a_normal_form_that_is_far_longer_than_its_text_is_not_held():
    assert len(normal_text("\ufdfa" * 70_000)) < 100


def test_words_that_are_divided_differently_are_different_states():
    assert len({state_keys(state)[0] for state in ("1 23", "12 3", "123")}) == 3


def test_an_overlap_is_shown_as_text():
    splits = {"train": [ROW | {"state": "Where is\x1b my card?"}], "test": [ROW | {"state": "Where  is\x1b my card? "}]}
    with pytest.raises(DataError, match=r"'Where is\\x1b my card\?'"):
        DecisionsDataModule(splits, TOKENIZER, fractions=(1, 0, 0)).setup()


@pytest.mark.parametrize("stored_in", ["split file", "checkpoint"])
def test_the_sides_of_version_1_are_found_and_a_merged_group_that_was_trained_on_is_train(stored_in, tmp_path):
    before = json.loads((STORED / "rows-v1.json").read_text())
    side = {row: split for split, rows in before.items() for row in rows}
    split_file = shutil.copy(STORED / "split-v1.json", tmp_path) if stored_in == "split file" else None
    for _ in range(2):  # the second run reads the file as the first left it
        module = DecisionsDataModule(STORED / "rows.jsonl", TOKENIZER, split_seed=1, split_file=split_file)
        if split_file is None:
            module.load_state_dict(torch.load(STORED / "checkpoint-v1.ckpt")["DecisionsDataModule"])
        now = {row: split for split in before for row in module.indices(split).tolist()}
        for first in range(0, 40, 5):  # of every five rows, the first two differ only in whitespace
            assert [now[row] for row in range(first + 2, first + 5)] == [
                side[row] for row in range(first + 2, first + 5)
            ]
            was = {side[first], side[first + 1]}
            assert now[first] == now[first + 1]
            assert now[first] in ({"train"} if "train" in was else was)


def test_a_respaced_copy_of_a_state_that_version_1_trained_on_is_a_leak(tmp_path):
    trained = next(row for row in json.loads((STORED / "rows-v1.json").read_text())["train"] if row % 5 == 4)
    test = write_rows(tmp_path / "a.jsonl", [ROW | {"state": f" plain\n{trained // 5}"}])
    module = DecisionsDataModule({"test": test}, TOKENIZER)
    module.load_state_dict(torch.load(STORED / "checkpoint-v1.ckpt")["DecisionsDataModule"])
    with pytest.raises(DataError, match=r"were in train.*plain"):
        module.setup()
