"""From many texts to their token ids, in time and memory that follow what is kept of each."""

import json
import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from datamodules.core.source import expand_runs, offsets_of

MARGIN_TOKENS = 128  # read beyond what is kept, because the tokens next to a cut can differ from the whole text's
CHARACTERS_A_TOKEN = 8  # more than prose needs, so that one window is nearly always enough
PIECE_CHARACTERS = 1 << 18  # a tokenizer takes about 100 bytes a character
WORD_COST = 3  # a word costs about this many times more to tokenize alone than in its text
REMEMBERED_WORDS, LONGEST_REMEMBERED = 1 << 16, 32  # together about 10 MB
COPY_TOKENS = 1 << 18

_WORD_END = re.compile(r"(?<=\S) ")
_LAST_BYTES_OF_WHITESPACE = [chr(code).encode()[-1] for code in range(0x3001) if chr(code).isspace()]
_CAN_END_A_WORD = ~np.isin(np.arange(256), _LAST_BYTES_OF_WHITESPACE)
_LETTERWISE_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "StripAccents"}


class Runs(NamedTuple):
    """Sequences of token ids, each a run in one flat array."""

    ids: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def end_to_end(cls, ids: np.ndarray, lengths: Any) -> "Runs":
        offsets = offsets_of(lengths)
        return cls(ids, offsets[:-1], np.diff(offsets))

    def one(self, number: int) -> np.ndarray:
        return self.ids[self.starts[number] :][: self.lengths[number]]

    def take(self, numbers: np.ndarray) -> "Runs":
        return Runs(self.ids, self.starts[numbers], self.lengths[numbers])

    def cut(self, limits: Any, keep_end: Any = False) -> "Runs":
        """The first `limits` ids of each run, or the last where `keep_end` is true."""
        lengths = np.minimum(self.lengths, limits)
        return Runs(self.ids, self.starts + (self.lengths - lengths) * keep_end, lengths)

    def replaced(self, numbers: Sequence[int], others: Sequence[np.ndarray]) -> "Runs":
        """With other ids for the runs of these numbers."""
        starts, lengths = self.starts.copy(), self.lengths.copy()
        lengths[numbers] = [len(ids) for ids in others]
        starts[numbers] = len(self.ids) + offsets_of(lengths[numbers])[:-1]
        return Runs(np.concatenate([self.ids, *others]), starts, lengths)

    def copy_to(self, out: np.ndarray, places: np.ndarray) -> None:
        """Writes each run at its place, a block of runs at a time so that the index arrays stay small."""
        step = max(1, COPY_TOKENS // int(self.lengths.max(initial=1) or 1))
        for first in range(0, len(places), step):
            block = slice(first, first + step)
            lengths = self.lengths[block]
            out[expand_runs(places[block], lengths)] = self.ids[expand_runs(self.starts[block], lengths)]


def distinct(values: Sequence[Any]) -> tuple[list[Any], np.ndarray]:
    """The distinct values in order of appearance, and the number of each value among them."""
    numbers: dict[Any, int] = defaultdict(count().__next__)
    number_of_value = np.fromiter(map(numbers.__getitem__, values), np.int64, len(values))
    return list(numbers), number_of_value


class TextTokenizer:
    """Tokenizes users' text, in which a special token's spelling stays text and the mask token is erased.

    Args:
        definition: The tokenizer, as the JSON of the tokenizers library.
        mask: The spelling of the mask token.
        reserved: Ids that text must never give.
    """

    def __init__(self, definition: str, mask: str, reserved: Collection[int]) -> None:
        self.backend = Tokenizer.from_str(definition)
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = True
        self._mask, self._reserved = mask, sorted(reserved)
        self._unknown = self.backend.token_to_id(getattr(self.backend.model, "unk_token", None) or "")
        self.by_word = _tokenizes_word_by_word(self.backend)
        self._known_words: dict[str, bytes] = {}

    def __call__(self, texts: Sequence[str], limit: int, keep_end: Sequence[bool] | None = None) -> Runs:
        """The ids of each text. A text of more than `limit` tokens gives more than `limit`, but perhaps not all.

        Those that it gives are its first, or its last where `keep_end` is true.
        """
        needed = limit + MARGIN_TOKENS
        window = needed * CHARACTERS_A_TOKEN
        texts = [text.replace(self._mask, " ") for text in texts]
        long = {n: bool(keep_end and keep_end[n]) for n, text in enumerate(texts) if len(text) > window}
        windows = texts.copy()
        for number, at_end in long.items():
            text = texts[number]
            windows[number] = text[_next_word(text, len(text) - window) :] if at_end else text[:window]
        runs = self._encode_words(windows) if self.by_word else self._encode(windows)
        if sparse := [number for number in long if runs.lengths[number] < needed]:
            size = max(PIECE_CHARACTERS, 2 * window)
            runs = runs.replaced(sparse, [self._encode_pieces(texts[n], size, needed, long[n]) for n in sparse])
        return runs

    def _encode(self, texts: Sequence[str]) -> Runs:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        ids = array("i")
        for encoding in encodings:
            ids.fromlist(encoding.ids)
        runs = Runs.end_to_end(np.array(ids, np.int32), [len(encoding) for encoding in encodings])
        if len(places := np.flatnonzero(np.isin(runs.ids, self._reserved))):
            numbers = np.unique(np.searchsorted(runs.starts, places, "right") - 1).tolist()
            runs = runs.replaced(numbers, [self._spelled_out(runs.one(number)) for number in numbers])
        return runs

    def _spelled_out(self, ids: np.ndarray) -> np.ndarray:
        """Some vocabularies reach a special token from plain text as well. It is then spelled letter by letter."""
        result = []
        for token in ids.tolist():
            if token in self._reserved:
                letters = self.backend.encode(" ".join(str(self.backend.id_to_token(token))), add_special_tokens=False)
                result += [letter for letter in letters.ids if letter not in self._reserved]
            else:
                result.append(token)
        return np.array(result, np.int32)

    def _encode_words(self, texts: Sequence[str]) -> Runs:
        """The same ids as `_encode`, from tokenizing each distinct word once. A word keeps the space before it."""
        encoded = [text.encode() for text in texts]
        content = np.frombuffer(b"".join(encoded), np.uint8)
        text_edges = offsets_of([len(text) for text in encoded])
        is_edge = np.append(content == ord(" "), True)
        spaces = np.flatnonzero(is_edge[1:-1]) + 1
        is_edge[spaces] = _CAN_END_A_WORD[content[spaces - 1]]
        is_edge[text_edges] = True
        edges = np.flatnonzero(is_edge).astype(np.int64, copy=False)
        words = pa.LargeStringArray.from_buffers(len(edges) - 1, pa.py_buffer(edges), pa.py_buffer(content))
        vocabulary = words.dictionary_encode()
        if len(vocabulary.dictionary) * WORD_COST >= len(words):
            return self._encode(texts)
        numbers = np.frombuffer(vocabulary.indices.buffers()[1], np.int32, len(words))  # `to_numpy` imports pandas
        by_word = self._look_up(vocabulary.dictionary.to_pylist()).take(numbers)
        token_edges = offsets_of(by_word.lengths)[np.searchsorted(edges, text_edges)]
        return Runs.end_to_end(by_word.ids[expand_runs(by_word.starts, by_word.lengths)], np.diff(token_edges))

    def _look_up(self, words: list[str]) -> Runs:
        """The ids of distinct words. The first that are met are remembered, and the common ones are among those."""
        found = [self._known_words.get(word, b"") for word in words]
        new = [number for number, ids in enumerate(found) if not ids]
        runs = self._encode([words[number] for number in new])
        content, size = runs.ids.tobytes(), runs.ids.itemsize
        for number, start, length in zip(new, runs.starts.tolist(), runs.lengths.tolist(), strict=True):
            found[number] = content[start * size : (start + length) * size]
            if len(self._known_words) < REMEMBERED_WORDS and len(words[number]) <= LONGEST_REMEMBERED:
                self._known_words[words[number]] = found[number]
        return Runs.end_to_end(np.frombuffer(b"".join(found), np.int32), [len(ids) // size for ids in found])

    def _encode_pieces(self, text: str, size: int, needed: int, from_end: bool) -> np.ndarray:
        """For text with few tokens for its length, such as padding or one endless word: a piece at a time."""
        edges = [0, *(_next_word(text, place) for place in range(size, len(text), size)), len(text)]
        pieces = list(pairwise(edges))
        ids = np.empty(0, np.int32)
        for start, end in reversed(pieces) if from_end else pieces:
            piece = self._encode([text[start:end]]).one(0)
            left, right, cut = (piece, ids, end) if from_end else (ids, piece, start)
            if left[-1:].tolist() == right[:1].tolist() == [self._unknown] and text[cut - 1 : cut + 1].isalnum():
                right = right[1:]  # the two halves of one unknown word
            if len(ids := np.concatenate([left, right])) >= needed:
                break
        return ids


def _next_word(text: str, place: int) -> int:
    """The first end of a word shortly after `place`, or else `place`."""
    found = _WORD_END.search(text, place, place + 256)
    return found.start() if found else place


def _described(step: Any) -> dict[str, Any]:
    return {} if step is None else json.loads(step.__getstate__())


def _tokenizes_word_by_word(backend: Tokenizer) -> bool:
    """Whether no step of the tokenizer looks across the end of a word. Only pipelines known to qualify do."""
    normalizer, splitter = _described(backend.normalizer), _described(backend.pre_tokenizer)
    normalizers = {step["type"] for step in normalizer.get("normalizers", [normalizer]) if step}
    keeps_spaces = splitter.get("type") == "ByteLevel" and splitter.get("use_regex", True)
    if keeps_spaces:
        known = normalizers <= {"NFC", "Lowercase"}
    else:
        drops_spaces = splitter.get("type") in ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")
        known = drops_spaces and normalizers <= _LETTERWISE_NORMALIZERS

    def stays_in_a_word(token: Any) -> bool:
        text = token.content + (backend.normalizer.normalize_str(token.content) if normalizer else "")
        within = not any(letter.isspace() for letter in text) or (keeps_spaces and text.isspace())
        return within and (token.special or not (token.rstrip or token.single_word))

    added = backend.get_added_tokens_decoder().values()
    return bool(known and not getattr(backend.model, "dropout", None) and all(map(stays_in_a_word, added)))
