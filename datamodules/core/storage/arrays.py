"""A cache entry of named arrays.

It is built in a folder of another name and renamed when whole. Its manifest holds the size and times of each array
file, and an entry that no longer matches is built again.
"""

import errno
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from datamodules.core.storage.digests import digest, stamp
from datamodules.core.storage.mapped import map_bytes
from datamodules.core.storage.space import BLOCK, NoRoom, Space, room_for

MANIFEST = "manifest.json"
MAX_MEMORY_BYTES = 4 << 30
"""The largest arrays that are held in memory when the cache cannot take them."""

Arrays = dict[str, np.ndarray]
Chunks = Iterable[Mapping[str, np.ndarray]]


def _checked(chunks: Chunks) -> Iterator[tuple[str, np.ndarray]]:
    forms: dict[str, Any] = {}
    for chunk in chunks:
        for name, array in chunk.items():
            form = {"dtype": array.dtype.str, "row": array.shape[1:]}
            if array.dtype.hasobject or forms.setdefault(name, form) != form:
                raise TypeError(f"Chunks of {name!r} must share one plain dtype and row shape; got {form}.")
            yield name, array


def write_entry(space: Space, name: str, chunks: Chunks) -> None:
    """Writes the chunks as an entry, claiming room as they come. Nothing is left of it if that fails."""
    draft = space.folder / f"{name}.draft"
    space.use(name)
    space.lease.hold(draft.name)
    for leftover in (space.folder / name, draft):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        draft.mkdir()
        content = {"owner": space.owner, "arrays": _write_arrays(space, draft, chunks)}
        (draft / MANIFEST).write_text(json.dumps({"content": content, "digest": digest(content)}))
        with space.locked():  # a count of the folder sees it under one name or the other
            draft.rename(space.folder / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            space.lease.hold(draft.name)


def _write_arrays(space: Space, draft: Path, chunks: Chunks) -> dict[str, Any]:
    specs: dict[str, Any] = {}
    streams: dict[str, BinaryIO] = {}
    size, claimed = room_for(BLOCK) + room_for(BLOCK + len(space.owner)), 0  # the folder and its manifest
    with ExitStack() as stack:
        for name, array in _checked(chunks):
            size += array.nbytes + (0 if name in specs else room_for(1) + 256)
            if size > claimed:
                with space.locked():
                    claimed = space.claim(draft.name, size + size // 16, size, claimed)
                if size > claimed:
                    raise NoRoom
            if name not in specs:
                specs[name] = {"dtype": array.dtype.str, "row": array.shape[1:], "rows": 0}
                streams[name] = stack.enter_context((draft / f"{name}.bin").open("wb"))
            streams[name].write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            specs[name]["rows"] += len(array)
        for stream in streams.values():
            stream.flush()
            os.fsync(stream.fileno())
    return {name: spec | {"stamp": stamp(draft / f"{name}.bin")} for name, spec in specs.items()}


def read_manifest(entry: Path) -> dict[str, Any] | None:
    """The owner and the arrays of an entry, unless it is unfinished or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((entry / MANIFEST).read_bytes())
        if digest(manifest["content"]) == manifest["digest"]:
            return manifest["content"]
    return None


def open_entry(space: Space, name: str) -> Arrays | None:
    """The arrays of a whole entry, mapped. It is not removed while one of them lives."""
    entry = space.folder / name
    if (content := read_manifest(entry)) is None:
        return None
    space.use(name)
    arrays = {}
    try:
        for key, spec in content["arrays"].items():
            if stamp(entry / f"{key}.bin") != spec["stamp"]:
                return None
            with (entry / f"{key}.bin").open("rb") as stream:
                mapped = map_bytes(stream.fileno(), spec["stamp"][0], keep_alive=space)
            arrays[key] = np.ndarray((spec["rows"], *spec["row"]), spec["dtype"], mapped)
    except OSError:
        return None
    return arrays


def join_in_memory(chunks: Chunks, where: object) -> Arrays:
    """The arrays that an entry would hold, read-only too."""
    parts: defaultdict[str, list[np.ndarray]] = defaultdict(list)
    size = 0
    for name, array in _checked(chunks):
        size += array.nbytes
        if size > MAX_MEMORY_BYTES:
            raise OSError(
                errno.ENOSPC,
                f"{where}: cannot take arrays of over {size / 1e6:,.0f} MB, which are too large to hold in memory. "
                "Make room, raise cache_limit, or pass another cache_dir",
            )
        parts[name].append(np.array(array))  # the builder may reuse its buffer
    arrays = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
    for array in arrays.values():
        array.flags.writeable = False
    return arrays
