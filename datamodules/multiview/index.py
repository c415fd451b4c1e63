"""Reads and checks every scene, and for large data remembers the result, so that the next set-up is quick.

The index is one cache entry for the dataset. A scene in it counts only while the files and folders that it was read
from keep their sizes and times, so a new or changed scene costs that scene alone.
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamodules.core.errors import Problems
from datamodules.core.storage.cache import Cache, progress
from datamodules.core.storage.digests import digest, stamp
from datamodules.core.storage.modules import package_digests
from datamodules.multiview.checked import CheckedScene, CheckedView, Names, Pictures, is_constant
from datamodules.multiview.checks import check_scene
from datamodules.multiview.discovery import read_scene
from datamodules.multiview.scene import Scene, StoredScene

LEAST_FRAMES = 5_000
"""Fewer frames than this are checked afresh in every set-up, which takes a fraction of a second."""
KIND = "scenes"
ALIGNMENT = 8

Reader = Callable[[Path], Scene | None]


class Record(NamedTuple):
    """A scene, the encoded `Names` of what it was read from, and their stamp. An empty stamp matches nothing."""

    scene: CheckedScene
    sources: np.ndarray
    stamp: str


def read_scenes(
    paths: Sequence[Path], reader: Reader | None, skip_missing: bool, cache: Cache
) -> list[CheckedScene | None]:
    """The scene at each path, or None where the reader leaves it out."""
    settings = [skip_missing, _code()]
    known = {} if reader else _load(cache, settings)
    records: list[Record | None] = []
    with Problems() as problems, progress("Reading scenes", len(paths), " scenes") as bar:
        for path in paths:
            record = known.get(str(path))
            if record is None or record.stamp != _stamp(Names(record.sources))[0]:
                with problems.collect():
                    record = _read(path, reader, skip_missing)
            records.append(record)
            bar.update()
    lasting = [record for record in records if record and record.stamp]
    changed = any(record is not known.get(record.scene.path) for record in lasting)
    if changed and sum(len(record.scene) * len(record.scene.views) for record in lasting) >= LEAST_FRAMES:
        _store(cache, settings, lasting)
    return [record.scene if record else None for record in records]


def _read(path: Path, reader: Reader | None, skip_missing: bool) -> Record | None:
    started = time.time_ns()
    scene = reader(path) if reader else read_scene(path, skip_missing)
    if scene is None:
        return None
    checked = check_scene(path, scene)
    if reader or not isinstance(scene, StoredScene):
        return Record(checked, Names.encode([]), "")
    sources = _sources(path, scene, checked)
    state, last_change = _stamp(sources)
    return Record(checked, Names.encode(sources), state if last_change < started else "")


def _sources(path: Path, scene: StoredScene, checked: CheckedScene) -> list[str]:
    """The reader's own sources, the folders of all pictures, and the first picture of each kind."""
    sources = {os.fspath(name) for name in (path, scene.folder, scene.calibration, *scene.sources)}
    for view in checked.views:
        for pictures in filter(None, (view.colour, view.depth, view.masks)):
            names = list(filter(None, Names(pictures.content)))
            folders = {name.rpartition("/")[0] for name in names}
            sources |= {str(scene.folder / name) for name in (names[0], *folders)}
    return sorted(sources)


def _stamp(sources: Iterable[str]) -> tuple[str, int]:
    """A digest of the sizes and times of files and folders, which may be absent, and the time of the last change."""
    stamps = []
    for source in sources:
        try:
            stamps.append(stamp(source))
        except (OSError, ValueError):
            stamps.append([0])
    return digest(stamps), max((times[-1] for times in stamps), default=0)


@cache
def _code() -> list[str]:
    """Changes whenever a reader or a check does."""
    return package_digests(__file__)


# The stored form is JSON, in which each array is replaced by its place in one block of bytes.

_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in (CheckedScene, CheckedView, Pictures)}


def _store(cache: Cache, settings: Any, records: list[Record]) -> None:
    block = bytearray()

    def encode(value: Any) -> dict[str, Any]:
        if is_dataclass(value):
            return {"class": type(value).__name__, **{x.name: getattr(value, x.name) for x in fields(value)}}
        kept = value[:1] if is_constant(value) else value
        place = {"start": len(block), "kept": len(kept), "type": value.dtype.str, "shape": value.shape}
        block.extend(kept.tobytes())
        block.extend(bytes(-len(block) % ALIGNMENT))
        return place

    text = json.dumps(records, default=encode).encode()
    cache.store(KIND, settings, {"records": np.frombuffer(text, np.uint8), "block": np.frombuffer(block, np.uint8)})


def _load(cache: Cache, settings: Any) -> dict[str, Record]:
    if (arrays := cache.load(KIND, settings)) is None:
        return {}

    def decode(value: dict[str, Any]) -> Any:
        if "class" in value:
            cls = _CLASSES[value.pop("class")]
            return cls(**{name: tuple(item) if isinstance(item, list) else item for name, item in value.items()})
        shape = tuple(value["shape"])
        kept = np.ndarray((value["kept"], *shape[1:]), value["type"], arrays["block"], value["start"])
        return kept if kept.shape == shape else np.broadcast_to(kept, shape)

    records = [Record(*record) for record in json.loads(arrays["records"].tobytes(), object_hook=decode)]
    return {record.scene.path: record for record in records}
