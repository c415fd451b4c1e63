"""JSONL, JSON, CSV and TSV, plain or compressed."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from datamodules.core.errors import DataError, reading
from datamodules.decisions.records import Cells
from datamodules.decisions.tables.base import MAX_RECORD, Entry, Table
from datamodules.decisions.values import MAX_DEPTH, check_utf8

COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
DELIMITERS = ",;\t|"
HEADER_LINES = 20  # how far down a header may be, below titles and blank lines
BUFFER_CHARACTERS = 1 << 18

_skip_value = json.JSONDecoder().raw_decode
_TOKEN = re.compile(r"[^\s\ufeff]")

Report = Callable[[int], object]


def format_suffix(file: Path) -> str:
    """The suffix that names the format: `.csv` for `a.CSV.gz`."""
    plain = file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file
    return plain.suffix.lower()


@contextmanager
def _opened(file: Path, newline: str | None = None) -> Iterator[tuple[TextIO, Callable[[], int]]]:
    """The text, and a function that gives the bytes read. Bytes that are not UTF-8 are reported later, by line."""
    with reading(file, "text", zlib.error, lzma.LZMAError), file.open("rb") as raw:
        stream = COMPRESSIONS.get(file.suffix.lower(), lambda plain: plain)(raw)
        with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline) as text:
            yield text, raw.tell


def _lines(file: Path, report: Report = int, newline: str | None = None) -> Generator[str, None, None]:
    with _opened(file, newline) as (stream, position):
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise DataError(f"{file}: line {number} is longer than the limit of {MAX_RECORD:,} characters.")
            if not number % 1024:
                report(position())
            yield line


class JsonLines(Table):
    """One record a line. Blank lines and those that start with `#` are left out."""

    @property
    def unit(self) -> str:
        return "line"

    def entries(self, report: Report) -> Iterator[Entry]:
        for number, line in enumerate(_lines(self.path, report), 1):
            text = line.lstrip("\ufeff").strip()  # joined files can have a byte order mark on any line
            if text and not text.startswith("#"):
                yield number, text, len(text)


class JsonValues(Table):
    """An array of records, or records one after another. Only one record at a time is in memory."""

    @property
    def unit(self) -> str:
        return "record"

    def entries(self, report: Report) -> Iterator[Entry]:
        with _opened(self.path) as (stream, position):
            scanner, number = _Scanner(stream), 0
            try:
                for number, text in enumerate(scanner.values(), 1):
                    if not number % 1024:
                        report(position())
                    yield number, text, len(text)
            except _BadJson as error:
                yield number + 1, ValueError(str(error)), 0


class _BadJson(Exception):
    """The rest of the file cannot be divided into records."""


class _Scanner:
    """Finds where each value of a JSON stream ends, by decoding it with the standard library."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._text, self._place, self._lines_before = stream, "", 0, 0

    def values(self) -> Iterator[str]:
        while mark := self._peek():
            if mark != "[":
                yield self._value()
                continue
            self._place += 1
            while (mark := self._peek()) != "]":
                if not mark:
                    raise _BadJson("is missing, and so is the array's closing bracket. Is the file cut short?")
                yield self._value()
                if self._peek() == ",":
                    self._place += 1
                elif self._peek() not in ("]", ""):
                    raise self._invalid("Expecting ',' or ']'", self._place)
            self._place += 1

    def _read_more(self) -> bool:
        rest = self._text[self._place :]
        if not (more := self._stream.read(max(BUFFER_CHARACTERS, len(rest)))):
            return False
        self._lines_before += self._text.count("\n", 0, self._place)
        self._text, self._place = rest + more, 0
        return True

    def _peek(self) -> str:
        """Moves to the next character that is not whitespace, and returns it. Empty at the end."""
        while not (found := _TOKEN.search(self._text, self._place)):
            self._place = len(self._text)
            if not self._read_more():
                return ""
        self._place = found.start()
        return found[0]

    def _value(self) -> str:
        too_long = _BadJson(f"is longer than the limit of {MAX_RECORD:,} characters.")
        while True:
            try:
                end = _skip_value(self._text, self._place)[1]
            except RecursionError:
                raise _BadJson(f"is nested deeper than the limit of {MAX_DEPTH} levels.") from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut_off and len(self._text) - self._place > MAX_RECORD:
                    raise too_long from None
                if not cut_off or not self._read_more():
                    raise self._invalid(error.msg, error.pos) from None
            else:
                if end - self._place > MAX_RECORD:
                    raise too_long
                start, self._place = self._place, end
                return self._text[start:end]

    def _invalid(self, cause: str, place: int) -> _BadJson:
        try:
            check_utf8(self._text[self._place : place + 1])
        except ValueError as error:
            return _BadJson(str(error))
        line = self._lines_before + self._text.count("\n", 0, place) + 1
        return _BadJson(f"is not valid JSON in line {line}: {cause}.")


class Delimited(Table):
    """CSV or TSV with a header. The delimiter is the one under which the header has the state's column."""

    @property
    def unit(self) -> str:
        return "line"

    def entries(self, report: Report) -> Iterator[Entry]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
        if (found := self._find_header()) is None:
            return
        above, dialect = found
        if dialect["delimiter"] == "\t" and not self._is_quoted_properly(above, dialect):
            dialect["quoting"] = csv.QUOTE_NONE  # many programs write TSV in which a quote is just a character
        reader = csv.reader(islice(_lines(self.path, report, ""), above, None), **dialect)
        number = above + 1
        try:
            places = self.find_columns(header := next(reader))
            least = max(place for place, name in enumerate(header) if name.strip()) + 1
            number = above + reader.line_num + 1
            for cells in reader:
                text = "".join(cells)
                if text and not text.isspace() and [cells[0].lstrip("\ufeff"), *cells[1:]] != header:
                    try:
                        check_utf8(text)
                        _check_width(cells, least, len(header), dialect["delimiter"])
                        yield number, Cells({name: cells[place] for name, place in places.items()}), len(text)
                    except ValueError as error:
                        yield number, error, 0
                number = above + reader.line_num + 1
        except csv.Error as error:
            advice = "A cell that holds a quote must be in quotes itself, with that quote doubled."
            yield number, ValueError(f"is not valid CSV ({error}). {advice}"), 0

    def _find_header(self) -> tuple[int, dict[str, Any]] | None:
        """How many lines lie above the header, and the arguments for `csv.reader`. None if all is blank."""
        delimiters = "\t" + DELIMITERS if format_suffix(self.path) == ".tsv" else DELIMITERS
        widest: list[str] = []
        with closing(_lines(self.path, newline="")) as lines:
            for above, line in enumerate(islice(lines, HEADER_LINES)):
                try:
                    check_utf8(line)
                except ValueError as error:
                    raise DataError(f"{self.path}: line {above + 1}: {error}") from None
                readings = []
                for delimiter in delimiters:
                    dialect = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
                    readings.append((next(csv.reader([line], **dialect)), dialect))  # type: ignore[arg-type]
                readings.sort(key=lambda reading: -len(reading[0]))
                for header, dialect in readings:
                    if self.has_state(header):
                        return above, dialect | {"strict": True}
                if len(readings[0][0]) > len(widest) and "".join(readings[0][0]).strip():
                    widest = readings[0][0]
        if widest:
            self.find_columns(widest)  # which says what is missing
        return None

    def _is_quoted_properly(self, above: int, dialect: dict[str, Any]) -> bool:
        try:
            for _ in csv.reader(islice(_lines(self.path, newline=""), above, None), **dialect):
                pass
        except csv.Error:
            return False
        return True


def _check_width(cells: list[str], least: int, most: int, delimiter: str) -> None:
    if len(cells) < least or (len(cells) > most and "".join(cells[most:]).strip()):
        raise ValueError(
            f"has {len(cells)} cell(s), and the header has {least}. "
            f"A cell that holds {delimiter!r} or a line break must be in quotes."
        )


def beginning(file: Path) -> str:
    """The start of the text, after any whitespace."""
    with _opened(file) as (stream, _):
        return stream.read(4096).lstrip()
