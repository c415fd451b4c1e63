"""Fits questions into their budgets: `CLS type question: ... SEP (MASK option)... SEP state SEP`.

The arithmetic is that of the Julia-1 and Laya models, done for many rows at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from datamodules.core.errors import MAX_PROBLEMS
from datamodules.core.source import offsets_of
from datamodules.decisions.questions import MAX_OPTIONS, QTYPES, Question
from datamodules.decisions.tokens import Runs, TextTokenizer, distinct

BLOCK = 8  # tokens; rows and batches are padded to a multiple of this, which suits tensor cores
OPTION_TOKENS = 48
SPARE_TOKENS = 16  # options are squeezed once they leave the question fewer than this
LEAST_QUESTION_TOKENS, LEAST_OPTION_TOKENS = 8, 4
FRAME_TOKENS = 4  # one CLS and three SEP
USEFUL_STATE_TOKENS = 64  # the least room for the state that advice on `head_length` tries to leave


class Layout(NamedTuple):
    """Rows end to end, each padded to whole blocks. `markers` has one entry an option."""

    ids: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    counts: np.ndarray
    markers: np.ndarray
    options_end: np.ndarray
    truncated: np.ndarray


class UnfitRows(Exception):
    """Some questions cannot be laid out. `causes` holds the reason by row number."""

    def __init__(self, causes: dict[int, str]) -> None:
        self.causes = causes


@dataclass(frozen=True)
class Serializer:
    """Lays out questions with one tokenizer and one set of budgets. `model_limit` serves only to give advice."""

    tokenize: TextTokenizer
    cls: int
    sep: int
    mask: int
    pad: int
    mask_text: str
    max_length: int
    head_length: int
    strict: bool
    model_limit: int

    def __call__(self, questions: Sequence[Question]) -> Layout:
        """One row for each of at least one question. Raises `UnfitRows`."""
        counts = np.array([len(question.options) for question in questions])
        first = offsets_of(counts)[:-1]
        row_of_option = np.repeat(np.arange(len(counts)), counts)
        texts, text_of_option = distinct(list(chain.from_iterable(question.options for question in questions)))
        by_text = self._options(texts)
        whole_options, whole_heads = by_text.take(text_of_option), self._heads(questions)
        whole_states = self._states(questions)

        uncut = np.add.reduceat(whole_options.cut(OPTION_TOKENS).lengths + 1, first)
        caps = _option_caps(self.head_length, counts, uncut)[row_of_option]
        options = whole_options.cut(caps)
        spent = np.add.reduceat(options.lengths + 1, first)
        budget = self.head_length - spent
        heads = whole_heads.cut(np.maximum(LEAST_QUESTION_TOKENS, budget))
        options_end = heads.lengths + 2 + spent
        room = self.max_length - options_end - 2
        options_cut = np.logical_or.reduceat(options.lengths < whole_options.lengths, first)
        state_cut = whole_states.lengths > room

        unfit = (room < 1) | ((counts > MAX_OPTIONS) & (budget < LEAST_QUESTION_TOKENS))
        unfit[row_of_option[options.lengths == 0]] = True
        unfit[_rows_with_twins(by_text, text_of_option, caps, row_of_option)] = True
        if self.strict:
            unfit |= options_cut | (whole_heads.lengths > budget) | state_cut
            unfit |= np.array([self._holds_mask(question) for question in questions])
        if unfit.any():
            rows = np.flatnonzero(unfit)[:MAX_PROBLEMS].tolist()
            raise UnfitRows({row: self._cause(questions[row], int(room[row])) for row in rows})

        states = whole_states.cut(room, np.array([question.keep_end for question in questions]))
        lengths = options_end + 2 + states.lengths
        edges, before = offsets_of(-(-lengths // BLOCK) * BLOCK), offsets_of(options.lengths + 1)[:-1]
        markers = before + (heads.lengths + 2 - before[first])[row_of_option]
        starts, marker_places = edges[:-1], edges[row_of_option] + markers
        ids = np.full(edges[-1], self.pad, np.int32)
        ids[starts], ids[marker_places] = self.cls, self.mask
        for place in (heads.lengths + 1, options_end, lengths - 1):
            ids[starts + place] = self.sep
        heads.copy_to(ids, starts + 1)
        options.copy_to(ids, marker_places + 1)
        states.copy_to(ids, starts + options_end + 1)
        truncated = options_cut | (heads.lengths < whole_heads.lengths) | state_cut
        return Layout(ids, starts, lengths, counts, markers, options_end, truncated)

    def _options(self, texts: Sequence[str]) -> Runs:
        return self.tokenize([f" {text}" for text in texts], OPTION_TOKENS)

    def _heads(self, questions: Sequence[Question]) -> Runs:
        heads, numbers = distinct([(question.qtype, question.text) for question in questions])
        texts = [f"{QTYPES[qtype]} question: {text}" for qtype, text in heads]
        return self.tokenize(texts, self.max_length).take(numbers)

    def _states(self, questions: Sequence[Question]) -> Runs:
        states, numbers = distinct([(question.state, question.keep_end) for question in questions])
        texts, keep_end = zip(*states, strict=True)
        return self.tokenize(texts, self.max_length, keep_end).take(numbers)

    def _holds_mask(self, question: Question) -> bool:
        return any(self.mask_text in text for text in (question.state, question.text, *question.options))

    def _cause(self, question: Question, room: int) -> str:
        """Why one question does not fit, and what would make it."""
        if self.strict and self._holds_mask(question):
            return f"holds the mask token {self.mask_text}, which strict=True refuses."
        runs = self._options(question.options)
        options, too_long = _as_tuples(runs), np.flatnonzero(runs.lengths > OPTION_TOKENS)
        if () in options:
            place = options.index(())
            return f"option {place} ({question.options[place][:80]!r}) gives no tokens. Reword it."
        if self.strict and len(too_long):
            return f"option {too_long[0]} has more than {OPTION_TOKENS} tokens, and strict=True refuses to cut."
        if twins := _twins(options):
            if np.isin(twins, too_long).any():
                return f"{_alike(question, twins, f' when cut to {OPTION_TOKENS}')} Put what differs first."
            return f"{_alike(question, twins)} Reword one, or use another tokenizer."

        head = int(self._heads([question]).lengths[0])
        squeezed = _squeezed(options, self.head_length)
        if not self._head_fits(options, head, self.head_length):
            advice = self._advice(question, options, head)
            if self.strict:
                return f"its question and options do not fit the head uncut, as strict=True requires. {advice}"
            if twins := _twins(squeezed):
                return f"{_alike(question, twins, ' when cut to fit the head')} {advice}"
            return f"its options do not fit the head. {advice}"
        if room < 1:
            return (
                f"its question and options leave no room for the state in max_length={self.max_length}. "
                f"They need a max_length of at least {self.max_length - room + 1}."
            )
        return f"its state has more tokens than the {room:,} that fit, and strict=True refuses to cut."

    def _head_fits(self, options: list[tuple[int, ...]], head: int, head_length: int) -> bool:
        squeezed = _squeezed(options, head_length)
        budget = head_length - _tokens_in(squeezed)
        if self.strict:
            return squeezed == options and head <= budget
        return not _twins(squeezed) and (len(options) <= MAX_OPTIONS or budget >= LEAST_QUESTION_TOKENS)

    def _advice(self, question: Question, options: list[tuple[int, ...]], head: int) -> str:
        """The `head_length` that cuts nothing if the model has room for it, or else the least that will do."""
        length = _uncut_head_length(options, head)
        if length + FRAME_TOKENS + USEFUL_STATE_TOKENS > self.model_limit:
            longer = range(self.head_length + 1, min(length + 1, self.model_limit - FRAME_TOKENS))
            length = next((x for x in longer if self._head_fits(options, head, x)), length)
        if length + FRAME_TOKENS >= self.model_limit:
            return (
                f"They need head_length={length}, and so a model that takes more than {self.model_limit} tokens. "
                + self._advice_on_shortening(question, head)
            )
        least = min(self.model_limit, length + FRAME_TOKENS + USEFUL_STATE_TOKENS)
        return f"Pass head_length={length}{f' and a max_length of {least} or more' * (self.max_length < least)}."

    def _advice_on_shortening(self, question: Question, head: int) -> str:
        """Names such as `card_not_working` take far fewer tokens with spaces."""
        spaced = _as_tuples(self._options([text.replace("_", " ") for text in question.options]))
        if (length := _uncut_head_length(spaced, head)) + FRAME_TOKENS + USEFUL_STATE_TOKENS <= self.model_limit:
            return (
                f"With spaces for their underscores, {length} would do: pass "
                "options={name: name.replace('_', ' ') for name in names}."
            )
        return "Or shorten them: the options argument can be a dict from each target to a shorter text."


def _option_caps(head_length: int, counts: np.ndarray, uncut: np.ndarray) -> np.ndarray:
    """The most tokens that an option may keep, given each row's number of options and what they take uncut."""
    squeezed = np.maximum(LEAST_OPTION_TOKENS, (head_length - SPARE_TOKENS) // counts) - 1
    return np.where(head_length - uncut < SPARE_TOKENS, np.minimum(squeezed, OPTION_TOKENS), OPTION_TOKENS)


def _as_tuples(options: Runs) -> list[tuple[int, ...]]:
    return [tuple(options.one(number)[:OPTION_TOKENS].tolist()) for number in range(len(options.lengths))]


def _uncut_head_length(options: list[tuple[int, ...]], head: int) -> int:
    return _tokens_in(options) + max(SPARE_TOKENS, head)


def _tokens_in(options: list[tuple[int, ...]]) -> int:
    return sum(len(option) + 1 for option in options)


def _squeezed(options: list[tuple[int, ...]], head_length: int) -> list[tuple[int, ...]]:
    cap = int(_option_caps(head_length, np.array(len(options)), np.array(_tokens_in(options))))
    return [option[:cap] for option in options]


def _twins(options: list[tuple[int, ...]]) -> tuple[int, int] | None:
    """The first two options that are the same."""
    places: dict[tuple[int, ...], int] = {}
    for place, option in enumerate(options):
        if places.setdefault(option, place) != place:
            return places[option], place
    return None


def _alike(question: Question, twins: tuple[int, int], when: str = "") -> str:
    first, second = (question.options[place][:80] for place in twins)
    return (
        f"options {twins[0]} and {twins[1]} ({first!r} and {second!r}) become identical tokens{when}, "
        "so the model cannot tell them apart."
    )


def _rows_with_twins(by_text: Runs, text_of_option: np.ndarray, caps: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The rows in which two options keep the same tokens. Each text is compared once for each cap that it meets."""
    pairs, pair_of_option = np.unique(text_of_option * (OPTION_TOKENS + 1) + caps, return_inverse=True)
    texts, pair_caps = np.divmod(pairs, OPTION_TOKENS + 1)
    ids, starts, lengths = by_text.take(texts).cut(pair_caps)
    spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    kinds, kind_of_pair = distinct([ids[start:end].tobytes() for start, end in spans])
    keys = np.sort(rows * len(kinds) + kind_of_pair[pair_of_option])
    return keys[1:][keys[1:] == keys[:-1]] // len(kinds)
