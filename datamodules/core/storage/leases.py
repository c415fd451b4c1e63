"""Which cache entries live processes are using.

A process holds a lock on one file, which the system frees when it dies, and lists its entries in files beside that.
"""

import json
import os
import socket
import uuid
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

IS_POSIX = os.name == "posix"
"""Elsewhere there is no `flock`, and so no cache."""


def try_lock(descriptor: int) -> bool:
    """Takes the lock on an open file, unless another has it."""
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(descriptor: int) -> None:
    """Closing the file would not free its lock if a child was forked meanwhile."""
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_UN)


def _remove(file: Path, process: int, descriptor: int | None = None) -> None:
    if os.getpid() == process:  # a forked child leaves its parent's files alone
        with suppress(OSError):
            file.unlink()
    if descriptor is not None:
        os.close(descriptor)


class _Presence:
    """The locked file that shows that this process is alive. All its leases in one folder share it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.file = folder / f"{uuid.uuid4().hex}.lock"
        descriptor = os.open(self.file, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, _remove, self.file, os.getpid(), descriptor)
        try_lock(descriptor)


_presences: weakref.WeakValueDictionary[tuple[Path, int], _Presence] = weakref.WeakValueDictionary()


class Lease:
    """Protects entries for as long as this object lives. It must be made under the cache folder's lock."""

    def __init__(self, folder: Path, owner: str) -> None:
        presence = _presences.get((folder, os.getpid()))
        if presence is None or not presence.file.exists():
            presence = _presences[folder, os.getpid()] = _Presence(folder)
        self._presence, self._file = presence, presence.file.with_suffix(f".{uuid.uuid4().hex}")
        weakref.finalize(self, _remove, self._file, os.getpid())
        self._note(["by", owner, socket.gethostname()])

    def want(self, families: Iterable[str]) -> None:
        """Announces the families of the entries that will be opened; see `family_of`."""
        self._note(["want", *families])

    def hold(self, name: str, size: int = 0) -> None:
        """Announces an entry that is open, and that may grow to `size` bytes."""
        self._note(["hold", name, size])

    def _note(self, record: list[str | int]) -> None:
        with self._file.open("ab", buffering=0) as stream:
            stream.write(f"\n{json.dumps(record)}".encode())


def family_of(name: str) -> str:
    """The part of an entry's name before the first dot, which is known before its inputs have been looked at."""
    return name.partition(".")[0]


@dataclass
class Use:
    """What one lease says."""

    owner: str = ""
    host: str = ""
    wanted: set[str] = field(default_factory=set)
    held: dict[str, int] = field(default_factory=dict)
    bytes: int = 0
    """The size of the lease itself."""


def live_uses(folder: Path) -> list[Use]:
    """The leases of living processes. Those of dead ones are removed. This must run under the cache folder's lock."""
    files = list(folder.glob("*.*"))
    alive = {file.stem for file in files if file.suffix == ".lock" and _is_locked(file)}
    uses = []
    for file in files:
        if file.stem not in alive:
            with suppress(OSError):
                file.unlink()
        elif file.suffix != ".lock":
            with suppress(FileNotFoundError):
                uses.append(_parse(file.read_bytes()))
    return uses


def _is_locked(file: Path) -> bool:
    try:
        with file.open("r+b") as stream:
            return not try_lock(stream.fileno())
    except OSError as error:  # another user's is taken to be locked
        return not isinstance(error, FileNotFoundError)


def _parse(content: bytes) -> Use:
    use = Use(bytes=len(content))
    for line in content.splitlines():
        with suppress(ValueError):  # a line that is still being written
            kind, *values = json.loads(line)
            if kind == "by":
                use.owner, use.host = values
            elif kind == "want":
                use.wanted.update(values)
            else:
                use.held[values[0]] = values[1]
    return use
