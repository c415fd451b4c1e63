"""The `meta` folder of a LeRobot dataset: its features, tasks, episode list and splits."""

import glob
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from datamodules.core.errors import DataError, reading
from datamodules.core.sides import NOWHERE
from datamodules.episodes.episode import SIDE_NAMES, complete_sides

INFO = "meta/info.json"
VERSIONS = ("v2.0", "v2.1", "v3.0")
_FIELD = re.compile(r"\{(\w+)(?::0?(\d?)d)?\}")
_EPISODE_LIST = re.compile(r"meta/episodes/chunk-\d+/file-\d+\.parquet")

Record = dict[str, Any]


@contextmanager
def open_parquet(file: str | Path) -> Iterator[pq.ParquetFile]:
    """Python opens the file, because Arrow refuses names that are not UTF-8."""
    with reading(file, "Parquet; was its writer closed?", pa.ArrowException), Path(file).open("rb") as stream:
        yield pq.ParquetFile(stream)


def whole_number(where: object, record: Record, name: str) -> int:
    """A count or an index in a record. Some writers store those as floats."""
    value = record.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**53 or value % 1:
        raise DataError(f"{where}: {name} must be a whole number of at least 0, not {value!r}.")
    return int(value)


def real_number(where: object, record: Record, name: str) -> float:
    value = record.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 2**53:
        raise DataError(f"{where}: {name} must be a number, not {value!r}.")
    return float(value)


def _json_lines(file: Path) -> Iterator[tuple[str, Record]]:
    with reading(file, "UTF-8 text"):
        lines = file.read_text("utf-8-sig").split("\n")
    for number, line in enumerate(lines, 1):
        if line.strip():
            with reading(where := f"{file}: line {number:,}", "JSON"):
                record = json.loads(line)
            if not isinstance(record, dict):
                raise DataError(f"{where}: is not a JSON object.")
            yield where, record


def _parquet_rows(file: str | Path) -> Iterator[tuple[str, Record]]:
    with open_parquet(file) as content:
        records = content.read([name for name in content.schema_arrow.names if not name.startswith("stats/")])
        yield from ((str(file), record) for record in records.to_pylist())


class Metadata:
    """What `meta/info.json` says. Totals are not read, because published sets often have those of a larger set."""

    def __init__(self, root: Path) -> None:
        self.root, self.file = root, root / INFO
        with reading(self.file, "JSON"):
            self.info = json.loads(self.file.read_bytes())
        features = self.info.get("features") if isinstance(self.info, dict) else None
        if not isinstance(features, dict) or not all(isinstance(feature, dict) for feature in features.values()):
            raise DataError(f"{self.file}: has no table of features. Is this a LeRobot dataset of v2.0 or later?")
        self.features: dict[str, Record] = features
        self.version = self.info.get("codebase_version")
        if self.version not in VERSIONS:
            raise DataError(f"{self.file}: codebase_version is {self.version!r} (readable: {', '.join(VERSIONS)}).")
        if self.info.get("storage_format") == "lance":
            raise DataError(f"{self.file}: the dataset is stored as Lance. Only Parquet and MP4 can be read.")
        self.fps = real_number(self.file, self.info, "fps")
        if not 1e-6 < self.fps < 1e6:
            raise DataError(f"{self.file}: fps must be a rate above 0, not {self.info['fps']!r}.")
        self.shared_files = self.version == "v3.0"
        """Whether a file holds many episodes."""

    def keys_of(self, dtype: str) -> list[str]:
        return [key for key, feature in self.features.items() if feature.get("dtype") == dtype]

    # File names

    def _template(self, name: str) -> str:
        template = self.info.get(name)
        if not isinstance(template, str) or template.startswith("/") or ".." in template.split("/"):
            raise DataError(f"{self.file}: {name} must be a path inside the dataset, not {template!r}.")
        return template

    def path(self, name: str, chunk: int, number: int, camera: str = "") -> str:
        """The template `name`, filled in. Writers call its fields by several names, so each is known by a word."""

        def fill(field: re.Match[str]) -> str:
            if "key" in field[1] or "camera" in field[1]:
                return camera
            return str(chunk if "chunk" in field[1] else number).zfill(int(field[2] or 0))

        return f"{self.root}/{_FIELD.sub(fill, self._template(name))}"

    def episode_path(self, name: str, episode: int, camera: str = "") -> str:
        """In v2, the file of one episode."""
        chunk_size = whole_number(self.file, {"chunks_size": 1000} | self.info, "chunks_size")
        return self.path(name, episode // max(1, chunk_size), episode, camera)

    def existing(self, name: str, camera: str = "") -> list[str]:
        """Every file that fits the template `name`."""

        def fill(field: re.Match[str]) -> str:
            return glob.escape(camera) if "key" in field[1] or "camera" in field[1] else "[0-9]*"

        pattern = _FIELD.sub(fill, glob.escape(self._template(name)))
        # A wildcard also fits a stray copy such as `file-000 (1).parquet`, so the digits are checked.
        pieces = _FIELD.split(self._template(name))[::3]
        exact = re.compile(f"(?:{re.escape(camera)}|[0-9]+)".join(map(re.escape, pieces)))
        return [f"{self.root}/{file}" for file in self._glob(pattern) if exact.fullmatch(file)]

    def _glob(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, root_dir=self.root))  # noqa: PTH207 (pathlib is several times slower)

    def videos(self, camera: str) -> list[str]:
        return self.existing("video_path", camera) if self.info.get("video_path") else []

    @property
    def task_file(self) -> Path:
        table, lines = self.root / "meta/tasks.parquet", self.root / "meta/tasks.jsonl"
        return table if self.shared_files and (table.exists() or not lines.exists()) else lines

    @property
    def episode_files(self) -> list[str]:
        if not self.shared_files:
            return [str(self.root / "meta/episodes.jsonl")]
        if not (files := list(filter(_EPISODE_LIST.fullmatch, self._glob("meta/episodes/*/*.parquet")))):
            raise DataError(
                f"{self.root / 'meta/episodes'}: holds no chunk-*/file-*.parquet. Was the writer finalised?"
            )
        return [f"{self.root}/{file}" for file in files]

    # Contents

    def tasks(self) -> dict[int, str]:
        """The text of each `task_index`."""
        tasks: dict[int, str] = {}
        for where, record in (_json_lines if self.task_file.suffix == ".jsonl" else _parquet_rows)(self.task_file):
            number, text = (
                whole_number(where, record, "task_index"),
                record.get("task", record.get("__index_level_0__")),
            )
            if not isinstance(text, str):
                raise DataError(f"{where}: task {number} has {text!r} where its text should be.")
            if tasks.setdefault(number, text) != text:
                raise DataError(f"{where}: task {number} is both {tasks[number]!r} and {text!r}.")
        return tasks

    def episodes(self) -> dict[int, tuple[str, Record]]:
        """For each episode in order of number, the place that lists it and what is said there."""
        listed: dict[int, tuple[str, Record]] = {}
        for file in self.episode_files:
            for where, record in _parquet_rows(file) if self.shared_files else _json_lines(Path(file)):
                if (number := whole_number(where, record, "episode_index")) in listed:
                    raise DataError(f"{where}: episode {number} is listed twice.")
                listed[number] = f"{where}: episode {number}", record
        if not listed:
            raise DataError(f"{self.episode_files[0]}: lists no episode.")
        return dict(sorted(listed.items()))

    def sides(self, episodes: list[int]) -> list[int]:
        """The split that `splits` gives each episode. One in two splits is held out."""
        splits = self.info.get("splits") or {}
        if not isinstance(splits, dict):
            raise DataError(f"{self.file}: splits must map a name to episodes, not be {splits!r}.")
        sides = dict.fromkeys(episodes, NOWHERE)
        named = {name: SIDE_NAMES.get(re.split("[^a-z]", name.lower())[0], NOWHERE) for name in splits}  # `val_seen`
        for name in sorted(splits, key=named.__getitem__):
            if named[name] == NOWHERE:
                raise DataError(f"{self.file}: splits has {name!r}. Name it one of {', '.join(SIDE_NAMES)}.")
            spans = self._spans(name, splits[name])
            singles = {start for start, stop in spans if stop == start + 1}
            spans = [(start, stop) for start, stop in spans if stop != start + 1]
            for episode in episodes:
                if episode in singles or any(start <= episode < stop for start, stop in spans):
                    sides[episode] = named[name]
        return complete_sides(list(sides.values()))

    def _spans(self, name: str, value: Any) -> list[tuple[int, float]]:
        """A split is a range such as `"0:50"`, or a list of ranges and episode numbers."""
        spans: list[tuple[int, float]] = []
        for item in value if isinstance(value, list) else [value]:
            match = re.fullmatch(r"(\d{0,18}) *: *(\d{0,18})|(\d{1,18})", str(item).strip())
            if match is None:
                raise DataError(f'{self.file}: split {name!r} has {item!r}, not a range such as "0:50" or a number.')
            start = int(match[3] or match[1] or 0)
            spans.append((start, start + 1 if match[3] else int(match[2]) if match[2] else math.inf))
        return spans
