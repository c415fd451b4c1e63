"""The group key of a state, or of the field that `group_by` names."""

import json
import re
import unicodedata
from contextlib import suppress
from typing import Any

import xxhash

from datamodules.decisions.values import parse

LONGEST_KEY = 64
SLICE_CHARACTERS = 1 << 16

_canonical = json.JSONEncoder(sort_keys=True, ensure_ascii=False, separators=(",", ":")).encode
_WHITESPACE = re.compile(r"\s")
_STRUCTURED = re.compile(r"\s*[{\[]")


def normal_text(text: str) -> str:
    """In Unicode's NFKC form, with single spaces between its words and none around them."""
    if len(text) <= SLICE_CHARACTERS:
        text = unicodedata.normalize("NFKC", text)
        if "  " in text or not text.isprintable():  # the space is the only whitespace that counts as printable
            return " ".join(text.split())
        return text.strip()
    slices, start = [], 0  # a list of all the words would take many times the memory of the text
    while start < len(text):
        gap = _WHITESPACE.search(text, start + SLICE_CHARACTERS)
        end = gap.start() if gap else len(text)
        slices.append(" ".join(unicodedata.normalize("NFKC", text[start:end]).split()))
        start = end
    return " ".join(filter(None, slices))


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
