"""Which files of a folder are data, and which reader takes each."""

import json
import re
from contextlib import suppress
from pathlib import Path

from datamodules.core.errors import DataError, Problems, log, printable
from datamodules.core.storage.paths import search
from datamodules.decisions.records import RecordParser
from datamodules.decisions.tables.arrow import Parquet
from datamodules.decisions.tables.base import Table
from datamodules.decisions.tables.text import (
    COMPRESSIONS,
    DELIMITERS,
    Delimited,
    JsonLines,
    JsonValues,
    beginning,
    format_suffix,
)

TEXT_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json", ".csv", ".tsv")
PARQUET_SUFFIXES = (".parquet", ".pq")
UNREAD_SUFFIXES = (
    *(".arrow", ".feather", ".avro", ".orc", ".xlsx", ".xls", ".ods", ".pkl", ".pickle", ".sqlite"),
    *(".zst", ".zstd", ".lz4", ".br", ".zip", ".7z", ".tar", ".tgz", ".rar"),
)
"""Files that are likely to be data, and so are refused rather than passed over."""
SUFFIXES = (*TEXT_SUFFIXES, *PARQUET_SUFFIXES, *COMPRESSIONS, *UNREAD_SUFFIXES)
IGNORED_ENDINGS = ("~", ".bak", ".orig", ".old", ".tmp", ".ipynb")
"""Backups and notebooks, which can start as records do."""
METADATA_BYTES = 1 << 24
_ARRAY_OF_RECORDS = re.compile(r"\[\s*\{")
_JSON_VALUES = re.compile(r"\[|\{ *\n")
_PARQUET_MAGIC = "PAR1"
_FORMATS = "JSONL, JSON, CSV, TSV or Parquet"


def find_tables(path: Path, state_column: str) -> list[Path]:
    """`path` if it is a file, else the data files below it. One that cannot be read is an error."""
    files = [path]
    if path.is_dir():
        files = [file for file in search(path, lambda file: not file.is_dir()) if _is_data(file, state_column)]
        if not files:
            raise DataError(f"{path}: holds no {_FORMATS} file.")
    with Problems() as problems:
        for file in files:
            packed = file.suffix.lower() in COMPRESSIONS and format_suffix(file) not in TEXT_SUFFIXES
            if {file.suffix.lower(), format_suffix(file)} & {*UNREAD_SUFFIXES} or (packed and file != path):
                problems.add(
                    f"{file}: is not {_FORMATS}. Convert it, load it in Python and pass the table, or leave it out "
                    "with a glob such as 'folder/*.jsonl'."
                )
            elif file != path and file.suffix.lower() not in SUFFIXES:
                problems.add(
                    f"{file}: holds records, but its name does not say in what format. End the name in .jsonl, .csv, "
                    ".tsv or .parquet, or leave the file out with a glob such as 'folder/*.jsonl'."
                )
    return files


def _is_data(file: Path, state_column: str) -> bool:
    """Whether a file in a folder must be read or refused: by its suffix, or else by how it starts."""
    if file.suffix.lower() in SUFFIXES:
        return not _is_metadata(file, state_column)
    if not file.is_file() or file.name.lower().endswith(IGNORED_ENDINGS):
        return False
    with suppress(DataError):
        start = beginning(file)
        if start.startswith(("{", "[")):
            return _has_state_key(start, state_column)
        first_line = start.partition("\n")[0]
        header = [name.strip().strip('"').casefold() for name in re.split(f"[{DELIMITERS}]", first_line)]
        return start.startswith(_PARQUET_MAGIC) or (len(header) > 1 and state_column.casefold() in header)
    return False


def _has_state_key(text: str, state_column: str) -> bool:
    return bool(re.search(rf'"({re.escape(state_column)}|state)"\s*:', text, re.IGNORECASE))


def _is_metadata(file: Path, state_column: str) -> bool:
    """Whether this is one JSON object with no records in it, such as a split file or a config."""
    if file.suffix.lower() != ".json":
        return False
    with suppress(OSError, ValueError, RecursionError):
        if file.stat().st_size <= METADATA_BYTES and beginning(file).startswith("{"):
            content = json.loads(text := file.read_text("utf-8-sig"))
            holds_objects = any(isinstance(x, list) and x and isinstance(x[0], dict) for x in content.values())
            if not holds_objects and not _has_state_key(text, state_column):
                log.warning("%s holds no records, so it is not read as data.", printable(file))
                return True
    return False


def table_of(file: Path, parser: RecordParser, group_by: str | None) -> Table:
    """The suffix decides, but JSON and JSONL go by either's name, and a file of unknown suffix is taken for those."""
    suffix = format_suffix(file)
    reader: type[Table] = JsonLines
    if suffix in PARQUET_SUFFIXES:
        reader = Parquet
    elif suffix in (".csv", ".tsv"):
        reader = Delimited
    elif (_JSON_VALUES if suffix == ".json" else _ARRAY_OF_RECORDS).match(beginning(file)):
        reader = JsonValues
    return reader(file, parser, group_by)
