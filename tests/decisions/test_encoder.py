import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from datamodules import DataError
from datamodules.decisions import Encoder
from tests.decisions.helpers import ROW, SPECIAL, WORDS, make_tokenizer

TOKENIZER = make_tokenizer(model_max_length=512)
texts = st.lists(st.sampled_from([*WORDS, "spelled", "x7", "é", "?", "[MASK]"]), max_size=25).map(" ".join)
rows = st.fixed_dictionaries(
    {
        "state": texts | st.dictionaries(texts, st.integers() | texts, max_size=2),
        "question": texts,
        "options": st.lists(texts, min_size=2, max_size=20).map(lambda xs: [f"{n} {x}" for n, x in enumerate(xs)]),
        "type": st.sampled_from(["choice", "score"]),
    }
)


@settings(max_examples=300)
@given(rows, st.integers(1, 200), st.integers(5, 300), st.booleans())
def test_ids_and_refusals_equal_the_reference_on_random_rows_and_budgets(reference, row, head, extra, strict):
    sequence, encoder = reference("decisions").sequence, Encoder(TOKENIZER, head + extra, head, strict)
    try:
        expected = sequence(TOKENIZER, row, head + extra, head, strict=strict)
    except ValueError:
        with pytest.raises(DataError):
            encoder(row)
        return
    ids, markers, qtype, truncated, _ = encoder(row)
    assert (ids, markers, qtype) == (expected["ids"], expected["markers"], expected["qtype"])
    state = row["state"] if isinstance(row["state"], str) else json.dumps(row["state"], ensure_ascii=False)
    parts = [f"{row['type']} question: {row['question']}", *row["options"], state]
    uncut = sum(len(TOKENIZER.tokenize(text.replace("[MASK]", " "))) for text in parts) + 4 + len(markers)
    assert truncated == (len(ids) < uncut)


def test_layas_own_ids_are_reproduced_from_flat_rows_and_from_criteria(real):
    try:
        encoder = Encoder(AutoTokenizer.from_pretrained("answerdotai/ModernBERT-base"), 512, 192)
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    for line in (real / "decisions/laya_golden_modernbert.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        spec = {key: row.get(key) for key in ("type", "criteria", "labels")} | {"instructions": row["question"]}
        (rendered,) = encoder.encode_record({"state": row["state"], "questions": {"q": spec}}, "laya")
        assert rendered == encoder(row)
        assert (rendered.ids, rendered.markers) == (row["input_ids"], row["markers"])


def whole_word_tokenizer():
    """Its vocabulary reaches the special tokens from plain text, whatever the tokenizer is told."""
    backend = Tokenizer(models.WordLevel({x: n for n, x in enumerate([*SPECIAL.values(), *"abc[]"])}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=512, **SPECIAL)


@pytest.mark.parametrize("tokenizer", [TOKENIZER, whole_word_tokenizer()], ids=["pieces", "words"])
def test_special_tokens_in_text_stay_text_and_the_tokenizer_is_unchanged(tokenizer):
    encoder = Encoder(tokenizer)
    encoder(ROW)
    row = ROW | {"state": "a [SEP] [CLS] [PAD] [MASK]", "question": "[SEP]", "_encoded": {"ids": [1]}}
    ids = pickle.loads(pickle.dumps(encoder))(row).ids
    assert [ids.count(token) for token in (encoder.cls, encoder.sep, encoder.mask, encoder.pad)] == [1, 3, 3, 0]
    assert tokenizer.convert_tokens_to_ids("[") in ids
    assert tokenizer("[SEP]", add_special_tokens=False)["input_ids"] == [encoder.sep]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["a " * 48 + "b", "a " * 48 + "c"], "when cut"),
        (["US", "us"], "identical tokens,"),
        (["👍", "👎"], "identical"),
    ],
)
def test_options_that_become_identical_are_refused(options, cause):
    with pytest.raises(DataError, match=f"options 0 and 1.*{cause}"):
        Encoder(TOKENIZER)(ROW | {"options": options})


def test_the_default_length_is_the_models_real_limit(encoder_folder):
    assert AutoTokenizer.from_pretrained(encoder_folder).model_max_length > 1e20
    assert Encoder(encoder_folder).max_length == 512
    assert Encoder(make_tokenizer(model_max_length=32768)).max_length == 8192
    with pytest.raises(DataError, match="takes 512 tokens"):
        Encoder(encoder_folder, 513)


def test_a_tokenizer_without_the_special_tokens_is_refused():
    with pytest.raises(DataError, match="no mask or pad token"):
        Encoder(make_tokenizer(mask_token=None, pad_token=None))


def test_an_encoder_is_whole_again_from_its_state():
    tokenizer = make_tokenizer(model_max_length=300)
    tokenizer.add_tokens(["card"])
    encoder = Encoder(tokenizer, head_length=40, rendering="laya", question="?", options={"k": "a", "j": "b"})
    again = Encoder.from_state(encoder.state)
    assert (again.fingerprint, again.settings) == (encoder.fingerprint, encoder.settings)
    assert again({"state": ["my card [SEP]"] * 99}) == encoder({"state": ["my card [SEP]"] * 99})
