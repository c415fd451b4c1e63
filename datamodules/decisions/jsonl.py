"""Lines of JSON, within stated limits."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datamodules.core.errors import DataError, reading

MAX_LINE = 1 << 24  # characters
MAX_DEPTH = 100
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError(f"has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice in one object.")
    return result


_decode = json.JSONDecoder(object_pairs_hook=_object).decode


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [member for group in members for member in group if isinstance(member, dict | list)]
    return bool(level)


def parse(text: str) -> Any:
    """One JSON value. A fault is a `ValueError` whose message continues "the line ..."."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        raise ValueError("is not UTF-8. Save the file as UTF-8.") from None
    try:
        value = _decode(text)
        if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
            raise RecursionError
        if _ESCAPED_SURROGATE.search(text):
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


def lines(file: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines that are neither blank nor a `#` comment. `parse` reports bytes that are not UTF-8."""
    with reading(file, "text"), file.open(encoding="utf-8", errors="surrogateescape") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise DataError(f"{file}: line {number} is longer than the limit of {MAX_LINE:,} characters.")
            text = line.lstrip("\ufeff").strip()  # joined files can have a byte order mark on any line
            if text and not text.startswith("#"):
                yield number, text
