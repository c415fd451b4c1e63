import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from datamodules.decisions import Encoder, tokens
from datamodules.decisions.tokens import TextTokenizer
from tests.decisions.helpers import ROW, make_tokenizer

PIECES = ["the", "card", "it's", "12", "é", "e\u0301", "\u0301", "中文", "да", "?!", "[SEP]", "\0", "\x1c", "x" * 120]
SPACES = [" ", " ", " ", "  ", "   ", "\n", "\t ", "\xa0", "\u2003", "\u3000 ", ""]
texts = st.lists(st.tuples(st.sampled_from(SPACES), st.sampled_from(PIECES)).map("".join), max_size=12).map("".join)


def trained(splitter, normalizer=None, added=()):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.normalizer = splitter, normalizer
    corpus = [f"{a}{space}{b}" for a in PIECES[:-1] for space in SPACES for b in PIECES[:4]]
    backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=400, show_progress=False))
    backend.add_tokens(list(added))
    return backend


BACKENDS = {
    "bert": (trained(pre_tokenizers.BertPreTokenizer(), normalizers.BertNormalizer()), True),
    "pieces": (make_tokenizer().backend_tokenizer, True),
    "bytes": (trained(pre_tokenizers.ByteLevel(add_prefix_space=False), normalizers.NFC(), ["  ", "   "]), True),
    "bytes with a prefix": (trained(pre_tokenizers.ByteLevel(add_prefix_space=True)), True),
    "no splitting": (trained(None), False),
    "an added phrase": (trained(pre_tokenizers.Whitespace(), added=["the card"]), False),
    "a token that eats spaces": (trained(pre_tokenizers.ByteLevel(), added=[AddedToken("12", rstrip=True)]), False),
}
TOKENIZERS = {name: TextTokenizer(backend.to_str(), "[MASK]", []) for name, (backend, _) in BACKENDS.items()}


def whole(tokenize, text):
    return tokenize.backend.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("name", BACKENDS)
@settings(max_examples=25)
@given(st.lists(texts, min_size=1, max_size=6))
def test_tokenizing_each_word_once_gives_the_tokenizers_own_ids(name, batch):
    tokenize = TOKENIZERS[name]
    assert tokenize.by_word == BACKENDS[name][1]
    runs = tokenize(batch * 4, 4096)  # repeated, so that going by words pays
    assert [runs.one(n).tolist() for n in range(len(batch))] == [whole(tokenize, text) for text in batch]


@pytest.mark.parametrize("name", ["bert", "pieces", "bytes", "no splitting"])
@settings(max_examples=10)
@given(texts.filter(bool), texts, st.integers(1, 60), st.booleans())
def test_a_window_of_a_long_text_gives_the_ids_that_the_whole_would(name, unit, other, limit, keep_end):
    tokenize, text = TOKENIZERS[name], f"{other} {unit * (2000 // len(unit))} {other}"
    expected, runs = whole(tokenize, text), tokenize([text], limit, [keep_end])
    assert runs.cut(limit, keep_end).one(0).tolist() == (expected[-limit:] if keep_end else expected[:limit])
    assert (runs.lengths[0] > limit) == (len(expected) > limit)


@pytest.mark.parametrize(
    "state",
    ["the card " * 20_000, " " * 90_000 + "my card", "x" * 90_000 + " my card", ["my card"] * 20_000],
    ids=["prose", "padding", "one word", "turns"],
)
def test_the_tokenizer_never_sees_much_more_than_is_kept(state, monkeypatch):
    monkeypatch.setattr(tokens, "PIECE_CHARACTERS", 4096)
    encoder = Encoder(make_tokenizer(model_max_length=64), head_length=32, rendering="laya")
    seen, encode = [], TextTokenizer._encode
    monkeypatch.setattr(TextTokenizer, "_encode", lambda self, x: seen.append(sum(map(len, x))) or encode(self, x))
    row = encoder(ROW | {"state": state, "question": "which " * 20_000})
    assert max(seen) < 5000
    kept, text = row.ids[row.options_end + 1 : -1], str(state).replace("'", '"')
    expected = whole(encoder.serializer.tokenize, text)
    assert len(kept) == min(len(expected), 64 - row.options_end - 2)
    assert kept == (expected[-len(kept) :] if isinstance(state, list) else expected[: len(kept)])


def test_a_word_is_not_tokenized_again_while_there_is_room_to_remember_it(monkeypatch):
    monkeypatch.setattr(tokens, "REMEMBERED_WORDS", 2)
    tokenize, text = TextTokenizer(BACKENDS["bert"][0].to_str(), "[MASK]", []), "the card 12"
    tokenize([text] * 9, 99)
    seen, encode = [], tokenize._encode
    monkeypatch.setattr(tokenize, "_encode", lambda words: seen.extend(words) or encode(words))
    assert tokenize([text] * 9, 99).one(8).tolist() == whole(tokenize, text)
    assert seen == [" 12"]


def test_runs_are_copied_alike_in_blocks_of_any_size(monkeypatch):
    monkeypatch.setattr(tokens, "COPY_TOKENS", 3)
    out = np.zeros(9, int)
    tokens.Runs.end_to_end(np.arange(1, 7), [2, 0, 3, 1]).copy_to(out, np.array([7, 0, 1, 5]))
    assert out.tolist() == [0, 3, 4, 5, 0, 6, 0, 1, 2]
