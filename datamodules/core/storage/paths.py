"""From the `path` argument to a list of inputs, each with the split it was given for."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from natsort import natsorted, ns

from datamodules.core.errors import DataError, one_of
from datamodules.core.sides import SPLITS
from datamodules.core.storage.cache import Cache
from datamodules.core.storage.remote import copy_urls

_URL = re.compile(r"([a-z][a-z0-9+.-]+::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_URL_AS_PATH = re.compile(r"[a-z][a-z0-9]+:/(?!/)")
"""`pathlib` takes one of a URL's two slashes away."""

PathLike = str | Path
Paths = PathLike | Sequence[PathLike]
PathArgument = Paths | Mapping[str, Paths]


class Input(NamedTuple):
    """A file or folder that a source reads. `split` is None unless the user gave one."""

    path: Path
    split: str | None = None


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def absolute(path: PathLike, name: str = "path") -> str:
    """Checks an argument that is a local path, and makes it absolute. `path` itself may be a URL too."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"{name} must be a path, not {path!r}.")
    text = os.fspath(path).removeprefix("file://")
    if _URL_AS_PATH.match(text) and not Path(text).exists():
        text = text.replace(":/", "://", 1)
    if not is_url(text):
        return str(Path(text).expanduser().absolute())
    if name != "path":
        raise ValueError(f"{name} must be a local path, not the URL {text!r}.")
    return text


def check_path(path: PathArgument) -> list[str] | dict[str, list[str]]:
    """Makes every path absolute, so that it means the same in another process or a checkpoint."""
    if not isinstance(path, Mapping):
        return _as_list(path)
    given = {one_of("a key of path", k, SPLITS): _as_list(v) for k, v in path.items() if v is not None}
    if not given:
        raise ValueError(f"path names no split. Its keys may be {', '.join(SPLITS)}.")
    return {split: given[split] for split in SPLITS if split in given}


def _as_list(paths: Paths) -> list[str]:
    items = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not items or not all(isinstance(item, str | os.PathLike) and str(item) for item in items):
        raise ValueError(f"path must be a file, folder or glob, or a list of them, not {paths!r}.")
    return [absolute(item) for item in items]  # type: ignore[arg-type]


def find_inputs(
    path: list[str] | dict[str, list[str]], find: Callable[[Path], list[Path]], cache: Cache
) -> list[Input]:
    """Copies URLs to the cache and expands globs, then lets `find` look into each match.

    Within a split, an input counts once.
    """
    given: Mapping[str | None, list[str]] = path if isinstance(path, dict) else {None: path}  # type: ignore[assignment]
    inputs: dict[tuple[Path, str | None], Input] = {}
    urls = [pattern for patterns in given.values() for pattern in patterns if is_url(pattern)]
    copies = copy_urls(urls, cache) if urls else {}
    for split, patterns in given.items():
        for pattern in patterns:
            matches = in_order(copies[pattern] if pattern in copies else _expand(pattern))
            for found in chain.from_iterable(map(find, matches)):
                inputs.setdefault((found.resolve(), split), Input(found, split))
    return list(inputs.values())


def _expand(pattern: str) -> list[Path]:
    names = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    if not names:
        raise DataError(f"{pattern}: no such file or folder.")
    return [Path(name) for name in names]


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Sorts as people count: `2` before `10`."""
    return natsorted(paths, alg=ns.PATH)


def is_stray(name: str) -> bool:
    """Whether a system or an archiver, not the user, made this file or folder."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir")


def search(root: Path, wanted: Callable[[Path], bool]) -> list[Path]:
    """The wanted files and folders at or below `root`, in order. Wanted folders are not entered."""
    seen: set[Path] = set()

    def visit(path: Path) -> list[Path]:
        if wanted(path):
            return [path]
        if not path.is_dir() or path.resolve() in seen:  # links can form a loop
            return []
        seen.add(path.resolve())
        children = in_order(child for child in path.iterdir() if not is_stray(child.name))
        return [found for child in children for found in visit(child)]

    return visit(root)


def find_files(path: Path, suffixes: Sequence[str]) -> list[Path]:
    """`path` if it is a file, else the files below it that have one of `suffixes`, in any letter case."""
    if not path.is_dir():
        return [path]
    files = search(path, lambda file: file.suffix.lower() in suffixes and not file.is_dir())
    if not files:
        raise DataError(f"{path}: holds no {' or '.join(suffixes)} file.")
    return files
