"""A tokenizer, the budgets and the way that records are read: all that decides the ids of a row."""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from datamodules.core.errors import DataError, log, whole
from datamodules.core.storage.cache import digest
from datamodules.decisions.layout import Serializer, UnfitRows
from datamodules.decisions.records import RecordParser
from datamodules.decisions.tables.memory import as_json
from datamodules.decisions.tokens import Runs, TextTokenizer
from datamodules.decisions.values import parse

LONGEST = 8192
_UNLIMITED = 1 << 30
_ROLES = ("cls_token", "sep_token", "mask_token", "pad_token", "unk_token")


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
        **reading: How records are read: `rendering`, `columns`, `question`, `options`, `max_options`, `keep` and
            `null_criteria`, as for `DecisionsDataModule`.
    """

    def __init__(
        self,
        tokenizer: Any,
        max_length: int | None = None,
        head_length: int = 256,
        strict: bool = False,
        **reading: Any,
    ) -> None:
        self.parser = RecordParser(**reading)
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
        self.vocabulary_size = len(tokenizer)
        limit = _model_limit(tokenizer)
        if limit is None and max_length is None:
            log.warning("%s states no length limit, so rows are cut at %d tokens. Pass max_length.", name, LONGEST)
        self.max_length = min(limit or LONGEST, LONGEST) if max_length is None else max_length
        if limit is not None and self.max_length > limit:
            raise DataError(f"{name}: its model takes {limit} tokens, so max_length cannot be {max_length}.")
        check_lengths(max_length, head_length)
        if self.max_length <= head_length + 4:
            raise DataError(f"{name}: its model takes {self.max_length} tokens. Pass a head_length well below that.")
        self.head_length, self.strict, self._model_limit = head_length, strict, limit or max(LONGEST, self.max_length)

    @cached_property
    def serializer(self) -> Serializer:
        """Lays out many questions at once, with a copy of the tokenizer that is ours alone."""
        mask = self.tokenizer.mask_token
        tokenize = TextTokenizer(self.tokenizer.backend_tokenizer.to_str(), mask, self._reserved)
        budgets = self.max_length, self.head_length, self.strict, self._model_limit
        return Serializer(tokenize, self.cls, self.sep, self.mask, self.pad, mask, *budgets)

    @cached_property
    def fingerprint(self) -> str:
        """Of the tokenizer's content."""
        special = [self.cls, self.sep, self.mask, self.pad, sorted(self._reserved)]
        return digest(self.serializer.tokenize.backend.to_str(), special)

    @property
    def settings(self) -> dict[str, Any]:
        """Every argument but the tokenizer, as plain values."""
        budgets = {"max_length": int(self.max_length), "head_length": int(self.head_length), "strict": self.strict}
        return budgets | self.parser.settings

    @cached_property
    def state(self) -> bytes:
        """The whole encoder, tokenizer included, as compressed JSON for a checkpoint."""
        content = {
            "tokenizer": self.serializer.tokenize.backend.to_str(),
            "special_tokens": {role: getattr(self.tokenizer, role) for role in _ROLES},
            "model_limit": int(self._model_limit),
            "settings": self.settings,
        }
        return zlib.compress(json.dumps(content).encode(), 1)

    @classmethod
    def from_state(cls, state: bytes) -> Self:
        """The encoder whose `state` this is. It needs no file and no network."""
        content = json.loads(zlib.decompress(state))
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(content["tokenizer"]),
            model_max_length=content["model_limit"],
            **content["special_tokens"],
        )
        encoder = cls(tokenizer, **content["settings"])
        encoder.state = state
        return encoder

    def __getstate__(self) -> dict[str, Any]:
        """Pickling our copy of the tokenizer would lose the flag that keeps special tokens out of text."""
        return {key: value for key, value in self.__dict__.items() if key not in ("serializer", "state")}

    def __call__(self, row: Mapping[str, Any]) -> Encoded:
        """Encodes one flat row: `state`, `question`, `options` and optionally `type`."""
        encoded = self.encode_record(row)
        if len(encoded) != 1:
            raise DataError(f"The record has {len(encoded)} questions. Use encode_record.")
        return encoded[0]

    def encode_record(self, record: Mapping[str, Any], rendering: str | None = None) -> list[Encoded]:
        """Encodes each question of a record, which may be flat or have several. `rendering` replaces our own."""
        parser = self.parser
        if rendering is not None:
            settings: dict[str, Any] = parser.settings | {"rendering": rendering}
            parser = RecordParser(**settings)
        try:
            questions = parser(parser.fields(parse(as_json(record, parser.wanted()))))
            layout = self.serializer(questions)
        except ValueError as error:
            raise DataError(f"The row cannot be encoded: {error}") from None
        except UnfitRows as error:
            raise DataError(*(f"The row cannot be encoded: {cause}" for cause in error.causes.values())) from None
        rows, markers = Runs(layout.ids, layout.starts, layout.lengths), Runs.end_to_end(layout.markers, layout.counts)
        cut, ends = layout.truncated.tolist(), layout.options_end.tolist()
        return [
            Encoded(rows.one(row).tolist(), markers.one(row).tolist(), question.qtype, cut[row], ends[row])
            for row, question in enumerate(questions)
        ]
