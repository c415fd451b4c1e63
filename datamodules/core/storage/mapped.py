"""The user's own array files: mapped read-only, never unpickled, and checked before anything is allocated."""

import ctypes
import io
import math
import mmap
import os
import threading
import weakref
import zipfile
import zlib
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from tokenize import TokenError
from types import SimpleNamespace
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import DTypeLike

from datamodules.core.errors import DataError, reading
from datamodules.core.storage.leases import IS_POSIX

MAX_ARRAY_BYTES = 4 << 30
"""The largest compressed array that is read into memory."""
MAX_DEFLATE_RATIO = 1032
"""Deflate cannot pack more bytes than this into one."""
MAX_HEADER_BYTES = 1 << 16  # NumPy itself refuses far less
READ_BYTES = 1 << 20

_parsing = threading.Lock()
if hasattr(os, "register_at_fork"):  # or a child could inherit it locked
    os.register_at_fork(before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release)


@cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    library.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    return library


class _Mapping:
    """The base of arrays on a mapped file. Python's own `mmap` would hold a descriptor for as long as it lives."""

    def __init__(self, descriptor: int, size: int, keep_alive: object) -> None:
        self._keep_alive = keep_alive
        address = libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
        weakref.finalize(self, libc().munmap, address, size).atexit = False


def map_bytes(descriptor: int, size: int, keep_alive: object = None) -> np.ndarray:
    """The first `size` bytes of an open file, read-only. The file may be closed afterwards.

    `keep_alive` lives as long as any array on the mapping.
    """
    if not size:
        return np.empty(0, np.uint8)
    if not IS_POSIX:
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    return np.asarray(_Mapping(descriptor, size, keep_alive))


class Mapped:
    """An array mapped from a file, which holds no descriptor and notices when the file changes.

    Args:
        file: The file to map.
        dtype: The type of its values.
        shape: The array's shape. A file that is too short for it is refused.
        offset: The bytes before the array.
        fortran_order: Whether the first axis varies fastest.
    """

    def __init__(
        self, file: Path, dtype: DTypeLike, shape: Sequence[int], offset: int = 0, fortran_order: bool = False
    ) -> None:
        self.file, self.offset, self._name = file, offset, os.fspath(file)
        with reading(file, "an array"), file.open("rb") as stream:
            self._status = os.fstat(stream.fileno())
            size = _checked_size(file, shape, dtype, self._status.st_size - offset)
            content = map_bytes(stream.fileno(), offset + size)
        self._array = np.ndarray(shape, dtype, content, offset, order="F" if fortran_order else "C")

    @property
    def array(self) -> np.ndarray:
        """The array, unless the file has changed size."""
        self.check_size()
        return self._array

    def check_size(self) -> None:
        """Touching a part of the file that was cut off would kill the process."""
        now = self._status_now()
        if now.st_ino == self._status.st_ino and now.st_size != self._status.st_size:
            raise DataError(f"{self.file}: changed size while in use. Wait until it is written, then run again.")

    def check(self) -> None:
        """Raises a `DataError` if the file has been rewritten or replaced since it was mapped."""
        before, now = self._status, self._status_now()
        if now.st_size != before.st_size:
            raise DataError(f"{self.file}: changed size while in use. Wait until it is written, then run again.")
        # A tool can put the modification time back, but not the change time, which chmod, chown and ln also move.
        unexplained = now.st_ctime_ns != before.st_ctime_ns and _attributes(now) == _attributes(before)
        if now.st_mtime_ns != before.st_mtime_ns or unexplained:
            raise DataError(f"{self.file}: changed while in use. Wait until it is written, then run again.")
        self._status = now

    def _status_now(self) -> os.stat_result:
        try:
            return os.stat(self._name)  # noqa: PTH116 (this runs for every batch)
        except FileNotFoundError:  # the mapping outlives the name
            return self._status


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_uid, status.st_gid, status.st_nlink


def _checked_size(where: object, shape: Sequence[int], dtype: DTypeLike, available: int) -> int:
    """The bytes of an array as declared, if no more than `available`."""
    if np.dtype(dtype).hasobject:
        raise DataError(f"{where}: holds pickled objects, which can run code and are never loaded.")
    size = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
    if min(shape, default=0) < 0 or size > available:
        raise DataError(
            f"{where}: declares shape {tuple(shape)}, which needs {size:,} bytes, but holds at most "
            f"{max(available, 0):,}. It is cut short or damaged."
        )
    return size


def read_only_tensor(array: np.ndarray) -> torch.Tensor:
    """A tensor on a mapping. Torch cannot mark it read-only, so it must never reach a user."""
    return torch.from_numpy(marked_writable(array))


def marked_writable(array: np.ndarray) -> np.ndarray:
    """A view that torch takes without a warning. Writing to it would still kill the process."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=array))


def _check_magic(file: Path, stream: IO[bytes], magic: bytes, kind: str) -> None:
    """NumPy takes any other start for a pickle, and advises to allow those."""
    if stream.read(len(magic)) != magic:
        raise DataError(f"{file}: is not an {kind} file. It is empty, damaged or a pickle, which is never loaded.")
    stream.seek(0)


def _npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the order is Fortran's, and the type."""
    major, _ = npy.read_magic(stream)
    length = stream.read(2 if major == 1 else 4)
    return _parse_header(major, length + stream.read(min(int.from_bytes(length, "little"), MAX_HEADER_BYTES)))


@lru_cache(256)
def _parse_header(major: int, header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """NumPy parses with `ast`, which some releases of Python 3.11 cannot run on two threads at once."""
    parse = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    with _parsing:
        return parse(io.BytesIO(header))


def map_npy(file: Path) -> Mapped:
    """The array of an `.npy` file, mapped."""
    with (
        reading(file, "a plain array; is it cut short, or pickled?", TokenError, SyntaxError),
        file.open("rb") as stream,
    ):
        _check_magic(file, stream, b"\x93NUMPY", ".npy")
        shape, fortran_order, dtype = _npy_header(stream)
        return Mapped(file, dtype, shape, stream.tell(), fortran_order)


def load_npy(file: Path) -> np.ndarray:
    """Goes through a mapping, so that a header which claims too much fails before anything is allocated."""
    return np.array(map_npy(file).array)


def load_npz(
    file: Path, *names: str, optional: Sequence[str] = (), most_bytes: int = MAX_ARRAY_BYTES
) -> list[np.ndarray]:
    """The named arrays, then those of `optional` that are present. One of more than `most_bytes` is refused."""
    failures = zipfile.BadZipFile, zlib.error, TokenError, SyntaxError, RuntimeError
    with reading(file, "plain arrays; is it cut short, or pickled?", *failures), file.open("rb") as stream:
        _check_magic(file, stream, b"PK", ".npz")
        file_size = os.fstat(stream.fileno()).st_size
        with zipfile.ZipFile(stream) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            if missing := [name for name in names if name not in members]:
                raise DataError(f"{file}: has no array {missing[0]!r}, only {', '.join(members) or 'none'}.")
            arrays = []
            for name in (name for name in (*names, *optional) if name in members):
                with archive.open(members[name]) as content:
                    available = min(members[name].file_size, file_size * MAX_DEFLATE_RATIO)
                    arrays.append(_read_member(f"{file}: {name}", content, available, most_bytes))
            return arrays


def _read_member(where: str, content: IO[bytes], available: int, most_bytes: int) -> np.ndarray:
    shape, fortran_order, dtype = _npy_header(content)
    if (size := _checked_size(where, shape, dtype, available)) > most_bytes:
        raise DataError(f"{where}: has shape {shape}, which needs {size:,} bytes. The limit is {most_bytes:,}.")
    values = np.empty(size, np.uint8)  # `npy.read_array` would parse the header again, outside the lock
    for start in range(0, size, READ_BYTES):
        part = values[start : start + READ_BYTES].data
        if content.readinto(part) != len(part):  # type: ignore[attr-defined]
            raise DataError(f"{where}: declares shape {shape}, but is cut short.")
    return np.ndarray(shape, dtype, values, order="F" if fortran_order else "C")
