"""Where the games of a corpus lie. It takes a scan of every record to find out, so the answer is cached."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from datamodules.core.errors import Problems
from datamodules.core.storage.cache import Arrays, Cache
from datamodules.core.storage.mapped import Mapped
from datamodules.drop7.records import as_records, scan_games

SCAN_VERSION = 1  # raise it when a check or an array changes
CACHED_FROM = 1 << 14  # records; fewer are scanned faster than an entry is opened
OWN_ENTRY_FROM = 1 << 20  # records; smaller files share an entry with their neighbours


class GameIndex(NamedTuple):
    """A run is a series of consecutive records with one seed, within one file."""

    seeds: np.ndarray
    run_lengths: np.ndarray
    runs_per_file: np.ndarray
    unexplored: np.ndarray
    """For each record, whether its move was not played at random. Empty unless it was asked for."""


def index_games(files: Sequence[Mapped], find_explored: bool, cache: Cache) -> GameIndex:
    """Checks and indexes the files, or opens the result of doing so before."""
    parts: list[Arrays] = []
    with Problems() as problems:
        for is_large, neighbours in groupby(files, lambda file: len(file.array) >= OWN_ENTRY_FROM):
            for together in [[file] for file in neighbours] if is_large else [list(neighbours)]:
                with problems.collect():
                    parts += _cached_scan(together, find_explored, cache)
    return GameIndex(*(np.concatenate([part[name] for part in parts]) for name in GameIndex._fields))


def _cached_scan(files: list[Mapped], find_explored: bool, cache: Cache) -> list[Arrays]:
    if sum(len(file.array) for file in files) < CACHED_FROM:
        return list(_scan(files, find_explored))
    paths = [file.file for file in files]
    settings = [str(paths[0]), find_explored]
    return [cache.arrays("drop7", paths, lambda: _scan(files, find_explored), settings, layout=SCAN_VERSION)]


def _scan(files: list[Mapped], find_explored: bool) -> Iterator[Arrays]:
    with Problems() as problems:
        for file in files:
            with problems.collect():
                seeds, run_lengths = scan_games(file)
                unexplored = as_records(file.array)["explored"] == 0 if find_explored else np.empty(0, bool)
                file.check()
                yield GameIndex(seeds, run_lengths, np.array([len(seeds)]), unexplored)._asdict()
