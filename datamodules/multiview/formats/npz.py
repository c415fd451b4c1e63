"""Reads thousands of small `.npz` files, one a frame, several times faster than NumPy does."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from datamodules.core.errors import reading
from datamodules.core.storage.mapped import load_npz

SMALL_BYTES = 1 << 14


class SimilarArchives:
    """Loads the same arrays from file after file.

    Most of the time that NumPy takes goes into parsing each array's header. Files from one writer repeat their
    headers byte for byte, so each header is parsed once, by `load_npz`, which also handles anything unusual.
    """

    def __init__(self, names: Sequence[str], optional: Sequence[str]) -> None:
        self.names, self.optional = names, optional
        self._known: list[tuple[bytes, np.ndarray]] = []

    def load(self, file: str) -> list[np.ndarray]:
        """The named arrays, then those of the optional ones that are present."""
        members = self._small_members(file)
        if members and len(members) == len(self._known):
            pairs = list(zip(members, self._known, strict=True))
            if all(data.startswith(head) and len(data) == len(head) + like.nbytes for data, (head, like) in pairs):
                return [
                    np.frombuffer(data, like.dtype, -1, len(head)).reshape(like.shape) for data, (head, like) in pairs
                ]
        arrays = load_npz(Path(file), *self.names, optional=self.optional)
        if len(members) == len(arrays) and all(array.size and array.flags.c_contiguous for array in arrays):
            self._known = [(data[: -array.nbytes], array) for data, array in zip(members, arrays, strict=True)]
        return arrays

    def _small_members(self, file: str) -> list[bytes]:
        """The content of each wanted member, or nothing if the file is large or out of the ordinary."""
        with reading(file, "a file"), open(file, "rb", buffering=0) as stream:  # noqa: PTH123 (one call a frame)
            content = stream.read(SMALL_BYTES)
        if len(content) == SMALL_BYTES:
            return []
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                present = {member.filename: member for member in archive.infolist()}
                wanted = [present[f"{name}.npy"] for name in self.names]
                wanted += [present[f"{name}.npy"] for name in self.optional if f"{name}.npy" in present]
                if any(member.file_size > SMALL_BYTES for member in wanted):
                    return []
                return [archive.read(member) for member in wanted]
        except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, RuntimeError):
            return []
