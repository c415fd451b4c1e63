"""The episodes of several datasets, with their columns joined end to end."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.core.errors import DataError, Problems
from datamodules.core.source import offsets_of
from datamodules.core.storage.cache import Cache
from datamodules.core.storage.modules import package_digests
from datamodules.core.storage.paths import Input
from datamodules.episodes.episode import DepthScale, Episode, Footage, Text

CACHED_FROM_FILES, CACHED_FROM_BYTES = 64, 16 << 20

Read = Callable[[Path], Iterable[Episode]]
Chunk = dict[str, np.ndarray]


class EpisodeTable:
    """Frames are numbered over the episodes in order, and each of `columns` has one entry a frame."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        """`arrays` are the joined `_chunks`."""
        index = json.loads(arrays["index"].tobytes())
        self.episodes = [_episode_from(fields) for fields in index["episodes"]]
        """Each episode, without its columns."""
        self.origins = np.array(index["origins"], np.int64)
        """The number of the input that each episode came from."""
        self.columns = {key: arrays[f"column{number}"] for number, key in enumerate(index["keys"])}
        self.words = {key: np.array(list(words), object) for key, words in index["words"].items()}
        """For each column of text, the words that its entries stand for."""
        self.left_out: dict[str, str] = index["left_out"]
        self.lengths = np.array([episode.length for episode in self.episodes], np.int64)
        self.starts = offsets_of(self.lengths)

    def episode_of(self, frames: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, frames, "right") - 1

    def frames_of(self, episode: int) -> slice:
        return slice(self.starts[episode], self.starts[episode + 1])


def read_table(inputs: Sequence[Input], read: Read) -> EpisodeTable:
    """Reads the inputs into memory."""
    parts = defaultdict(list)
    for chunk in _chunks(inputs, read):
        for name, array in chunk.items():
            parts[name].append(array)
    return EpisodeTable({name: np.concatenate(arrays) for name, arrays in parts.items()})


def cached_table(
    inputs: Sequence[Input], read: Read, files: Sequence[str], settings: Any, cache: Cache
) -> EpisodeTable:
    """`read_table`, kept in the cache and mapped from there if the `files` that it reads are many or large."""
    if len(files) < CACHED_FROM_FILES and sum(map(_size_of, files)) < CACHED_FROM_BYTES:
        return read_table(inputs, read)
    readers = package_digests(__file__)
    layout = [readers, [str(item.path) for item in inputs]]
    cache = replace(cache, code="")  # the table does not depend on windows, sizes or other arguments
    return EpisodeTable(cache.arrays("episodes", files, lambda: _chunks(inputs, read), settings, layout=layout))


def _size_of(file: str) -> int:
    return os.path.getsize(file) if os.path.isfile(file) else 0  # noqa: PTH113, PTH202


def _chunks(inputs: Sequence[Input], read: Read) -> Iterator[Chunk]:
    """The columns of each episode in turn, and at the end all else as JSON."""
    episodes: list[dict[str, Any]] = []
    origins: list[int] = []
    left_out: dict[str, str] = {}
    words: dict[str, dict[str, int]] = defaultdict(dict)
    first: tuple[Episode, dict[str, str]] | None = None
    with _each_problem_once(), Problems() as problems:
        for origin, item in enumerate(inputs):
            with problems.collect():
                for episode in read(item.path):
                    first = first or (episode, _features_of(episode))
                    _check_alike(episode, *first)
                    chunk = {}
                    for number, key in enumerate(first[0].columns):
                        column = episode.columns[key]
                        chunk[f"column{number}"] = _codes(column, words[key]) if isinstance(column, Text) else column
                    left_out |= episode.left_out
                    episodes.append(vars(episode) | {"columns": {}, "left_out": {}})
                    origins.append(origin)
                    yield chunk
    assert first is not None, "a reader yields an episode or raises"
    index = {"episodes": episodes, "origins": origins, "keys": list(first[0].columns), "words": words}
    yield {"index": np.frombuffer(json.dumps(index | {"left_out": left_out}).encode(), np.uint8)}


@contextmanager
def _each_problem_once() -> Iterator[None]:
    """A wrong choice of features is found again in every episode."""
    try:
        yield
    except DataError as error:
        raise DataError(*dict.fromkeys(error.problems)) from None


def _codes(text: Text, known: dict[str, int]) -> np.ndarray:
    """The column in terms of the `known` words, which gain its new ones."""
    return np.array([known.setdefault(word, len(known)) for word in text.words], np.int32)[text.codes]


def _episode_from(fields: dict[str, Any]) -> Episode:
    cameras = {
        key: Footage(kind, file, (size[0], size[1]), options, depth and DepthScale(*depth))
        for key, (kind, file, size, options, depth) in fields["cameras"].items()
    }
    return replace(Episode(**fields), cameras=cameras)


def _features_of(episode: Episode) -> dict[str, str]:
    """What episodes must share to be in one batch, in words."""
    features = {"the rate": f"{episode.fps:g} frames a second"}
    for key, column in episode.columns.items():
        features[key] = "text" if isinstance(column, Text) else f"{column.dtype} of shape {column.shape[1:]}"
    for key, footage in episode.cameras.items():
        features[key] = "a colour camera" if footage.depth is None else f"a depth camera with {footage.depth}"
    return features


def _check_alike(episode: Episode, first: Episode, expected: dict[str, str]) -> None:
    if (features := _features_of(episode)) != expected:
        differences = [
            f"{key} is {features.get(key, 'absent')} here and {expected.get(key, 'absent')} there"
            for key in expected | features
            if features.get(key) != expected.get(key)
        ]
        raise DataError(
            f"{episode.where}: its features differ from those of {first.file}: {'; '.join(differences[:8])}. "
            "Choose what they share with cameras= and keys=, or give each dataset a DataModule of its own and join "
            "those with MixedDataModule."
        )
