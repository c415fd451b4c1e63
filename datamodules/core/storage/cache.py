"""Work done once, kept as mapped arrays.

An entry is a folder named after a digest of its inputs and settings, so a changed input simply finds
no entry. It is built under a lock in a folder of another name and renamed when whole. Its manifest
holds the size and times of each array file, and an entry that no longer matches is built again.
"""

import errno
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import platformdirs
import xxhash
from filelock import FileLock, Timeout
from tqdm import tqdm

from datamodules.core.errors import DataError, reading

SPARE_BYTES = 64 << 20
MANIFEST = "manifest.json"
_ENTRY = re.compile(r"[\w-]+-[0-9a-f]{32}(\.draft)?")

Arrays = dict[str, np.ndarray]


def default_folder() -> Path:
    return Path(os.environ.get("DATAMODULES_CACHE") or platformdirs.user_cache_dir("datamodules"))


def byte_count(name: str, value: int | str) -> int:
    """Checks an argument that is a number of bytes, or text such as `"50GB"`."""
    return int(value)


def digest(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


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


def _stamp(file: str | Path) -> list[int]:
    """The change time is included because, unlike the modification time, no tool can put it back."""
    status = os.stat(file)  # noqa: PTH116 (there can be a million files)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _stamp_all(files: Iterable[str | Path]) -> str:
    state = xxhash.xxh3_128()
    try:
        for file in files:
            state.update(f"{file!s} {_stamp(file)}".encode(errors="surrogateescape"))
    except OSError as error:
        with reading(error.filename, "a file"):
            raise
    return state.hexdigest()


@dataclass(frozen=True)
class Cache:
    """The entries under `folder`. `owner` names the data, so that a new entry can replace its forerunner."""

    folder: Path
    owner: str = ""
    limit: int | None = None
    """The most bytes that the folder may hold. Unset, it is a safe share of the disk."""
    code: str = ""
    """A digest of the code and the arguments that made this data, for entries that name no `settings`."""

    def arrays(
        self,
        kind: str,
        files: Iterable[str | Path],
        build: Callable[[], Iterable[Mapping[str, np.ndarray]]],
        settings: Any = None,
        size: int = 0,
        layout: Any = None,
    ) -> Arrays:
        """Read-only mapped arrays, built now unless an entry for the same files and settings exists.

        Args:
            kind: A short name for the entry.
            files: Every file that `build` reads. It is iterated more than once.
            build: Yields chunks of arrays by name. Chunks of one name are joined along their first axis.
            settings: Every choice of the user that affects the result, as JSON.
            size: About how many bytes the entry needs. Without that much room this raises `OSError`.
            layout: Anything else that affects the result and follows from the data.
        """
        stamp = _stamp_all(files)
        entry = self.folder / f"{kind}-{digest(stamp, settings, layout)}"
        if (arrays := _open(entry)) is not None:
            return arrays
        with self.lock(entry.name):
            if (arrays := _open(entry)) is not None:
                return arrays
            lineage, draft = digest(kind, self.owner, settings), entry.with_suffix(".draft")
            self._remove(other for other in self.entries() if other["lineage"] == lineage or other["draft"])
            for leftover in (entry, draft):
                shutil.rmtree(leftover, ignore_errors=True)
            if (free := shutil.disk_usage(self.folder).free) < size + SPARE_BYTES:
                raise OSError(
                    errno.ENOSPC,
                    f"{self.folder}: the {kind} cache needs {(size + SPARE_BYTES) / 1e6:,.0f} MB and "
                    f"{free / 1e6:,.0f} MB are free. Make room, or pass another cache_dir",
                )
            try:
                content = {"owner": self.owner, "lineage": lineage, "arrays": _write(draft, build())}
                if _stamp_all(files) != stamp:
                    raise DataError(f"{self.owner}: a file changed while it was being read. Try again.")
                (draft / MANIFEST).write_text(json.dumps({"content": content, "digest": digest(content)}))
                draft.rename(entry)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            return _map(entry, content["arrays"])  # type: ignore[arg-type]

    def lock(self, name: str, timeout: float = -1) -> FileLock:
        """A lock between processes, which the system frees if its holder dies."""
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "locks" / f"{name}.lock", timeout=timeout)

    def entries(self) -> Iterator[dict[str, Any]]:
        """Name, owner and size of each entry. Whatever else lies in the folder is not ours."""
        for entry in sorted(self.folder.glob("*")):
            if _ENTRY.fullmatch(entry.name) and entry.is_dir():
                content = _manifest(entry) or {"owner": "(unfinished or damaged)", "lineage": None}
                with suppress(FileNotFoundError):  # another process has just renamed or removed it
                    size = sum(file.stat().st_size for file in entry.iterdir())
                    yield content | {"name": entry.name, "draft": entry.suffix == ".draft", "bytes": size}

    def clear(self) -> int:
        """Removes every entry that is not being built. Returns the bytes freed."""
        return self._remove(self.entries())

    def _remove(self, entries: Iterable[dict[str, Any]]) -> int:
        freed = 0
        for entry in list(entries):
            with suppress(Timeout), self.lock(Path(entry["name"]).stem, timeout=0):
                shutil.rmtree(self.folder / entry["name"], ignore_errors=True)
                freed += entry["bytes"]
        return freed


def _write(draft: Path, chunks: Iterable[Mapping[str, np.ndarray]]) -> dict[str, Any]:
    draft.mkdir()
    specs: dict[str, Any] = {}
    streams: dict[str, BinaryIO] = {}
    with ExitStack() as stack:
        for chunk in chunks:
            for name, array in chunk.items():
                form = {"dtype": array.dtype.str, "row": list(array.shape[1:])}
                if name not in specs:
                    specs[name] = form | {"rows": 0}
                    streams[name] = stack.enter_context((draft / f"{name}.bin").open("wb"))
                if array.dtype.hasobject or any(specs[name][key] != form[key] for key in form):
                    raise TypeError(f"Chunks of {name!r} must share one plain dtype and row shape; got {form}.")
                streams[name].write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
                specs[name]["rows"] += len(array)
        for stream in streams.values():
            stream.flush()
            os.fsync(stream.fileno())
    return {name: spec | {"stamp": _stamp(draft / f"{name}.bin")} for name, spec in specs.items()}


def _manifest(entry: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((entry / MANIFEST).read_bytes())
        if digest(manifest["content"]) == manifest["digest"]:
            return manifest["content"]
    return None


def _open(entry: Path) -> Arrays | None:
    if content := _manifest(entry):
        with suppress(OSError, ValueError):
            if all(_stamp(entry / f"{name}.bin") == spec["stamp"] for name, spec in content["arrays"].items()):
                return _map(entry, content["arrays"])
    return None


def _map(entry: Path, specs: dict[str, Any]) -> Arrays:
    arrays = {}
    for name, spec in specs.items():
        shape, dtype = (spec["rows"], *spec["row"]), spec["dtype"]
        mapped = np.memmap(entry / f"{name}.bin", dtype, "r", shape=shape) if all(shape) else np.empty(shape, dtype)
        arrays[name] = np.asarray(mapped)
    return arrays
