"""The serialization: `CLS type question: ... SEP (MASK option)... SEP state SEP`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer

from datamodules.core.errors import DataError, log, whole
from datamodules.core.storage.cache import digest
from datamodules.decisions.questions import QTYPES, Question, questions_in

LONGEST = 8192
OPTION_TOKENS = 48
SPARE_TOKENS = 16  # options are squeezed once they leave the question fewer than this
LEAST_QUESTION_TOKENS, LEAST_OPTION_TOKENS = 8, 4
_UNLIMITED = 1 << 30


class Encoded(NamedTuple):
    """`markers` are the places of the options' MASK tokens. `truncated` is true if anything was cut."""

    ids: list[int]
    markers: list[int]
    qtype: int
    truncated: bool
    options_end: int


def check_lengths(max_length: int | None, head_length: int) -> None:
    whole("head_length", head_length, 1)
    if max_length is not None and whole("max_length", max_length, 1) <= head_length + 4:
        raise ValueError(f"max_length ({max_length}) must exceed head_length ({head_length}) by more than 4.")


def _load(tokenizer: Any) -> Any:
    if not isinstance(tokenizer, str | Path):
        return tokenizer
    try:
        return AutoTokenizer.from_pretrained(str(tokenizer), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise DataError(f"{tokenizer}: cannot be loaded as a tokenizer's hub name or folder ({error})") from error


def _model_limit(tokenizer: Any) -> int | None:
    """Tokenizers often state no limit, so the model's own configuration is asked too."""
    limits = [tokenizer.model_max_length]
    if tokenizer.name_or_path:
        with suppress(OSError, ValueError, AttributeError):
            config = AutoConfig.from_pretrained(tokenizer.name_or_path, trust_remote_code=False)
            after_padding = config.model_type.endswith(("roberta", "camembert", "mpnet"))  # positions start at 2
            limits.append(config.max_position_embeddings - 2 * after_padding)
    return int(min(limits)) if min(limits) < _UNLIMITED else None


class Encoder:
    """Turns a row into token ids. Training uses this very class, so serving code should too.

    Args:
        tokenizer: A hub name, a folder or a Hugging Face tokenizer, which is left unchanged.
        max_length: Tokens in a row. If unset, the model's limit, at most 8192.
        head_length: The budget for the question and the options.
        strict: Whether to refuse a row rather than cut it, or erase a mask token in its text.
    """

    def __init__(
        self, tokenizer: Any, max_length: int | None = None, head_length: int = 256, strict: bool = False
    ) -> None:
        self.tokenizer = tokenizer = _load(tokenizer)
        name = getattr(tokenizer, "name_or_path", "") or "The tokenizer"
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise DataError(f"{name}: is not a Hugging Face tokenizer that is backed by the tokenizers library.")
        special = {role: getattr(tokenizer, f"{role}_token_id") for role in ("cls", "sep", "mask", "pad")}
        if missing := [role for role, token in special.items() if token is None]:
            raise DataError(
                f"{name}: has no {' or '.join(missing)} token. Use the tokenizer of a masked language model."
            )
        self.cls, self.sep, self.mask, self.pad = special.values()
        self._reserved = frozenset(special.values()) - {tokenizer.unk_token_id}
        self._mask_text = tokenizer.mask_token
        limit = _model_limit(tokenizer)
        if limit is None and max_length is None:
            log.warning("%s states no length limit, so rows are cut at %d tokens. Pass max_length.", name, LONGEST)
        self.max_length = min(limit or LONGEST, LONGEST) if max_length is None else max_length
        if limit is not None and self.max_length > limit:
            raise DataError(f"{name}: its model takes {limit} tokens, so max_length cannot be {max_length}.")
        check_lengths(max_length, head_length)
        if self.max_length <= head_length + 4:
            raise DataError(f"{name}: its model takes {self.max_length} tokens. Pass a head_length well below that.")
        self.head_length, self.strict = head_length, strict

    @cached_property
    def _backend(self) -> Tokenizer:
        """A copy of our own, in which text that spells a special token stays text."""
        backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def fingerprint(self) -> str:
        """Of the tokenizer's content."""
        special = [self.cls, self.sep, self.mask, self.pad, sorted(self._reserved)]
        return digest(self._backend.to_str(), special)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key != "_backend"}  # pickling loses its flag

    def __call__(self, row: Mapping[str, Any]) -> Encoded:
        """Encodes one flat row: `state`, `question`, `options` and optionally `type`."""
        encoded = self.encode_record(row)
        if len(encoded) != 1:
            raise DataError(f"The record has {len(encoded)} questions. Use encode_record.")
        return encoded[0]

    def encode_record(self, record: Mapping[str, Any], rendering: str = "julia") -> list[Encoded]:
        """Encodes each question of a record, which may be flat or have several."""
        try:
            questions = questions_in(record, rendering)
            tokens = self.tokenize(questions)
            return [self.lay_out(question, tokens) for question in questions]
        except ValueError as error:
            raise DataError(f"The row cannot be encoded: {error}") from None

    def tokenize(self, questions: Iterable[Question]) -> dict[str, list[int]]:
        """The ids of each distinct text in these questions, from one parallel call."""
        texts = list({text: None for question in questions for text in _texts(question)})
        cleaned = [text.replace(self._mask_text, " ") for text in texts]
        encodings = self._backend.encode_batch_fast(cleaned, add_special_tokens=False)
        return {text: self._unreserved(encoding.ids) for text, encoding in zip(texts, encodings, strict=True)}

    def _unreserved(self, ids: list[int]) -> list[int]:
        """Some vocabularies reach a special token from plain text as well. It is then spelled out."""
        if self._reserved.isdisjoint(ids):
            return ids
        result = []
        for token in ids:
            if token in self._reserved:
                letters = self._backend.encode(
                    " ".join(str(self._backend.id_to_token(token))), add_special_tokens=False
                )
                result += [letter for letter in letters.ids if letter not in self._reserved]
            else:
                result.append(token)
        return result

    def lay_out(self, question: Question, tokens: Mapping[str, list[int]]) -> Encoded:
        """Fits a question into the budgets. A fault is a plain `ValueError`."""
        texts = _texts(question)
        if self.strict and any(self._mask_text in text for text in texts):
            raise ValueError(f"holds the mask token {self._mask_text}, which strict=True refuses.")
        state, head, *whole_options = [tokens[text] for text in texts]
        options, budget = self._fit_options(whole_options)
        options_cut = options is not whole_options
        if self.strict and (options_cut or len(head) > budget):
            raise ValueError(
                f"its question and options do not fit head_length={self.head_length} uncut, with at most "
                f"{OPTION_TOKENS} tokens an option, and strict=True refuses to cut."
            )
        self._check_distinct(question, options, options_cut)
        ids = [self.cls, *head[: max(LEAST_QUESTION_TOKENS, budget)], self.sep]
        head_cut = len(ids) - 2 < len(head)
        *markers, end = accumulate([len(option) + 1 for option in options], initial=len(ids))
        for option in options:
            ids.append(self.mask)
            ids += option
        room = self.max_length - end - 2
        if room < 1:
            raise ValueError(f"its question and options leave no room for the state in max_length={self.max_length}.")
        if self.strict and len(state) > room:
            raise ValueError(
                f"its state has {len(state):,} tokens and room for {room:,}, and strict=True refuses to cut."
            )
        ids.append(self.sep)
        ids += state[:room]
        ids.append(self.sep)
        return Encoded(ids, markers, question.qtype, options_cut or head_cut or len(state) > room, end)

    def _fit_options(self, options: list[list[int]]) -> tuple[list[list[int]], int]:
        """The options, as the same list if none is cut, and the tokens that they leave for the question."""
        lengths, cap = list(map(len, options)), OPTION_TOKENS
        if self.head_length - len(options) - sum([min(length, cap) for length in lengths]) < SPARE_TOKENS:
            cap = min(cap, max(LEAST_OPTION_TOKENS, (self.head_length - SPARE_TOKENS) // len(options)) - 1)
        if max(lengths) > cap:
            options = [option[:cap] for option in options]
        return options, self.head_length - len(options) - sum(map(len, options))

    def _check_distinct(self, question: Question, options: list[list[int]], cut: bool) -> None:
        if not all(options):
            place = options.index([])
            raise ValueError(f"option {place} ({question.options[place][:80]!r}) gives no tokens. Reword it.")
        if len(set(map(tuple, options))) == len(options):
            return
        second = next(place for place, option in enumerate(options) if option in options[:place])
        first = options.index(options[second])
        remedy = "Put what differs first, or raise head_length" if cut else "Reword one, or use another tokenizer"
        raise ValueError(
            f"options {first} and {second} ({question.options[first][:80]!r} and {question.options[second][:80]!r}) "
            f"become identical tokens{' when cut' * cut}, so the model cannot tell them apart. {remedy}."
        )


def _texts(question: Question) -> list[str]:
    return [question.state, f"{QTYPES[question.qtype]} question: {question.text}", *[" " + x for x in question.options]]
