"""JSON text within stated limits, and the values that it gives."""

import json
import math
import re
import reprlib
from collections import Counter
from typing import Any

MAX_DEPTH = 100
_JSON_SPACE = " \t\n\r"
_LARGEST_FLOAT32 = 3.4e38
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError(f"has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice in one object.")
    return result


_decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode
_encode = json.JSONEncoder(ensure_ascii=False).encode
show = reprlib.repr


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [member for group in members for member in group if isinstance(member, dict | list)]
    return bool(level)


def check_utf8(text: str) -> None:
    """Files are decoded with `surrogateescape`, so that bytes which are not UTF-8 can be reported by line."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        raise ValueError("is not UTF-8. Save the file as UTF-8.") from None


def parse(text: str) -> Any:
    """One JSON value. A fault is a `ValueError` whose message continues "the line ..."."""
    check_utf8(text)
    try:
        value, end = _decode(text := text.strip(_JSON_SPACE))
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
        if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
            raise RecursionError
        if "\\" in text and _ESCAPED_SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(
            f"is not valid JSON at column {error.pos + 1}: {error.msg}. Each record takes one line."
        ) from None
    except RecursionError:
        raise ValueError(f"is nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except UnicodeEncodeError:
        raise ValueError("holds half of a surrogate pair, as when an emoji is cut in two.") from None
    return value


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else _encode(value)


def is_number(value: Any) -> bool:
    """Whether this is a number that float32 can hold. True and false are not."""
    return type(value) in (int, float) and abs(value) < _LARGEST_FLOAT32


def is_absent(value: Any) -> bool:
    """Whether this is how a table says "nothing": null, NaN, blank text, or an object that holds only nulls."""
    if value is None:
        return True
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, dict):
        return all(not isinstance(member, float) and is_absent(member) for member in value.values())
    return isinstance(value, float) and math.isnan(value)


def without_nulls(members: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value is not None}
