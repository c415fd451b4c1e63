"""Reads, validates and tokenizes files into the flat arrays that the cache keeps."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from datamodules.core.errors import MAX_PROBLEMS, Problems
from datamodules.core.storage.cache import progress
from datamodules.core.threads import map_ahead
from datamodules.decisions.encoder import Encoder
from datamodules.decisions.jsonl import lines, parse
from datamodules.decisions.questions import MAX_OPTIONS, Question, questions_in

LAYOUT = 1  # of the arrays below; raise it when they, or the ids for some row, change
CHUNK_CHARACTERS = 1 << 19
THREADS = 3  # these only parse; the tokenizer has threads of its own on every core
LONGEST_KEY = 64

ROW = ("length", "options", "qtype", "label", "truncated", "has_soft", "has_teacher", "options_end", "file", "line")
"""The columns of the `rows` array. `label` is -1 if there is none."""

_canonical = json.JSONEncoder(sort_keys=True, ensure_ascii=False, separators=(",", ":")).encode

Chunk = tuple[int, list[tuple[int, str]]]


def state_key(state: Any) -> int:
    """The same for any key order or spacing, and whether the state is JSON or a string that holds it."""
    if isinstance(state, str) and state.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            state = parse(state)
    return xxhash.xxh3_64_intdigest((state if isinstance(state, str) else _canonical(state)).encode()) >> 1


def field_key(value: Any) -> str:
    """A readable key for the value of `group_by`; empty if there is none. 7, 7.0 and "7" are one group."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None else value if isinstance(value, str) else _canonical(value)
    return text if len(text) <= LONGEST_KEY else f"{text[: LONGEST_KEY - 17]}#{state_key(text):016x}"


@dataclass
class Builder:
    files: Sequence[Path]
    encoder: Encoder
    rendering: str
    group_by: str | None

    def __call__(self) -> Iterator[dict[str, np.ndarray]]:
        """While one thread parses, the tokenizer works for another without the interpreter's lock."""
        names: dict[str, int] = {}
        total = sum(file.stat().st_size for file in self.files)
        with Problems() as problems, progress("Tokenizing", total, "B") as bar:
            for arrays, keys, faults, size in map_ahead(self._encode, self._chunks(), THREADS):
                problems.add(*faults)
                bar.update(size)
                if self.group_by is not None:
                    keys = [names.setdefault(key, len(names)) for key in keys]
                yield arrays | {"groups": np.array(keys, np.int64)}
        # A collator reads as far past a row's start as the longest row reaches.
        yield self._arrays([], [[0] * self.encoder.max_length], [[0] * MAX_OPTIONS] * 3) | {
            "names": np.array([*names], str)
        }

    def _chunks(self) -> Iterator[Chunk]:
        for number, file in enumerate(self.files):
            chunk, size = [], 0
            for line in lines(file):
                chunk.append(line)
                if (size := size + len(line[1])) >= CHUNK_CHARACTERS:
                    yield number, chunk
                    chunk, size = [], 0
            yield number, chunk

    def _encode(self, chunk: Chunk) -> tuple[dict[str, np.ndarray], list[Any], list[str], int]:
        file, numbered = chunk
        faults: list[tuple[int, ValueError]] = []
        found: list[tuple[int, int | str, Question]] = []
        for line, text in numbered:
            try:
                record = parse(text)
                questions = questions_in(record, self.rendering)
                key = state_key(record["state"]) if self.group_by is None else field_key(record.get(self.group_by))
                found += [(line, key, question) for question in questions]
            except ValueError as error:
                faults.append((line, error))
                if len(faults) == MAX_PROBLEMS:
                    break
        tokens = self.encoder.tokenize(question for _, _, question in found)
        rows, ids, markers, soft, teacher = [], [], [], [], []
        for line, _, question in found:
            try:
                row = self.encoder.lay_out(question, tokens)
            except ValueError as error:
                faults.append((line, error))
                continue
            label, zeros = -1 if question.label is None else question.label, [0.0] * len(row.markers)
            flags = row.truncated, question.soft is not None, question.teacher is not None
            rows.append((len(row.ids), len(row.markers), row.qtype, label, *flags, row.options_end, file, line))
            ids.append(row.ids)
            markers += row.markers
            soft += question.soft or zeros
            teacher += question.teacher or zeros
        messages = [f"{self.files[file]}: line {line}: {error}" for line, error in sorted(faults, key=lambda f: f[0])]
        size = sum(len(text) + 1 for _, text in numbered)
        return self._arrays(rows, ids, [markers, soft, teacher]), [key for _, key, _ in found], messages, size

    def _arrays(self, rows: list[Any], ids: list[list[int]], by_option: list[list[Any]]) -> dict[str, np.ndarray]:
        narrow = len(self.encoder.tokenizer) <= 1 << 16
        return {
            "rows": np.array(rows, np.int32).reshape(-1, len(ROW)),
            "tokens": np.fromiter(chain.from_iterable(ids), np.uint16 if narrow else np.int32, sum(map(len, ids))),
            "markers": np.array(by_option[0], np.int32),
            "soft": np.array(by_option[1], np.float32),
            "teacher": np.array(by_option[2], np.float32),
        }
