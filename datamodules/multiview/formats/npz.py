"""Reads thousands of small `.npz` files, one a frame, several times faster than NumPy does."""

import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from datamodules.core.errors import reading
from datamodules.core.storage.mapped import load_npz

SMALL_BYTES = 1 << 14
MEMBER_START, DIRECTORY_START, DIRECTORY_END = b"PK\x03\x04", b"PK\x01\x02", b"PK\x05\x06"
MEMBER_HEADER = struct.Struct("<8xH4xII4xHH")
DIRECTORY_END_BYTES = 22


class SimilarArchives:
    """Loads the same arrays from file after file.

    Much of the time that NumPy takes goes into parsing each array's header. Files from one writer repeat their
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
        try:
            members = _members(content)
            wanted = [members[f"{name}.npy"] for name in self.names]
        except (struct.error, zlib.error, KeyError, ValueError):
            return []
        return wanted + [members[f"{name}.npy"] for name in self.optional if f"{name}.npy" in members]


def _members(content: bytes) -> dict[str, bytes]:
    """The members of a small, whole zip file, each checked against its CRC. `zipfile` takes five times as long."""
    members, at = {}, 0
    while content.startswith(MEMBER_START, at):
        method, crc, length, name_length, extra_length = MEMBER_HEADER.unpack_from(content, at)
        extra = at + MEMBER_HEADER.size + name_length
        name, start = content[extra - name_length : extra].decode(), extra + extra_length
        if length == 0xFFFFFFFF:  # NumPy writes Zip64, which has the lengths in the extra field
            (length,) = struct.unpack_from("<12xQ", content, extra)
        at = min(start + length, len(content))
        data = content[start:at]
        members[name] = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, SMALL_BYTES) if method else data
        if zlib.crc32(members[name]) != crc:
            raise ValueError("a member is damaged or large")
    if not content.startswith(DIRECTORY_START, at) or not content[-DIRECTORY_END_BYTES:].startswith(DIRECTORY_END):
        raise ValueError("the file is cut short or large")
    return members
