"""The episodes of a LeRobot dataset.

The rows are trusted, and the list of episodes is checked against them. An episode's rows are found by their own
`episode_index`, so the stale file numbers and row ranges that some converters wrote do no harm.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.core.errors import DataError, Problems
from datamodules.episodes.episode import ACTION, STATE, Column, Episode, Footage, Text, digest_of, finite
from datamodules.episodes.formats.lerobot import cameras
from datamodules.episodes.formats.lerobot.metadata import INFO, Metadata, open_parquet, whole_number
from datamodules.episodes.formats.lerobot.rows import Rows, can_batch
from datamodules.episodes.request import BOOKKEEPING, Request
from datamodules.media.codecs import as_depth, decode_values
from datamodules.media.parquet import ParquetImages


def is_dataset(path: Path) -> bool:
    return (path / INFO).is_file()


def files_of(root: Path) -> list[str]:
    """The files that `read` looks into."""
    meta = Metadata(root)
    first_videos = [file for key in meta.keys_of("video") for file in meta.videos(key)[:1]]
    return [str(meta.file), str(meta.task_file), *meta.episode_files, *meta.existing("data_path"), *first_videos]


def read(root: Path, request: Request) -> Iterator[Episode]:
    return _Reader(Metadata(root), request).episodes()


class _Place(NamedTuple):
    """The rows of one episode."""

    file: str
    rows: slice


class _Reader:
    def __init__(self, meta: Metadata, request: Request) -> None:
        self.meta, self.request = meta, request
        self.tasks, self.listed = meta.tasks(), meta.episodes()
        self.sides = dict(zip(self.listed, meta.sides(list(self.listed)), strict=True))
        self.lengths = {n: whole_number(where, record, "length") for n, (where, record) in self.listed.items()}
        self.places = self._places_in_shared_files() if meta.shared_files else self._places_in_own_files()
        videos = {key: meta.videos(key) for key in meta.keys_of("video")}
        self.absent = {key: "it is declared, but has no video files" for key, files in videos.items() if not files}
        self.declared_cameras = [*videos, *meta.keys_of("image")]
        present = [key for key in meta.features if key in self.declared_cameras and key not in self.absent]
        if request.cameras is None and self.absent and not present:
            raise DataError(
                f"{meta.root}: has no video files for {', '.join(self.absent)}. Fetch them, or pass cameras=[]."
            )
        self.cameras = request.cameras_among(str(meta.root), present, self.absent)
        self.videos = {
            key: cameras.video_footage(meta, key, videos[key], self.listed, self.lengths)
            for key in self.cameras
            if key in videos
        }
        self.first_images: dict[str, Footage] = {}
        self.left_out = dict(self.absent if request.cameras is None else {})
        if unlisted := set(meta.existing("data_path")) - {place.file for place in self.places.values()}:
            self.left_out[min(unlisted)] = f"it is one of {len(unlisted):,} data file(s) of no listed episode"

    def _places_in_own_files(self) -> dict[int, _Place]:
        return {n: _Place(self.meta.episode_path("data_path", n), slice(0, None)) for n in self.listed}

    def _places_in_shared_files(self) -> dict[int, _Place]:
        places: dict[int, _Place] = {}
        with Problems() as problems:
            for file in self.meta.existing("data_path"):
                with open_parquet(file) as content:
                    numbers = Rows(file, content, self.meta.features).indices("episode_index", slice(None))
                starts = np.flatnonzero(np.diff(numbers, prepend=numbers[:1] - 1)).tolist()
                for start, stop in pairwise([*starts, len(numbers)]):
                    number = int(numbers[start])
                    if number in places:
                        problems.add(f"{file}: episode {number} has rows in another place too ({places[number].file}).")
                    elif number not in self.listed:
                        problems.add(f"{file}: has rows of episode {number}, which meta/episodes does not list.")
                    places[number] = _Place(file, slice(start, stop))
            for number, (where, _) in self.listed.items():
                if number not in places:
                    problems.add(f"{where}: is listed, but no data file has rows of it.")
                    continue
                file, rows = places[number]
                with problems.collect():
                    self._check_length(number, file, rows.stop - rows.start)
        return places

    def _check_length(self, number: int, file: str, length: int) -> None:
        if length != self.lengths[number]:
            raise DataError(
                f"{self.listed[number][0]}: is listed with length {self.lengths[number]:,}, but has {length:,} rows in "
                f"{file}. Its pictures could be paired with the wrong actions."
            )
        if not length:
            raise DataError(f"{file}: episode {number} has no rows.")

    def episodes(self) -> Iterator[Episode]:
        with Problems() as problems:
            for file, numbers in groupby(self.listed, lambda number: self.places[number].file):
                found = []
                with problems.collect(), open_parquet(file) as content:
                    rows = Rows(file, content, self.meta.features)
                    keys, left_out = self._keys_of(rows)
                    motion = _motion_of(rows, keys)
                    found = [self._episode(number, rows, keys, left_out, motion) for number in numbers]
                yield from found

    def _keys_of(self, rows: Rows) -> tuple[list[str], dict[str, str]]:
        """The file's features that a batch can hold, other than cameras, and why the rest are left out."""
        keys, left_out = [], {}
        for key in dict.fromkeys([*self.meta.features, *rows.types]):
            if key in BOOKKEEPING or key in self.declared_cameras or key.startswith("__"):
                continue
            if key not in rows.types:
                left_out[key] = "it is declared, but has no column"
            elif not can_batch(rows.types[key]):
                left_out[key] = "it is neither numbers nor text"
            else:
                keys.append(key)
        return keys, left_out

    def _episode(
        self, number: int, rows: Rows, keys: list[str], left_out: dict[str, str], motion: list[np.ndarray]
    ) -> Episode:
        where, part = f"{rows.file}: episode {number}", self.places[number].rows
        length = len(range(rows.count)[part])
        self._check_length(number, rows.file, length)
        if "episode_index" in rows.types and (others := set(rows.indices("episode_index", part).tolist()) - {number}):
            raise DataError(f"{where}: has rows of episode {min(others)}, whose pictures are in another file.")

        def load(key: str) -> Column:
            column = rows.column(key)
            if isinstance(column, Text):
                return _text_of(column.codes[part], column.words)
            return column[part]

        columns = self.request.columns_among(str(self.meta.root), keys, left_out, load)
        for key in (ACTION, STATE):
            if isinstance(values := columns.get(key), np.ndarray):
                finite(f"{where}: {key}", values)
        numbers = rows.indices("task_index", part)
        if unknown := set(numbers.tolist()) - self.tasks.keys():
            raise DataError(f"{where}: has task_index {min(unknown)}, which {self.meta.task_file} does not list.")
        times = self._times(where, rows, part, length)
        return Episode(
            format=f"LeRobot {self.meta.version}",
            file=rows.file,
            name=f"episode {number}",
            number=number,
            length=length,
            fps=self.meta.fps,
            columns=columns | times | {"task": _text_of(numbers, self.tasks)},
            cameras={key: self._footage(key, number, rows) for key in self.cameras},
            digest=digest_of([column[part] for column in motion]),
            side=self.sides[number],
            task_numbers={self.tasks[task]: task for task in np.unique(numbers).tolist()},
            left_out=self.left_out | (left_out if self.request.keys is None else {}),
        )

    def _times(self, where: str, rows: Rows, part: slice, length: int) -> dict[str, Column]:
        """`frame_index` and `timestamp`, which are made up where the file has none."""
        frames = rows.indices("frame_index", part) if "frame_index" in rows.types else np.arange(length)
        times = rows.scalars("timestamp", part) if "timestamp" in rows.types else frames / self.meta.fps
        if (backwards := (np.diff(frames) <= 0) | (np.diff(times) < 0)).any():
            raise DataError(
                f"{where}: frame_index or timestamp does not rise at row {backwards.argmax() + 1} of the episode. "
                "Its pictures could be paired with the wrong actions."
            )
        return {"timestamp": times.astype(np.float32), "frame_index": frames}

    def _footage(self, key: str, number: int, rows: Rows) -> Footage:
        if key in self.videos:
            footage = self.videos[key][number]
            if "frame_index" in rows.types:
                return footage
            return footage._replace(options=footage.options | {"may_start_late": True})
        if key not in rows.types:
            raise DataError(f"{rows.file}: has no column for the camera {key}. Leave it out with cameras=.")
        if key not in self.first_images:
            self.first_images[key] = self._first_images(key, rows.file)
        first = self.first_images[key]
        return first._replace(file=rows.file, options=first.options | {"first": self.places[number].rows.start})

    def _first_images(self, key: str, file: str) -> Footage:
        """The size and the type of a camera's pictures are those of its first."""
        images = ParquetImages(file, key, 1)
        if not cameras.is_depth(self.meta, key):
            return Footage("parquet", file, images.size, {"column": key})
        (content,) = images.encoded([0])
        values = decode_values(images.where(0), content)
        options = {"column": key, "dtype": as_depth(images.where(0), values).dtype.name}
        scale = cameras.image_depth_scale(self.meta, key, values.dtype.kind == "f")
        return Footage("parquet", file, images.size, options, scale)


def _motion_of(rows: Rows, keys: list[str]) -> list[np.ndarray]:
    """The action and the state, whichever features were asked for. A key made of these survives new annotations.

    A dataset that lacks those two names has the same in parts, such as `action.left_arm`.
    """
    chosen = [key for key in (ACTION, STATE) if key in keys]
    if len(chosen) < 2:
        chosen = sorted(key for key in keys if "action" in key or "state" in key) or sorted(keys)
    columns = []
    for key in chosen:
        with suppress(DataError):  # an uneven column is an error only for those who ask for it
            columns.append(rows.column(key))
    return [column for column in columns if not isinstance(column, Text)]


def _text_of(numbers: np.ndarray, words: list[str] | dict[int, str]) -> Text:
    """The text `words[number]` of each row, with only the words that are used."""
    used, codes = np.unique(numbers, return_inverse=True)
    return Text(codes, [words[number] for number in used.tolist()])
