"""Work done once, kept in a folder.

An entry is named after a digest of its inputs and settings, so a changed input simply finds no entry. There are three
kinds: arrays (`arrays.py`), copies of remote files (`remote.py`) and decoded frames (`media/frame_cache.py`).
"""

import errno
import gc
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock
from tqdm import tqdm

from datamodules.core.errors import DataError
from datamodules.core.storage.arrays import (
    MAX_MEMORY_BYTES,
    Arrays,
    Chunks,
    join_in_memory,
    open_entry,
    read_manifest,
    write_entry,
)
from datamodules.core.storage.code import code_digest, is_ours
from datamodules.core.storage.digests import digest, stamp_files
from datamodules.core.storage.space import Space, unused_names

__all__ = ["Arrays", "Cache", "byte_count", "default_folder", "digest", "progress"]

LABEL_BYTES = 512
"""An entry that is one file starts with its owner, padded with zeros to this length."""

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?))?b?", re.IGNORECASE)


def default_folder() -> Path:
    return Path(os.environ.get("DATAMODULES_CACHE") or platformdirs.user_cache_dir("datamodules")).expanduser()


def byte_count(name: str, value: float | str) -> int:
    """Checks an argument that is a number of bytes, or text such as `"50GB"` or `"1.5 TiB"`."""
    number: Any = value
    if isinstance(value, str):
        with suppress(ValueError):
            number = float(value)
        if match := _SIZE.fullmatch(value.strip()):
            digits, prefix, binary = match.groups("")
            number = float(digits) * (1024 if binary else 1000) ** " kmgtp".index(prefix.lower())
    if isinstance(number, bool) or not isinstance(number, Real) or not 0 <= float(number) < float("inf"):
        raise ValueError(f'{name} must be a number of bytes, or text such as "50GB", not {value!r}.')
    return round(float(number))


def progress(what: str, total: int, unit: str) -> tqdm:
    """A progress bar that appears only if the work takes a while."""
    return tqdm(
        desc=what,
        total=total,
        unit=unit,
        unit_scale=True,
        delay=1,
        mininterval=0.25 if sys.stderr.isatty() else 10,
        leave=False,
    )


@dataclass(frozen=True)
class Cache:
    """The entries under `folder`. `owner` names the data, so that a new entry can replace its forerunner."""

    folder: Path
    owner: str = ""
    limit: int | None = None
    """The most bytes that the folder may hold. Unset, it is a safe share of the disk."""
    code: str | Callable[[], str] = ""
    """A digest of the user's DataModule and its own arguments, or a function that makes it. It keys all arrays."""

    def __cache_key__(self) -> None:
        """Where results are kept does not change them."""

    def space(self) -> Space:
        """A new user of the folder, whose entries stay for as long as it lives."""
        return Space(self.folder, self.owner, self.limit)

    def arrays(
        self,
        kind: str,
        files: Iterable[str | Path],
        build: Callable[[], Chunks],
        settings: Any = None,
        size: int = 0,
        layout: Any = None,
    ) -> Arrays:
        """Read-only mapped arrays, built now unless an entry for the same files, code and settings exists.

        The code is that of `build`, with the functions and values that it refers to, and that of the DataModule, with
        its own arguments. If the cache is full or read-only, the arrays are built in memory.

        Args:
            kind: A short name for the entry.
            files: Every file that `build` reads.
            build: Yields chunks of arrays by name. Chunks of one name are joined along their first axis.
            settings: Anything else that affects the result, such as the version of a database, as JSON.
            size: About how many bytes the entry needs. If neither disk nor memory could hold it, this raises `OSError`.
            layout: The version of the arrays' layout. An entry of another version is replaced.
        """
        files = list(files)
        version, space = stamp_files(files), self.space()
        family = self._family(kind, settings, "" if is_ours(build) else code_digest(build))
        name = f"{family}.{digest(version, layout)[:16]}"

        def checked_build() -> Iterator[Mapping[str, np.ndarray]]:
            yield from build()
            if stamp_files(files) != version:
                raise DataError(f"{self.owner}: a file changed while it was being read. Try again.")

        arrays = open_entry(space, name)
        failure: OSError | None = None
        try:
            if arrays is None:
                with self.lock(family):
                    if (arrays := open_entry(space, name)) is None:
                        self._remove_forerunners(space, family, name)
                        self._check_disk(kind, size)
                        write_entry(space, name, checked_build())
                        arrays = open_entry(space, name)
            elif self.limit is not None:
                space.trim()
        except OSError as error:
            if error.errno == errno.ENOSPC and size > MAX_MEMORY_BYTES:
                raise
            failure = error
        if arrays is None:
            arrays = join_in_memory(checked_build(), self.folder)  # an error of `build` itself comes again here
            space.report(failure)
        return arrays

    def load(self, kind: str, settings: Any = None) -> Arrays | None:
        """The arrays that `store` was last given for this data, `kind` and `settings`. The caller checks their age."""
        space, family = self.space(), self._family(kind, settings, "stored")
        names = [name for name in space.names() if name.startswith(family) and not name.endswith(".draft")]
        return open_entry(space, names[-1]) if names else None

    def store(self, kind: str, settings: Any, arrays: Mapping[str, np.ndarray]) -> None:
        """Keeps arrays for `load` in place of earlier ones, unless the cache is full or read-only."""
        space, family = self.space(), self._family(kind, settings, "stored")
        name = f"{family}.{time.time_ns():016x}"
        try:
            with self.lock(family):
                self._remove_forerunners(space, family, name)
                write_entry(space, name, [arrays])
        except OSError as error:
            space.report(error)

    def _family(self, kind: str, settings: Any, code: str) -> str:
        """The start of the names of entries that differ only in the version of their files."""
        plain_kind = re.sub(r"\W+|^$", "-", kind)
        module_code = self.code() if callable(self.code) else self.code
        return f"{plain_kind}-{digest(kind, self.owner, code_digest(settings), module_code, code)}"

    @staticmethod
    def _remove_forerunners(space: Space, family: str, name: str) -> None:
        """Also removes what killed builds have left."""
        old = [other for other in space.names() if other.startswith(family) or other.endswith(".draft")]
        space.remove([other for other in old if other != name], superseded=True)

    def _check_disk(self, kind: str, size: int) -> None:
        if (free := shutil.disk_usage(self.folder).free) < size:
            raise OSError(
                errno.ENOSPC,
                f"{self.folder}: the {kind} cache needs {size / 1e6:,.0f} MB and {free / 1e6:,.0f} MB are free. "
                "Make room, or pass another cache_dir",
            )

    def lock(self, name: str) -> FileLock:
        """A lock between processes, which the system frees if its holder dies."""
        with self.space().locked():  # which raises `OSError` where the file system has no locks
            (self.folder / "locks").mkdir(exist_ok=True)
        return FileLock(self.folder / "locks" / f"{name}.lock")

    def entries(self) -> Iterator[dict[str, Any]]:
        """The `name`, `kind`, `owner` and `bytes` of each entry, and whether it is a `draft` or `in_use`."""
        space = self.space()
        entries = space.entries()
        unused = names = {entry.name for entry in entries}
        if entries:
            with suppress(OSError), space.locked():
                unused = set(unused_names(names, space.uses()))
        for name, _, filled, _ in entries:
            yield {
                "name": name,
                "kind": name.rpartition("-")[0],
                "owner": self._owner_of(self.folder / name),
                "bytes": filled,
                "draft": name.endswith(".draft"),
                "in_use": name not in unused,
            }

    @staticmethod
    def _owner_of(entry: Path) -> str:
        if content := read_manifest(entry):
            return content["owner"]
        with suppress(OSError), (entry / "owner" if entry.is_dir() else entry).open("rb") as stream:
            return os.fsdecode(stream.read(LABEL_BYTES).partition(b"\0")[0])
        return "(unfinished or damaged)"

    def summary(self) -> list[dict[str, Any]]:
        """For each `owner` and `kind`: the number of `entries`, their `bytes`, and whether any is `in_use`."""
        rows: dict[tuple[str, str], dict[str, Any]] = {}
        for entry in self.entries():
            empty = {"owner": entry["owner"], "kind": entry["kind"], "entries": 0, "bytes": 0, "in_use": False}
            row = rows.setdefault((entry["owner"], entry["kind"]), empty)
            row["entries"] += 1
            row["bytes"] += entry["bytes"]
            row["in_use"] |= entry["in_use"]
        return [rows[key] for key in sorted(rows)]

    def clear(self) -> int:
        """Removes every entry that no process is using. Returns the bytes freed."""
        gc.collect()  # a DataModule that has been dropped holds its entries until it is collected
        space = self.space()
        return space.remove(space.names())
