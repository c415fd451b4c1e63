"""Finds robot datasets, and knows the format of each."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import h5py

from datamodules.core.errors import DataError
from datamodules.core.storage.digests import digest
from datamodules.core.storage.paths import search
from datamodules.episodes.episode import Episode
from datamodules.episodes.footage import first_picture_digest
from datamodules.episodes.formats import aloha, robomimic
from datamodules.episodes.formats.hdf5 import DEMO, is_hdf5
from datamodules.episodes.formats.lerobot import reader as lerobot
from datamodules.episodes.formats.libero import hdf5 as libero
from datamodules.episodes.request import Request
from datamodules.media.hdf5 import open_hdf5


def find_datasets(path: Path) -> list[Path]:
    """The LeRobot datasets and the HDF5 files at or below `path`."""
    if path.is_file() and path.suffix.lower() not in (".json", ".jsonl", ".parquet", ".mp4"):
        return [path]
    if found := search(path, lambda item: is_hdf5(item) or lerobot.is_dataset(item)):
        return found
    above = next((folder for folder in path.parents if lerobot.is_dataset(folder)), None)
    raise DataError(
        f"{path}: holds no LeRobot dataset (a folder with meta/info.json) and no HDF5 file."
        + (f" It is a part of the dataset {above}; pass that." if above else "")
    )


def files_of(path: Path) -> list[str]:
    """The files that `read_episodes` looks into."""
    return lerobot.files_of(path) if path.is_dir() else [str(path)]


def read_episodes(path: Path, request: Request) -> Iterator[Episode]:
    """The episodes of one dataset, in order. One that records no motion is known by its length and first pictures."""
    pictures = None
    for episode in _read(path, request):
        if not episode.digest:
            pictures = _first_pictures(path) if pictures is None else pictures
            episode.digest = digest([episode.length, pictures.get(episode.name)])[:16]
        yield episode


def _first_pictures(path: Path) -> dict[str, list[str]]:
    """For each episode with no digest, that of each camera's first picture, whichever cameras were asked for."""
    pictures = {}
    with suppress(DataError):  # a missing or damaged picture is an error only for those who ask for it
        for episode in _read(path, Request(keys=[])):
            if not episode.digest:
                with suppress(DataError):
                    pictures[episode.name] = sorted(first_picture_digest(episode, key) for key in episode.cameras)
    return pictures


def _read(path: Path, request: Request) -> Iterator[Episode]:
    if path.is_dir():
        yield from lerobot.read(path, request)
        return
    with open_hdf5(path) as content:
        if isinstance(data := content.get("data"), h5py.Group):
            demo = next((data[name] for name in data if DEMO.fullmatch(str(name))), None)
            is_libero = isinstance(demo, h5py.Group) and libero.is_libero(data, demo)
            yield from (libero if is_libero else robomimic).read(path, content, request)
        elif "observations" in content:
            yield from aloha.read(path, content, request)
        else:
            raise DataError(
                f"{path}: has neither a data group, as robomimic and LIBERO files do, nor observations, as ALOHA's do."
            )
