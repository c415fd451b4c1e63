"""Finds and reads the demos of the chosen benchmark, in either format."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from datamodules.core.errors import DataError
from datamodules.core.storage.cache import Cache
from datamodules.core.storage.paths import Input, search
from datamodules.episodes.episode import Episode
from datamodules.episodes.formats.hdf5 import is_hdf5
from datamodules.episodes.formats.libero import folders, hdf5
from datamodules.episodes.formats.libero.common import AGENT_VIEW, GRIPPER, POSITION, QUATERNION
from datamodules.episodes.request import Request
from datamodules.episodes.table import EpisodeTable, cached_table, read_table
from datamodules.media.hdf5 import open_hdf5

_REQUEST = Request(cameras=[AGENT_VIEW], keys=[POSITION, QUATERNION, GRIPPER])


def find_demos(path: Path, benchmark: str) -> list[Path]:
    """Demo folders and HDF5 files. Of the suites that lie below `path`, only `benchmark` counts."""
    if path.is_file():
        return [path]
    chosen, others = [], set()
    for found in search(path.resolve(), lambda item: folders.is_demo(item) or is_hdf5(item)):
        suite = found.parent if is_hdf5(found) else found.parent.parent
        named = not is_hdf5(found) or suite.name.startswith("libero_")
        if named and path.resolve() in suite.parents and suite.name != benchmark:
            others.add(suite.name)
        else:
            chosen.append(found)
    if not chosen:
        hint = f" Pass benchmark= one of: {', '.join(sorted(others))}." if others else ""
        raise DataError(f"{path}: holds no {benchmark}/task_<n>/demo_<n> folder and no HDF5 file of that suite.{hint}")
    return chosen


def _read(path: Path) -> Iterator[Episode]:
    if path.is_dir():
        yield folders.read(path)
        return
    with open_hdf5(path, "a LIBERO HDF5 file") as content:
        yield from hdf5.read(path, content, _REQUEST, with_camera=True)


def read_demos(inputs: Sequence[Input], cache: Cache) -> EpisodeTable:
    """Every demo, with its position, quaternion and gripper command, and the agent's view."""
    if any(item.path.is_dir() for item in inputs):  # listing their frames is most of the work, cached or not
        return read_table(inputs, _read)
    return cached_table(inputs, _read, [str(item.path) for item in inputs], "libero", cache)
