"""The cache of decoded frames, which fills as they are read.

A track has one file: a label, a checksum for each frame, and then the frames at fixed places. A frame is present if
its checksum matches. So any number of processes can fill a file without locks, and neither a kill nor a power cut can
leave a frame that passes for present and is wrong. A track that does not fit has a file for its first frames.
"""

import errno
import math
import os
import platform
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property, lru_cache
from importlib import metadata
from typing import Any

import numpy as np
import xxhash

from datamodules.core.storage.cache import LABEL_BYTES, Cache
from datamodules.core.storage.digests import digest, stamp_files
from datamodules.core.storage.leases import family_of
from datamodules.core.storage.mapped import map_bytes, marked_writable
from datamodules.core.storage.modules import package_digests
from datamodules.core.storage.space import BLOCK, ENTRY_OVERHEAD, room_for
from datamodules.media.track import Blank, Track, description

MAX_MAPPED = 12_000
"""Tracks of one store. Linux allows a process 65,530 mappings."""
DISK_CHECK_BYTES = 64 << 20

_LIBRARIES = ("av", "simplejpeg", "opencv-python-headless", "opencv-python", "torch")

Shape = tuple[int, int, int]


@cache
def decoder_version() -> str:
    """Changes with anything that could change a decoded value."""
    versions = []
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(library))
    sources = package_digests(__file__)
    return digest(versions, sources, platform.machine())


def _checksum(frame: int, planes: np.ndarray) -> int:
    """Never 0, which stands for a frame that has not been written."""
    return xxhash.xxh3_64_intdigest(planes.data, frame) | 1


class _Layout:
    """Where the parts of a track's file lie."""

    def __init__(self, track: Track, shape: Shape) -> None:
        self.shape, self.dtype, self.count = shape, track.dtype, track.count
        self.frame_bytes = math.prod(shape) * track.dtype.itemsize
        self.frames_start = -(-(LABEL_BYTES + 8 * track.count) // BLOCK) * BLOCK

    def size_for(self, frames: int) -> int:
        return self.frames_start + frames * self.frame_bytes

    def frames_in(self, size: int) -> int:
        return min(self.count, max(0, size - self.frames_start) // self.frame_bytes)


class _File:
    """A track's file, mapped. It has room for the first `room` frames."""

    def __init__(self, path: str, layout: _Layout) -> None:
        self.path, self.layout, self.room = path, layout, 0
        with suppress(OSError), open(path, "rb", buffering=0) as stream:  # noqa: PTH123
            self._status = os.fstat(stream.fileno())
            if room := layout.frames_in(self._status.st_size):
                content = marked_writable(map_bytes(stream.fileno(), layout.size_for(room)))
                self.checksums = np.ndarray(room, "<u8", content, LABEL_BYTES)
                self.frames = np.ndarray((room, *layout.shape), layout.dtype, content, layout.frames_start)
                self.room = room
        self.verified = bytearray(layout.count)
        self.damaged: set[int] = set()

    def verify(self, frame: int) -> bool:
        """Whether a frame is present. A process checks that once, unless it wrote the frame itself."""
        if frame >= self.room or not (stated := self.checksums[frame]):
            return False
        if stated != _checksum(frame, self.frames[frame]):
            self.damaged.add(frame)
            return False
        self.verified[frame] = True
        return True

    def lacks(self, frame: int) -> bool:
        return frame < self.room and (not self.checksums[frame] or frame in self.damaged)

    def write(self, descriptor: int, frame: int, planes: np.ndarray) -> None:
        """Does not write through the mapping, where a full disk would kill the process."""
        if os.pwrite(descriptor, planes.data, self.layout.size_for(frame)) != planes.nbytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.pwrite(descriptor, _checksum(frame, planes).to_bytes(8, "little"), LABEL_BYTES + 8 * frame)
        self.damaged.discard(frame)

    def open_for_writing(self) -> int:
        """A descriptor of the very file that is mapped."""
        descriptor = os.open(self.path, os.O_WRONLY)
        if not os.path.samestat(os.fstat(descriptor), self._status):
            os.close(descriptor)
            raise OSError(errno.ESTALE, "it was deleted while in use")
        return descriptor


class FrameCache:
    """The cached frames of some tracks, each at its `shape`. Without a `cache` it holds nothing.

    A track's file is found, or made, when the track is first read. Room goes to the tracks in that order and is never
    taken from them, so that what does not fit causes no churn.
    """

    def __init__(self, cache: Cache | None, tracks: Sequence[Track], shapes: Sequence[Shape]) -> None:
        self._arguments = cache, tracks, shapes
        self._tracks, self._shapes = tracks, shapes
        self._files: dict[int, _File] = {}
        self._paths: dict[int, str] = {}
        self._held: set[int] = set()
        self._space = None if cache is None else cache.space()
        self._may_write = self._may_grow = self._space is not None
        self._unchecked_bytes = DISK_CHECK_BYTES
        if self._space is not None:
            real_path = lru_cache(None)(os.path.realpath)
            self._families = [_family(track, shape, real_path) for track, shape in zip(tracks, shapes, strict=True)]
            if families := set(self._families) - {None}:
                with self._writing():
                    self._space.lease.want(families)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), self._arguments

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """After a failure in the block, nothing more is written."""
        try:
            yield
        except OSError as error:
            self._may_write = self._may_grow = False
            if self._space is not None:
                self._space.report(error)

    # Finding a track's file

    def _file(self, track: int) -> _File:
        if (file := self._files.get(track)) is None:
            if len(self._files) >= MAX_MAPPED:
                with suppress(KeyError):
                    self._files.popitem()  # the newest, so that the others stay mapped
            file = self._files[track] = self._open(track)
        return file

    def _path(self, track: int) -> str:
        """Empty for a track that is not cached."""
        if self._space is None or self._families[track] is None:
            return ""
        if track not in self._paths:
            settings, version = digest(description(self._tracks[track])), stamp_files(self._tracks[track].files(), True)
            self._paths[track] = f"{self._space.folder}{os.sep}{self._families[track]}.{settings[:16]}.{version[:16]}"
        return self._paths[track]

    def _open(self, track: int) -> _File:
        path, layout = self._path(track), _Layout(self._tracks[track], self._shapes[track])
        if not path or self._space is None:
            return _File("", layout)
        name = path.rpartition(os.sep)[2]
        versions = self._earlier_names.get(name.rpartition(".")[0], ())
        file = _File(path, layout)
        if file.room and track not in self._held:
            self._held.add(track)
            self._space.use(name)
        if file.room < layout.count and self._may_grow:
            with self._writing():
                self._space.remove([other for other in versions if other != name], superseded=True)
                self._grow(name, layout)
            file = _File(path, layout)
        return file

    @cached_property
    def _earlier_names(self) -> dict[str, list[str]]:
        """The entries that were there before the first read, by all of their name but the version of their files."""
        assert self._space is not None
        if self._may_write:
            with self._writing():
                self._space.trim()
        names = defaultdict(list)
        for name in self._space.names():
            names[name.rpartition(".")[0]].append(name)
        return names

    def _grow(self, name: str, layout: _Layout) -> None:
        """Makes or lengthens a track's file. Its frames take up the disk only once they are written."""
        assert self._space is not None
        path = self._space.folder / name
        with self._space.locked():
            size = path.stat().st_size if path.exists() else 0
            had, whole = layout.frames_in(size), room_for(layout.size_for(layout.count))
            if had == layout.count:  # another thread or process came first
                self._space.use(name)
                return
            granted = self._space.claim(name, whole, room_for(layout.size_for(had + 1)), size and room_for(size))
            room = layout.frames_in((granted - ENTRY_OVERHEAD) // BLOCK * BLOCK)
            if room > had:
                with path.open("ab") as stream:
                    if size < layout.frames_start:
                        stream.truncate(0)
                        stream.write(os.fsencode(self._space.owner)[:LABEL_BYTES].ljust(layout.frames_start, b"\0"))
                    stream.truncate(layout.size_for(room))
        if room < layout.count:
            self._may_grow = False
            self._space.report()

    # Reading

    def find(self, wanted: Sequence[tuple[int, int]]) -> list[np.ndarray | None]:
        """For each pair of a track and a frame, the mapped frame, which must not be written to, or else None."""
        if self._space is None:
            return [None] * len(wanted)
        found: list[np.ndarray | None] = []
        for track, frame in wanted:
            file = self._files.get(track) or self._file(track)
            found.append(file.frames[frame] if file.verified[frame] or file.verify(frame) else None)
        return found

    def lacking(self, track: int, frames: range) -> list[int]:
        """Those of the frames that would be kept if they were decoded now."""
        return list(filter(self._file(track).lacks, frames)) if self._may_write else []

    def room(self, track: int) -> int:
        """How many of a track's first frames can be kept."""
        return self._file(track).room if self._may_write else 0

    def share(self) -> float:
        """The share of all frames that has been written. This makes no file."""
        if self._space is None:
            return 0.0
        families, present = set(map(family_of, self._space.names())), 0
        for number, track in enumerate(self._tracks):
            if self._families[number] in families:
                file = self._files.get(number) or _File(self._path(number), _Layout(track, self._shapes[number]))
                present += int(np.count_nonzero(file.checksums)) if file.room else 0
        total = sum(track.count for track in self._tracks if not isinstance(track, Blank))
        return present / total if total else 1.0

    # Writing

    @contextmanager
    def writer(self, track: int) -> Iterator[Callable[[int, np.ndarray], None]]:
        """A function that takes the number and the planes of a decoded frame, and keeps it if there is room."""
        descriptor, written = None, []

        def keep(frame: int, planes: np.ndarray) -> None:
            nonlocal descriptor
            if not self._may_write or not (file := self._file(track)).lacks(frame):
                return
            with self._writing():
                self._check_disk(planes.nbytes)
                if descriptor is None:
                    descriptor = file.open_for_writing()
                file.write(descriptor, frame, planes)
                written.append((file, frame))

        try:
            yield keep
        finally:
            if descriptor is not None:
                with self._writing():
                    os.close(descriptor)  # a network file system reports a failed write only now
                    for file, frame in written:
                        file.verified[frame] = True

    def _check_disk(self, size: int) -> None:
        """Other programs may have filled the disk since the room was claimed."""
        self._unchecked_bytes += size
        if self._unchecked_bytes > DISK_CHECK_BYTES and self._space is not None:
            self._unchecked_bytes = 0
            if self._space.is_disk_near_full():
                raise OSError(errno.ENOSPC, "the disk is nearly full")


def _family(track: Track, shape: Shape, real_folder: Callable[[str], str]) -> str | None:
    """The start of the name of a track's file. It takes a look at one of the track's files alone."""
    first = next(iter(track.files()), None)
    if first is None or not track.count:
        return None
    folder, name = os.path.split(os.path.realpath(first) if os.path.islink(first) else first)  # noqa: PTH114
    return f"frames-{digest(real_folder(folder), name, shape, decoder_version())}"
