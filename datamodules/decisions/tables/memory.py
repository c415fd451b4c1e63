"""Data given in Python: a list of dicts, a DataFrame or a Hugging Face `Dataset`. Neither library is imported."""

import datetime
import decimal
import json
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import xxhash

from datamodules.decisions.tables.arrow import BATCH_ROWS, ArrowTable
from datamodules.decisions.tables.base import MAX_RECORD, Entry


def _is_instance(value: Any, library: str, name: str) -> bool:
    """An object of a library can only exist once that library has been imported."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def is_data(value: Any) -> bool:
    """Whether this is records, as opposed to paths."""
    if isinstance(value, list | tuple):
        return any(isinstance(item, Mapping) for item in value)
    return _is_instance(value, "pandas", "DataFrame") or _is_instance(value, "datasets", "Dataset")


def _plain(value: Any) -> Any:
    """A JSON value for what `json` does not know."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID):
        return str(value)
    raise TypeError(f"an object of type {type(value).__name__}")


_encode = json.JSONEncoder(ensure_ascii=False, default=_plain).encode


def as_json(record: Any, wanted: list[str]) -> str:
    """A record as a line of JSONL. Of a field that is not wanted only the name stays, for messages."""
    if isinstance(record, Mapping):
        record = {str(name): value if name in wanted else None for name, value in record.items()}
    try:
        text = _encode(record)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"holds something that JSON cannot ({error}).") from None
    if len(text) > MAX_RECORD:
        raise ValueError(f"is longer than the limit of {MAX_RECORD:,} characters.")
    return text


@dataclass
class InMemory(ArrowTable):
    """Each record passes through JSON, so that it is checked as a file's would be and the user's is never changed."""

    data: Any = None

    @property
    def size(self) -> int:
        return self._content[1]

    @property
    def digest(self) -> str:
        """Of the wanted columns' content, which takes the place of a file's times in the cache's key."""
        return self._content[0]

    @cached_property
    def _content(self) -> tuple[str, int]:
        state, total = xxhash.xxh3_128(), 0
        for _, record, size in self._entries():
            state.update(f"{record!r}\n".encode())
            total += size
        return state.hexdigest(), total

    def entries(self, report: Callable[[int], object]) -> Iterator[Entry]:
        done = 0
        for entry in self._entries():
            done += entry[2]
            if not entry[0] % BATCH_ROWS:
                report(done)
            yield entry

    def _entries(self) -> Iterator[Entry]:
        data = self.data
        if _is_instance(data, "pandas", "DataFrame"):
            named_index = [name for name in data.index.names if name is not None and name not in data.columns]
            frame = data.reset_index(named_index) if named_index else data
            places = self.find_columns([str(name) for name in frame.columns])
            rows = frame.iloc[:, list(places.values())].itertuples(index=False, name=None)
            return self._as_json(dict(zip(places, row, strict=True)) for row in rows)
        if _is_instance(data, "datasets", "Dataset") and data.format["type"] != "custom":
            names = self.names_in(data.column_names)
            target = data.features.get(names.get(self.parser.column("target") or ""))
            chosen = data.select_columns(list(dict.fromkeys(names.values())))
            return self.records(chosen.with_format("arrow").iter(BATCH_ROWS), names, getattr(target, "names", None))
        return self._as_json(data)

    def _as_json(self, records: Iterable[Any]) -> Iterator[Entry]:
        for number, record in enumerate(records, 1):
            try:
                text = as_json(record, self.wanted)
                yield number, text, len(text)
            except ValueError as error:
                yield number, error, 0
