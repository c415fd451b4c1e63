"""The room in a cache folder: what takes it up, how much there may be, and what goes when more is needed."""

import errno
import gc
import json
import os
import re
import shutil
import socket
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR
from typing import NamedTuple

from datamodules.core.errors import log
from datamodules.core.storage.leases import IS_POSIX, Lease, Use, family_of, live_uses, try_lock, unlock

BLOCK = 4096
ENTRY_OVERHEAD = 1024
"""An entry's share of the folder's listing and of the leases."""
FOLDER_OVERHEAD = 8 * BLOCK
LOCK_SECONDS = 30
COUNT_SECONDS = 60
"""How long a count of the folder's content is trusted, given what has been claimed since."""
MANY_ENTRIES = 256

_ENTRY = re.compile(r"[\w-]+-[0-9a-f]{32}(\.[0-9a-f]{16}){0,2}(\.draft)?")
_reported: set[tuple[Path, str, int | None]] = set()


class NoRoom(OSError):
    """The cache's limit would be passed."""

    def __str__(self) -> str:
        return "cache_limit is too low"


class Entry(NamedTuple):
    """A file or folder of the cache."""

    name: str
    bytes: int
    """The room that it may fill, which for frames that are yet to come is more than it has `filled`."""
    filled: int
    last_used: int


class _Count(NamedTuple):
    """The content of the folder. Every claim adds to `bytes`, so that it is seldom counted anew."""

    bytes: int
    filled: int
    time: float


def room_for(size: int) -> int:
    """What a file of this size takes up on the disk."""
    return -(-size // BLOCK) * BLOCK + ENTRY_OVERHEAD


def _measure(path: str) -> tuple[int, int]:
    """The room of a file or a folder, and how much of that is filled."""
    status = os.lstat(path)
    room, filled = room_for(status.st_size), 512 * status.st_blocks
    if S_ISDIR(status.st_mode):
        with os.scandir(path) as children:
            for child in children:
                with suppress(FileNotFoundError):
                    child_room, child_filled = _measure(child.path)
                    room, filled = room + child_room, filled + child_filled
    return room, filled


class Space:
    """One user of a cache folder. The entries that it wants or holds stay for as long as this object lives.

    A method raises `OSError` if the folder cannot be written to.

    Args:
        folder: The cache folder.
        owner: Names the data.
        limit: The most bytes that the folder may hold, or None for a safe share of the disk.
    """

    def __init__(self, folder: Path, owner: str, limit: int | None) -> None:
        self.folder, self.owner, self.limit = folder, owner, limit
        self._lease: Lease | None = None
        self._patience: float = LOCK_SECONDS

    def names(self) -> list[str]:
        """The names of the entries. Whatever else lies in the folder is not ours."""
        with suppress(OSError):
            return sorted(filter(_ENTRY.fullmatch, os.listdir(self.folder)))  # noqa: PTH208
        return []

    def entries(self) -> list[Entry]:
        entries = []
        for name in self.names():
            path = f"{self.folder}{os.sep}{name}"
            with suppress(OSError):  # another process has just renamed or removed it
                entries.append(Entry(name, *_measure(path), os.lstat(path).st_mtime_ns))
        return entries

    def size_of(self, name: str) -> int:
        """The room that an entry takes up."""
        return _measure(str(self.folder / name))[0]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other threads and processes from claiming and removing. It is held only for moments."""
        if not IS_POSIX:
            raise OSError(errno.ENOSYS, "this system has no flock; on Windows, use WSL")
        if self.limit is not None and self.limit <= FOLDER_OVERHEAD:
            raise NoRoom
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "usage.lock").open("ab") as stream:
            deadline = time.monotonic() + self._patience
            while not try_lock(stream.fileno()):
                if time.monotonic() > deadline:
                    self._patience = 0
                    raise TimeoutError(errno.ETIMEDOUT, "a stopped process holds its lock")
                time.sleep(0.001)
            try:
                if self._lease is None:
                    self._lease = Lease(self.folder / "leases", self.owner)
                yield
            finally:
                unlock(stream.fileno())

    @property
    def lease(self) -> Lease:
        if self._lease is None:
            with self.locked():
                pass
        assert self._lease is not None
        return self._lease

    def use(self, name: str) -> None:
        """Holds an entry, and makes it the newest. In a read-only folder this does nothing."""
        with suppress(OSError):
            self.lease.hold(name)
            os.utime(self.folder / name)

    def uses(self) -> list[Use]:
        """What live processes are using. This must run under `locked`."""
        return live_uses(self.folder / "leases")

    # How much there may be

    def spare_bytes(self, disk_size: int) -> int:
        """How much of the disk always stays free."""
        return min(disk_size // 10, 20 << 30) if self.limit is None else min(disk_size // 100, 1 << 30)

    def is_disk_near_full(self) -> bool:
        disk = shutil.disk_usage(self.folder)
        return disk.free < self.spare_bytes(disk.total)

    def _most(self, count: _Count) -> int:
        disk = shutil.disk_usage(self.folder)
        available = disk.free + count.filled
        # A little stays free for the leases of processes that come later.
        share = available // 2 if self.limit is None else self.limit - self.limit // 512
        return min(share, available - self.spare_bytes(disk.total))

    def claim(self, name: str, size: int, least: int | None = None, has: int = 0) -> int:
        """Makes room for an entry to grow from `has` to `size` bytes, and holds it. This must run under `locked`.

        Returns the size that it may have: `size`, or as much as there is room for. If that would be less than `least`,
        which is `size` by default, this returns `has` and removes nothing.
        """
        least = size if least is None else least
        self.lease.hold(name, has)
        count = self._recall()
        if count is None or count.bytes + size - has > self._most(count):
            count = self._make_room(size - has, least - has)
        granted = min(size, has + self._most(count) - count.bytes)
        if granted < least:
            granted = has
        self._record(count._replace(bytes=count.bytes + granted - has))
        self.lease.hold(name, granted)
        return granted

    def room(self) -> int:
        """The most that a claim could get now. This must run under `locked`."""
        count, entries, uses = self._count()
        return max(0, self._most(count) - count.bytes + sum(x.bytes for x in _unused(entries, uses)))

    def trim(self) -> None:
        """Brings the folder below a limit that has been lowered, at the last by removing entries of this very data."""
        with self.locked():
            count = self._recall()
            if count is None or count.bytes > self._most(count):
                count, entries, uses = self._count()
                victims = _unused(entries, uses)
                kept = sum(entry.bytes for entry in entries) - sum(entry.bytes for entry in victims)
                if self.limit is not None and kept > self.limit:
                    uses = [_only_held(use) if use.owner == self.owner else use for use in uses]
                    victims = list(dict.fromkeys(victims + _unused(entries, uses)))
                self._record(self._free(count, victims, 0))

    def _count(self) -> tuple[_Count, list[Entry], list[Use]]:
        uses, entries = self.uses(), self.entries()
        sizes = {entry.name: entry.bytes for entry in entries}
        for name, size in (item for use in uses for item in use.held.items()):
            sizes[name] = max(size, sizes.get(name, 0))
        total = FOLDER_OVERHEAD + sum(sizes.values()) + sum(room_for(use.bytes) for use in uses)
        return _Count(total, sum(entry.filled for entry in entries), time.time()), entries, uses

    def _make_room(self, wanted: int, least: int) -> _Count:
        count, entries, uses = self._count()
        unused = _unused(entries, uses)
        if count.bytes - sum(x.bytes for x in unused) + wanted > self._most(count) and len(uses) > 1:
            gc.collect()  # a DataModule that has been dropped holds its entries until it is collected
            count, entries, uses = self._count()
            unused = _unused(entries, uses)
        if count.bytes - sum(entry.bytes for entry in unused) + least > self._most(count):
            return count
        if len(entries) > MANY_ENTRIES and count.bytes + wanted > self._most(count):
            wanted += self._most(count) // 32  # so that not every new entry needs a count of them all
        return self._free(count, unused, wanted)

    def _free(self, count: _Count, victims: Iterable[Entry], wanted: int) -> _Count:
        most = self._most(count)
        for entry in victims:
            if count.bytes + wanted <= most:
                break
            if self._delete(entry.name):
                count = _Count(count.bytes - entry.bytes, count.filled - entry.filled, count.time)
        return count

    def _recall(self) -> _Count | None:
        with suppress(OSError, ValueError, TypeError):
            count = _Count(*json.loads((self.folder / "usage.json").read_bytes()))
            return count if abs(time.time() - count.time) < COUNT_SECONDS else None
        return None

    def _record(self, count: _Count) -> None:
        # It is written in place and at one length, since truncating a file makes ext4 flush it.
        descriptor = os.open(self.folder / "usage.json", os.O_WRONLY | os.O_CREAT, 0o666)
        with os.fdopen(descriptor, "w") as stream:
            stream.write(json.dumps(count).ljust(80))

    # Removing

    def remove(self, names: Collection[str], superseded: bool = False) -> int:
        """Removes those of these entries that are not in use, and returns the bytes freed.

        Entries that are `superseded` by a newer one are of no use to this machine, even if it has announced their
        family. Another machine may have its own copy of the data.
        """
        if not names:
            return 0
        freed = 0
        with self.locked():
            here = socket.gethostname()
            uses = [_only_held(use) if superseded and use.host == here else use for use in self.uses()]
            for name in unused_names(names, uses):
                with suppress(FileNotFoundError):
                    size = _measure(str(self.folder / name))[1]
                    freed += size if self._delete(name) else 0
            if not superseded:
                (self.folder / "usage.json").unlink(missing_ok=True)
        return freed

    def _delete(self, name: str) -> bool:
        path = self.folder / name
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        return not path.exists()

    def report(self, cause: OSError | None = None) -> None:
        """Logs that not everything is cached, once for the same data and folder."""
        if (self.folder, self.owner, self.limit) in _reported:
            return
        _reported.add((self.folder, self.owner, self.limit))
        if cause is not None and not isinstance(cause, NoRoom):
            why = f"cannot be written to ({cause.strerror or cause})"
        elif self.limit is None:
            why = "has reached its share of the disk"
        else:
            why = f"has reached cache_limit ({self.limit / 1e6:,.1f} MB) or the end of the disk"
        log.warning("The cache in %s %s. What it lacks is decoded or parsed each time it is needed.", self.folder, why)


def _only_held(use: Use) -> Use:
    return Use(held=use.held)


def unused_names(names: Iterable[str], uses: Collection[Use]) -> list[str]:
    """The entries that no process holds or wants."""
    held = set().union(*(use.held for use in uses))
    wanted = set().union(*(use.wanted for use in uses))
    return [name for name in names if name not in held and family_of(name) not in wanted]


def _unused(entries: list[Entry], uses: Collection[Use]) -> list[Entry]:
    """The entries that may go, oldest first."""
    names = set(unused_names((entry.name for entry in entries), uses))
    return sorted((entry for entry in entries if entry.name in names), key=lambda entry: entry.last_used)
