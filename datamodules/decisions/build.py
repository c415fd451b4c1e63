"""Reads, validates and tokenizes tables into the flat arrays that `EncodedRows` reads, a chunk at a time."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import xxhash

from datamodules.core.errors import MAX_PROBLEMS, DataError, Problems
from datamodules.core.source import offsets_of
from datamodules.core.storage.cache import Arrays, progress
from datamodules.core.threads import map_ahead
from datamodules.decisions.encoder import Encoder
from datamodules.decisions.layout import BLOCK, UnfitRows
from datamodules.decisions.questions import Question
from datamodules.decisions.rows import NO_LABEL, NOTHING
from datamodules.decisions.states import field_key, state_keys
from datamodules.decisions.tables.base import Entry, Table
from datamodules.decisions.tokens import distinct
from datamodules.decisions.values import parse

LAYOUT = 2  # of the arrays; raise it when they, or the ids for some row, change
CHUNK_CHARACTERS = 1 << 20
CHUNK_ROWS = 2048
THREADS = 2  # while one parses, the other can be in the tokenizer, NumPy or Arrow without the interpreter's lock
SHOWN_CHARACTERS = 80

POINTS_INTO = {
    "first_block": "tokens",
    "first_option": "markers",
    "first_soft": "numbers",
    "first_teacher": "numbers",
    "name": "text_ends",
    "kept": "text_ends",
    "shown": "text_ends",
    "keys": "text_ends",
    "text_ends": "text",
}
"""The arrays that hold places in another array, and so shift when chunks are joined."""

_kept_text = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(slots=True)
class _Record:
    """What the questions of a record share. `shown` is how a message shows its group."""

    line: int
    group: int
    former_group: int
    shown: str
    kept: str


@dataclass
class _Chunk:
    """Some entries of one table, and what became of them."""

    table: int
    entries: list[Entry]
    table_faults: Sequence[str] = ()
    parts: list[Arrays] = field(default_factory=list)
    header: list[str] = field(default_factory=list)
    """The keys of the first record."""
    columns: set[str] = field(default_factory=set)
    """The wanted columns that any record has."""
    faults: list[tuple[int, str]] = field(default_factory=list)
    unfit: list[tuple[int, str]] = field(default_factory=list)


@dataclass
class Builder:
    """Yields chunks of arrays for `Cache.arrays`. Raises a `DataError` that lists the faults of the records."""

    tables: Sequence[Table]
    encoder: Encoder
    group_by: str | None = None
    threads: int = THREADS

    def __call__(self) -> Iterator[Arrays]:
        sizes = dict.fromkeys(POINTS_INTO.values(), 0)
        columns: list[set[str]] = [set() for _ in self.tables]
        headers: dict[int, list[str]] = {}
        reported, most_options = set(), 2
        with Problems() as problems:
            for chunk in map_ahead(self._encode, self._chunks(), self.threads):
                table = self.tables[chunk.table]
                columns[chunk.table] |= chunk.columns
                headers.setdefault(chunk.table, table.header or chunk.header)
                for line, cause in chunk.unfit:  # options that every row has would be reported for every row
                    if cause not in reported:
                        reported.add(cause)
                        chunk.faults.append((line, cause))
                problems.add(*(f"{table.path}: {table.unit} {line}: {cause}" for line, cause in sorted(chunk.faults)))
                problems.add(*chunk.table_faults)
                for arrays in chunk.parts:
                    for name, target in POINTS_INTO.items():
                        arrays[name][arrays[name] != NOTHING] += sizes[target]
                    sizes = {name: size + len(arrays[name]) for name, size in sizes.items()}
                    most_options = max(most_options, int(arrays["options"].max()))
                    yield arrays
        notes = {
            "most_options": most_options,
            "columns": [sorted(found) for found in columns],
            "headers": [*headers.values()],
        }
        yield {  # the padding block, and room for a window as wide as the most options at the last row
            "tokens": np.full((1, BLOCK), self.encoder.pad, self._token_type),
            "markers": np.zeros(most_options, np.int32),
            "numbers": np.zeros(most_options, np.float32),
            "notes": np.frombuffer(json.dumps(notes).encode(), np.uint8),
        }

    def in_memory(self) -> Arrays:
        """The chunks joined, for rows that need no cache."""
        chunks = list(self())
        return {name: np.concatenate([x[name] for x in chunks if name in x]) for name in {*chain(*chunks)}}

    @property
    def _token_type(self) -> type:
        return np.uint16 if self.encoder.vocabulary_size <= 1 << 16 else np.int32

    def _chunks(self) -> Iterator[_Chunk]:
        starts = offsets_of([table.size for table in self.tables]).tolist()
        with progress("Tokenizing", starts[-1], "B") as bar:

            def report(start: int, done: int) -> None:
                bar.update(start + done - bar.n)

            for number, table in enumerate(self.tables):
                yield from _chunks_of(number, table, partial(report, starts[number]))

    def _encode(self, chunk: _Chunk) -> _Chunk:
        records, questions = self._parse(chunk)
        for first in range(0, len(questions), CHUNK_ROWS):
            rows = slice(first, first + CHUNK_ROWS)
            try:
                chunk.parts.append(self._arrays(chunk.table, records[rows], questions[rows]))
            except UnfitRows as error:
                chunk.unfit += [(records[first + row].line, cause) for row, cause in error.causes.items()]
        return chunk

    def _parse(self, chunk: _Chunk) -> tuple[list[_Record], list[Question]]:
        """The questions of a chunk, each with its record."""
        parser, entries, chunk.entries = self.encoder.parser, chunk.entries, []
        records: list[_Record] = []
        questions: list[Question] = []
        present: set[str] = set()
        for line, entry, _ in entries:
            try:
                if isinstance(entry, ValueError):
                    raise entry
                record = parse(entry) if isinstance(entry, str) else entry
                found = parser(fields := parser.fields(record))
            except ValueError as error:
                chunk.faults.append((line, str(error)))
                if len(chunk.faults) == MAX_PROBLEMS:
                    break
                continue
            if not questions:
                chunk.header = list(record)
            present.update(record)
            if self.group_by is None:
                (group, former), shown = state_keys(fields["state"]), found[0].state[:SHOWN_CHARACTERS]
            else:
                shown = field_key(record.get(self.group_by, fields.get(self.group_by)))
                group = former = _hash(shown)
            kept = parser.kept(fields)
            records += [_Record(line, group, former, shown, _kept_text(kept) if kept else "")] * len(found)
            questions += found
        chunk.columns = present.intersection(self.tables[chunk.table].wanted)
        return records, questions

    def _arrays(self, table: int, records: list[_Record], questions: list[Question]) -> Arrays:
        layout = self.encoder.serializer(questions)
        shown, kept = [record.shown for record in records], [record.kept for record in records]
        names = [question.text if question.name is None else question.name for question in questions]
        keys = chain.from_iterable(question.keys for question in questions)
        texts, numbers = distinct([*names, *shown, *kept, *keys])
        encoded = [text.encode() for text in texts]
        name_numbers, shown_numbers, kept_numbers, key_numbers = np.split(numbers, np.arange(1, 4) * len(questions))
        values: list[float] = []
        first_soft = _gather([question.soft for question in questions], values)
        first_teacher = _gather([question.teacher for question in questions], values)
        criteria, nulls = _null_patterns(questions)
        return {
            "tokens": layout.ids.astype(self._token_type).reshape(-1, BLOCK),
            "first_block": layout.starts // BLOCK,
            "length": layout.lengths.astype(np.int64),
            "truncated": layout.truncated,
            "markers": layout.markers.astype(np.int32),
            "keys": key_numbers,
            "first_option": offsets_of(layout.counts)[:-1],
            "options": layout.counts.astype(np.int64),
            "options_end": layout.options_end.astype(np.int32),
            "qtype": np.array([question.qtype for question in questions], np.int64),
            "label": np.array([NO_LABEL if x.label is None else x.label for x in questions], np.int64),
            "numbers": np.array(values, np.float32),
            "first_soft": first_soft,
            "first_teacher": first_teacher,
            "criteria": criteria,
            "nulls": nulls,
            "input": np.full(len(questions), table, np.int32),
            "line": np.array([record.line for record in records], np.int64),
            "group": np.array([record.group for record in records], np.int64),
            "former_group": np.array([record.former_group for record in records], np.int64),
            "flat": np.array([question.name is None for question in questions]),
            "name": name_numbers,
            "shown": shown_numbers,
            "kept": kept_numbers,
            "text": np.frombuffer(b"".join(encoded), np.uint8),
            "text_ends": offsets_of([len(text) for text in encoded])[1:],
        }


def _chunks_of(number: int, table: Table, report: Callable[[int], object]) -> Iterator[_Chunk]:
    entries, size, entry = [], 0, None
    try:
        for entry in table.entries(report):
            entries.append(entry)
            size += entry[2]
            if size >= CHUNK_CHARACTERS or len(entries) == CHUNK_ROWS:
                yield _Chunk(number, entries)
                entries, size = [], 0
    except DataError as error:
        yield _Chunk(number, entries, error.problems)
    else:
        yield _Chunk(number, entries, [f"{table.path}: holds no rows."] * (entry is None))


def _hash(text: str) -> int:
    """Zero for no text."""
    return xxhash.xxh3_64_intdigest(text.encode()) >> 1 if text else 0


def _gather(lists: list[Any], values: list[float]) -> np.ndarray:
    """Adds each row's numbers to `values`, if it has any, and returns where they start."""
    starts = np.full(len(lists), NOTHING, np.int64)
    for row, numbers in enumerate(lists):
        if numbers is not None:
            starts[row] = len(values)
            values += numbers
    return starts


def _null_patterns(questions: list[Question]) -> np.ndarray:
    """For each row, a hash of its question's name and keys, and one of the keys whose criterion is null."""
    patterns = np.zeros((2, len(questions)), np.int64)
    for row, question in enumerate(questions):
        if question.null_keys is not None:
            keys, null_keys = [question.name, *sorted(question.keys)], sorted(question.null_keys)
            patterns[:, row] = _hash(repr(keys)), _hash(repr(null_keys)) if null_keys else 0
    return patterns
