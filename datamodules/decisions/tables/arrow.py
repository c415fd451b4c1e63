"""Parquet files, and the Arrow tables inside a Hugging Face `Dataset`."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from datamodules.core.errors import reading
from datamodules.decisions.tables.base import Entry, Table
from datamodules.decisions.values import parse

BATCH_ROWS, BATCH_BYTES = 1024, 1 << 20

Convert = Callable[[Any], Any]


class ArrowTable(Table):
    """Gives the records of Arrow batches as the JSON values that they would be in a JSONL file."""

    def records(self, batches: Iterable[Any], names: dict[str, str], classes: list[str] | None) -> Iterator[Entry]:
        """`names` holds the table's name for each wanted column, and `classes` the names of its target's classes."""
        number = 0
        for batch in batches:
            columns = [batch.column(name) for name in names.values()]
            converters = self._converters(dict(zip(names, columns, strict=True)), classes)
            size = batch.nbytes // max(1, batch.num_rows)
            for values in zip(*(column.to_pylist() for column in columns), strict=True):
                number += 1
                record = dict(zip(names, values, strict=True))
                try:
                    for name, convert in converters.items():
                        record[name] = convert(record[name])
                    yield number, record, size
                except ValueError as error:
                    yield number, error, 0

    def _converters(self, columns: dict[str, Any], classes: list[str] | None) -> dict[str, Convert]:
        states = (self.parser.column("state"), "state")
        converters = {name: _converter(column.type, name in states) for name, column in columns.items()}
        if classes is not None:
            targets = dict(enumerate(self.parser.class_targets(classes))) | {-1: None}  # -1 is a withheld label
            converters[str(self.parser.column("target"))] = lambda number: targets.get(number, number)
        return {name: convert for name, convert in converters.items() if convert is not None}

    def names_in(self, header: list[str]) -> dict[str, str]:
        return {name: header[place] for name, place in self.find_columns(header).items()}


class Parquet(ArrowTable):
    """Only the wanted columns are read, a batch at a time."""

    def entries(self, report: Callable[[int], object]) -> Iterator[Entry]:
        with (
            reading(self.path, "Parquet", pa.ArrowException),
            pq.ParquetFile(self.path, buffer_size=BATCH_BYTES, pre_buffer=False) as file,
        ):
            names, metadata = self.names_in(file.schema_arrow.names), file.metadata
            total = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
            rows = max(1, min(BATCH_ROWS, BATCH_BYTES * metadata.num_rows // max(1, total)))
            batches = file.iter_batches(rows, columns=list(dict.fromkeys(names.values())), use_threads=False)
            classes = _class_names(file.schema_arrow, names.get(self.parser.column("target") or ""))
            size = self.size
            for entry in self.records(batches, names, classes):
                if not entry[0] % BATCH_ROWS:
                    report(size * entry[0] // metadata.num_rows)
                yield entry


def _class_names(schema: pa.Schema, column: str | None) -> list[str] | None:
    """The names of a column that Hugging Face datasets wrote as a `ClassLabel`."""
    with suppress(KeyError, TypeError, ValueError):
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        if types.is_integer(schema.field(column).type):
            return [str(name) for name in names]
    return None


def _converter(kind: pa.DataType, drop_nulls: bool) -> Convert | None:
    """From what `to_pylist` gives for this type to a JSON value; None if it is one already.

    Arrow gives every object the members of all the others, as nulls. `drop_nulls` takes those out again.
    """
    convert: Convert
    if types.is_dictionary(kind):
        return _converter(kind.value_type, drop_nulls)
    if getattr(kind, "extension_name", "") == "arrow.json":
        convert = parse
    elif types.is_struct(kind):
        members = {field.name: _converter(field.type, drop_nulls) for field in kind}
        if not drop_nulls and not any(members.values()):
            return None

        def convert(value: dict[str, Any]) -> dict[str, Any]:
            present = (item for item in value.items() if item[1] is not None or not drop_nulls)
            return {name: inner(item) if (inner := members[name]) else item for name, item in present}

    elif types.is_map(kind):
        each = _converter(kind.item_type, drop_nulls)

        def convert(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
            return {str(key): each(item) if each else item for key, item in pairs}

    elif types.is_nested(kind) and hasattr(kind, "value_type"):
        if (element := _converter(kind.value_type, drop_nulls)) is None:
            return None

        def convert(items: list[Any]) -> list[Any]:
            return [element(item) for item in items]

    elif types.is_binary(kind) or types.is_large_binary(kind):
        convert = _decoded
    elif any(test(kind) for test in _JSON_TYPES):
        return None
    else:
        convert = str  # dates, times, decimals and the like
    return lambda value: None if value is None else convert(value)


_JSON_TYPES = (
    types.is_null,
    types.is_boolean,
    types.is_integer,
    types.is_floating,
    types.is_string,
    types.is_large_string,
    types.is_string_view,
)


def _decoded(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise ValueError("holds bytes that are not UTF-8 text.") from None
