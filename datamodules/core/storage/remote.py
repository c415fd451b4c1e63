"""Local copies of the files at a URL.

A copy is one cache entry. `files/` mirrors the remote paths, so that names mean what they would on a disk. `partial/`
holds downloads that are under way, and `journal` records which version of each file has arrived.
"""

import json
import os
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from tqdm import tqdm

from datamodules.core.errors import DataError
from datamodules.core.storage.cache import Cache, progress
from datamodules.core.storage.digests import digest, stamp
from datamodules.core.storage.space import BLOCK, Space, room_for

PIECE_BYTES = 16 << 20
THREADS = 8

_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "crc32c", "blob_id", "sha", "CRC", "Content-MD5", "Digest")
_TIME_FIELDS = ("LastModified", "last_modified", "Last-Modified", "updated", "mtime", "modify", "created")
_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub", "az": "adlfs"}
_in_use: dict[Path, Space] = {}
"""Nothing tells when the last path into a copy is dropped, so a copy is held until the process ends."""


class RemoteFile(NamedTuple):
    path: str
    size: int
    version: str


def _version(info: dict[str, Any]) -> str:
    return next((str(info[field]) for field in (*_VERSION_FIELDS, *_TIME_FIELDS) if info.get(field)), "")


def _entry_name(url: str) -> str:
    return f"remote-{digest(url.rstrip('/'))}"


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    """Each driver has exceptions of its own, so all of them become a `DataError`."""
    try:
        yield
    except DataError:
        raise
    except FileNotFoundError:
        raise DataError(f"{url}: no such file or folder.") from None
    except Exception as error:
        raise DataError(f"{url}: cannot be copied ({type(error).__name__}: {error}).") from error


def _connect(url: str) -> tuple[Any, str]:
    import fsspec

    protocol = re.findall(r"(?:^|::)([\w+.-]+)://", url)[-1]  # in a chain, such as `zip://::s3://...`, the last
    if protocol not in {*fsspec.available_protocols(), *fsspec.registry}:
        raise DataError(f"{url}: fsspec knows no protocol {protocol!r}. Check it, or install its driver.")
    with _reaching(url):
        try:
            # A remembered connection would also remember its listings.
            return fsspec.core.url_to_fs(url, skip_instance_cache=True)
        except ImportError as error:
            advice = f"Run `pip install {_DRIVERS[protocol]}`" if protocol in _DRIVERS else str(error).rstrip(".")
            raise DataError(f"{url}: the driver for {protocol}:// is not installed. {advice}.") from error


class _Copy:
    """The files at one URL, and their place in the cache."""

    def __init__(self, url: str, cache: Cache) -> None:
        self.url, self.entry = url, cache.folder / _entry_name(url)
        self.system, path = _connect(url)
        self._lock = threading.Lock()
        with _reaching(url):
            is_pattern = re.search(r"[*?[]", path) and not self.system.exists(path)
            self.matches = self.system.glob(path) if is_pattern else [path]
            self.files = {self.local(file.path): file for match in self.matches for file in self._files_at(match)}
        if not self.files:
            raise DataError(f"{url}: no such file or folder.")

    def _files_at(self, path: str) -> Iterator[RemoteFile]:
        own = self.system.info(path) if path else {"type": "directory"}
        if str(own.get("url", "")).endswith("/"):  # over HTTP a folder is a page of links, and its URL ends so
            own, path = {"type": "directory"}, path.rstrip("/") + "/"
        listing = {path: own} if own["type"] == "file" else self.system.find(path, detail=True)
        folders = {name.rpartition("/")[0] for name in listing}
        for name, info in listing.items():
            if name.endswith("/") or name in folders:  # object stores mark a folder with an empty object
                continue
            if info.get("size") is None:
                info = self.system.info(name)
            if info.get("size") is None:
                raise DataError(f"{self.url}: the server does not state the size of {name}. Download it yourself.")
            yield RemoteFile(name, int(info["size"]), _version(info))

    def local(self, path: str) -> Path:
        """Where a remote file or folder lies in the copy."""
        if "://" in path:  # HTTP keeps the whole URL as its path
            path = unquote(path.partition("://")[2].partition("?")[0])
        if ".." in path.split("/"):
            raise DataError(f"{self.url}: lists {path!r}, which would lie outside the copy.")
        return self.entry / "files" / path.lstrip("/")

    def _partial(self, file: RemoteFile) -> Path:
        return self.entry / "partial" / digest(*file)

    @property
    def size(self) -> int:
        """The room that the whole copy needs: its files, its folders and its journal."""
        folders = {folder for local in self.files for folder in local.relative_to(self.entry).parents}
        files = sum(room_for(file.size) + len(file.path) + 256 for file in self.files.values())
        return files + (len(folders) + 3) * room_for(BLOCK)

    def prune(self) -> list[RemoteFile]:
        """Removes what is no longer at the URL or has changed there, and returns the files to fetch."""
        (self.entry / "partial").mkdir(parents=True, exist_ok=True)
        (self.entry / "owner").write_bytes(os.fsencode(self.url))
        arrived = set()
        with suppress(FileNotFoundError):
            arrived = set((self.entry / "journal").read_text().splitlines())
        current = {}
        for local in [path for path in (self.entry / "files").rglob("*") if not path.is_dir()]:
            if local in self.files and (line := self._journal_line(self.files[local])) in arrived:
                current[local] = line
            else:
                local.unlink()
                with suppress(OSError):
                    os.removedirs(local.parent)
        if len(current) != len(arrived - {""}):
            (self.entry / "journal.new").write_text("\n".join(current.values()))
            (self.entry / "journal.new").replace(self.entry / "journal")
        lacking = [file for local, file in self.files.items() if local not in current]
        for leftover in set((self.entry / "partial").iterdir()) - set(map(self._partial, lacking)):
            leftover.unlink()
        return lacking

    def _journal_line(self, file: RemoteFile) -> str:
        return json.dumps([*file, *stamp(self.local(file.path))[:2]])

    def fetch(self, file: RemoteFile, bar: tqdm, stop: threading.Event) -> None:
        """Downloads a file, going on where an earlier attempt at the same version ended."""
        partial, local = self._partial(file), self.local(file.path)
        with _reaching(f"{self.url}: {file.path}"):
            with partial.open("ab") as stream:
                bar.update(stream.tell())
                while (start := stream.tell()) < file.size:
                    if stop.is_set():
                        return
                    bar.update(stream.write(self._piece(file, start)))
                    stream.flush()
                os.fsync(stream.fileno())
            if file.size > PIECE_BYTES and not self._is_unchanged(file):  # its pieces could be of two versions
                raise self._changed(file)
            local.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(local)
            with self._lock, (self.entry / "journal").open("a") as journal:
                journal.write(f"\n{self._journal_line(file)}")

    def _is_unchanged(self, file: RemoteFile) -> bool:
        """Some drivers state a version in one way for a single file, and in another in a listing."""
        self.system.invalidate_cache(file.path)
        if _version(self.system.info(file.path)) == file.version:
            return True
        listing = self.system.ls(file.path.rpartition("/")[0], detail=True)
        return any(info["name"] == file.path and _version(info) == file.version for info in listing)

    def _piece(self, file: RemoteFile, start: int) -> bytes:
        end = min(start + PIECE_BYTES, file.size)
        whole = (start, end) == (0, file.size)
        piece = self.system.cat_file(file.path) if whole else self.system.cat_file(file.path, start=start, end=end)
        if len(piece) == file.size:  # some servers ignore a range
            return piece[start:]
        if len(piece) != end - start:
            raise self._changed(file)
        return piece

    def _changed(self, file: RemoteFile) -> DataError:
        return DataError(f"{self.url}: {file.path} changed while it was being copied. Try again.")


def copy_urls(urls: Sequence[str], cache: Cache) -> dict[str, list[Path]]:
    """Brings the local copies of files, folders or globs up to date, and returns the paths that each URL matches.

    One process copies while the others that share the cache wait for it.
    """
    copies = {url: _Copy(url, cache) for url in urls}
    distinct = sorted({copy.entry: copy for copy in copies.values()}.values(), key=lambda copy: copy.entry)
    space = cache.space()
    with ExitStack() as locks:
        try:
            for copy in distinct:
                locks.enter_context(cache.lock(copy.entry.name))
                space.use(copy.entry.name)
            lacking = [(copy, file) for copy in distinct for file in copy.prune()]
            if lacking:
                _claim_room(distinct, space)
        except OSError as error:
            raise DataError(
                f"{urls[0]}: cannot be copied to {cache.folder} ({error}). Pass another cache_dir, or mount the data."
            ) from error
        _fetch_all(lacking)
    _in_use.update({copy.entry: space for copy in distinct})
    return {url: [path for path in map(copy.local, copy.matches) if path.exists()] for url, copy in copies.items()}


def _claim_room(copies: Sequence[_Copy], space: Space) -> None:
    with space.locked():
        has = [space.size_of(copy.entry.name) for copy in copies]
        needed, room = sum(copy.size for copy in copies), space.room() + sum(has)
        if needed > room:
            raise DataError(
                f"{', '.join(copy.url for copy in copies)}: a copy needs {needed / 1e6:,.1f} MB, and the cache in "
                f"{space.folder} has room for {room / 1e6:,.1f} MB. Raise cache_limit, pass another cache_dir, or "
                "mount the data (with rclone, gcsfuse or Mountpoint, say) and pass that folder as path."
            )
        for copy, size in zip(copies, has, strict=True):
            space.claim(copy.entry.name, max(size, copy.size), has=size)


def _fetch_all(lacking: Sequence[tuple[_Copy, RemoteFile]]) -> None:
    stop = threading.Event()
    with progress("Copying", sum(file.size for _, file in lacking), "B") as bar, ThreadPoolExecutor(THREADS) as pool:
        try:
            for _ in pool.map(lambda task: task[0].fetch(task[1], bar, stop), lacking):
                pass
        finally:
            stop.set()  # after an error or Ctrl-C, each download ends with its present piece
