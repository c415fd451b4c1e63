"""The group key of a state, or of the field that `group_by` names."""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

import xxhash

from datamodules.decisions.values import parse

LONGEST_KEY = 64
SLICE_CHARACTERS = 1 << 16
LONGEST_NORMAL_TEXT = 18 * SLICE_CHARACTERS  # no character decomposes into more than 18
MOST_MARKS = 32  # on one letter

_canonical = json.JSONEncoder(sort_keys=True, ensure_ascii=False, separators=(",", ":")).encode
_STRUCTURED = re.compile(r"\s*[{\[]")


def normal_text(text: str) -> str:
    """In Unicode's NFKC form, with single spaces between its words and none around them.

    A hash stands for a text whose decomposed form is longer than `LONGEST_NORMAL_TEXT`.
    """
    if len(text) > SLICE_CHARACTERS:
        return _normal_long_text(text)
    text = unicodedata.normalize("NFKC", text)
    if "  " in text or not text.isprintable():  # the space is the only whitespace that counts as printable
        return " ".join(text.split())
    return text.strip()


def _normal_long_text(text: str) -> str:
    """Goes a slice at a time, since a text's words or its normal form can take many times its own memory."""
    kept, length, digest = [], 0, xxhash.xxh3_128()
    for piece in _decomposed_pieces(text):
        digest.update(piece.encode())
        if (length := length + len(piece)) <= LONGEST_NORMAL_TEXT:
            kept.append(piece)
    return unicodedata.normalize("NFKC", "".join(kept)) if length <= LONGEST_NORMAL_TEXT else digest.hexdigest()


def _decomposed_pieces(text: str) -> Iterator[str]:
    """Together they are the text in NFKD form, with single spaces between its words."""
    start, has_words, after_space = 0, False, False
    while start < len(text):
        end = start + SLICE_CHARACTERS
        marks = takewhile(unicodedata.combining, text[end : end + MOST_MARKS])  # stay with their letter
        end += len(list(marks))
        piece = unicodedata.normalize("NFKD", text[start:end])
        if words := " ".join(piece.split()):
            yield f" {words}" if has_words and (after_space or piece[0].isspace()) else words
            has_words = True
        start, after_space = end, piece[-1].isspace()


def _normal_value(value: Any) -> Any:
    """Without what a table export changes: it adds nulls, and turns whole numbers into floats."""
    if isinstance(value, str):
        return normal_text(value)
    if isinstance(value, dict):
        return {normal_text(key): _normal_value(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_normal_value(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _hash(state: Any) -> int:
    return xxhash.xxh3_64_intdigest((state if isinstance(state, str) else _canonical(state)).encode()) >> 1


def _unpacked(state: Any) -> Any:
    if isinstance(state, str) and _STRUCTURED.match(state):
        with suppress(ValueError):
            return parse(state)
    return state


def state_keys(state: Any) -> tuple[int, int]:
    """The state's key, and the key under which version 1 of checkpoints and split files stored it.

    Both ignore the order of keys, and whether the state is JSON or a string that holds it. The first also ignores
    whitespace, Unicode normal form and null members. The two are equal for a state that is already normal.
    """
    state = _unpacked(state)
    former, normal = _hash(state), _normal_value(state)
    return former if isinstance(state, str) and normal == state else _hash(normal), former


def field_key(value: Any) -> str:
    """A readable key for the value of `group_by`; empty if there is none. 7, 7.0 and "7" are one group."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None or value != value else value if isinstance(value, str) else _canonical(value)
    return text if len(text) <= LONGEST_KEY else f"{text[: LONGEST_KEY - 17]}#{_hash(_unpacked(text)):016x}"
