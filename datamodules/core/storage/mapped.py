"""The user's own array files: mapped read-only, never unpickled."""

import mmap
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import cast

import numpy as np
import torch

from datamodules.core.errors import DataError, reading


class Mapped:
    """A mapped array that notices when its file has been cut. Touching it then would kill the process."""

    def __init__(self, file: Path, array: np.memmap) -> None:
        self.file, self._array = file, np.asarray(array)
        self._mapping = cast("mmap.mmap", array.base)
        self._size = self._mapping.size()

    def check(self) -> None:
        if self._mapping.size() != self._size:
            raise DataError(f"{self.file}: changed size while in use. Wait until it is written, then run again.")

    @property
    def array(self) -> np.ndarray:
        self.check()
        return self._array


def read_only_tensor(array: np.ndarray) -> torch.Tensor:
    """A tensor on a mapping. Torch cannot mark it read-only, so it must never reach a user."""
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)


def _check_magic(file: Path, magic: bytes, kind: str) -> None:
    """NumPy takes any other start for a pickle, and advises to allow those."""
    with file.open("rb") as stream:
        if stream.read(len(magic)) != magic:
            raise DataError(f"{file}: is not an {kind} file. It is empty, damaged or a pickle, which is never loaded.")


def map_npy(file: Path) -> Mapped:
    with reading(file, "a plain array; is it cut short, or pickled?", TokenError, SyntaxError):
        _check_magic(file, b"\x93NUMPY", ".npy")
        return Mapped(file, np.load(file, mmap_mode="r", allow_pickle=False))


def load_npy(file: Path) -> np.ndarray:
    """Goes through a mapping, so that a header which claims too much fails before anything is allocated."""
    return np.array(map_npy(file).array)


def load_npz(file: Path, *names: str, optional: Sequence[str] = ()) -> list[np.ndarray]:
    """The named arrays, then those of `optional` that are present."""
    with reading(file, "plain arrays; is it cut short, or pickled?", zipfile.BadZipFile, zlib.error):
        _check_magic(file, b"PK", ".npz")
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
            if missing := [name for name in names if name not in archive]:
                raise DataError(f"{file}: has no array {missing[0]!r}, only {', '.join(archive) or 'none'}.")
            return [archive[name] for name in (*names, *optional) if name in archive]
