"""Digests of what a cached result depends on: values and files."""

import dataclasses
import json
import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from stat import S_ISLNK
from typing import Any

import numpy as np
import torch
import xxhash

from datamodules.core.errors import reading


def digest(*parts: Any) -> str:
    """32 hexadecimal digits for JSON values, among which may be arrays, sets and paths."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=_as_json).encode())


def _as_json(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().contiguous().view(-1)
        return [str(value.dtype), value.shape, flat.view(torch.uint8).numpy()]
    if isinstance(value, np.ndarray):  # its text would leave out the middle
        content = value.tolist() if value.dtype.hasobject else xxhash.xxh3_128_hexdigest(value.tobytes())
        return [str(value.dtype), value.shape, content]
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [type(value).__name__, *(getattr(value, field.name) for field in dataclasses.fields(value))]
    return str(value)


def stamp(file: str | Path) -> list[int]:
    """Size and times. The change time is included because, unlike the modification time, no tool can put it back."""
    status = os.stat(file)  # noqa: PTH116 (there can be a million files)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def stamp_files(files: Iterable[str | Path], resolve: bool = False) -> str:
    """A digest of the names, sizes and times of files. With `resolve`, a link counts as the file that it leads to."""
    state, real_folder = xxhash.xxh3_128(), lru_cache(None)(os.path.realpath)
    try:
        for file in files:
            name = os.fspath(file)
            status = os.lstat(name)
            if S_ISLNK(status.st_mode):
                name, status = os.path.realpath(name) if resolve else name, os.stat(name)  # noqa: PTH116
            elif resolve:
                folder, _, base = name.rpartition(os.sep)
                name = f"{real_folder(folder)}{os.sep}{base}"
            state.update(os.fsencode(f"{name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\0"))
    except OSError as error:
        with reading(error.filename, "a file"):
            raise
    return state.hexdigest()
