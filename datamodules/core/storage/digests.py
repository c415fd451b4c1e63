"""Digests of what a cached result depends on: values, files and code."""

import dataclasses
import inspect
import json
import os
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from pathlib import Path, PurePath
from stat import S_ISLNK
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import xxhash

from datamodules.core.errors import reading

MAX_DEPTH = 12
_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_sources: WeakKeyDictionary[ModuleType, tuple[object, str]] = WeakKeyDictionary()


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


# Files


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


# Code


def code_digest(*things: Any) -> str:
    """A digest of classes, functions and values that is the same in every process until one of them changes.

    The user's classes and functions count by their code, defaults, closure values and the globals that they name, and
    by the source of their modules. Those of installed packages count by name and version. Other objects count by their
    class and attributes.
    """
    return digest(_Describer().describe(things, 0))


def source_digest(module: ModuleType) -> str:
    """A digest of a module's file as it was when first asked for since its import. Empty if there is no file."""
    spec, known = _sources.get(module, (None, None))
    if known is None or spec is not module.__spec__:  # a reload makes a new spec
        known = ""
        with suppress(OSError, TypeError):
            known = xxhash.xxh3_128_hexdigest(Path(inspect.getfile(module)).read_bytes())
        _sources[module] = module.__spec__, known
    return known


def _is_library(module_name: str) -> bool:
    """Whether a module is Python's, ours or an installed package's, and so not edited by the user."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if file is None:
        return module_name.partition(".")[0] in sys.stdlib_module_names
    return module_name != "__main__" and file.startswith((_PACKAGE, *_INSTALLED))


def _origin(module_name: str) -> list[str]:
    """What changes when a module does."""
    module = sys.modules.get(module_name)
    source = source_digest(module) if isinstance(module, ModuleType) else ""
    if not _is_library(module_name):
        return [source]  # its name is left out, since a script is `__main__` or `__mp_main__`
    return [module_name, source, str(getattr(sys.modules.get(module_name.partition(".")[0]), "__version__", ""))]


def _names_in(code: CodeType) -> set[str]:
    """The globals and attributes that some code or the code nested in it names."""
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


class _Describer:
    """Turns objects into JSON that holds no address."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, object]] = {}
        self._names: set[str] | None = None
        """The attributes that the code being described can reach. None stands for all."""

    def describe(self, value: Any, depth: int) -> Any:
        if value is None or isinstance(value, bool | int | float | str | np.ndarray | torch.Tensor):
            return value
        if isinstance(value, bytes | bytearray):
            return xxhash.xxh3_128_hexdigest(value)
        if isinstance(value, PurePath | Enum | np.generic | np.dtype):
            return repr(value)
        if isinstance(value, set | frozenset):
            return sorted(digest(_Describer().describe(item, depth + 1)) for item in value)
        if isinstance(value, tuple):  # equal tuples may or may not be one object
            return [self.describe(item, depth) for item in value]
        if id(value) in self._seen:
            return {"same as": self._seen[id(value)][0]}
        self._seen[id(value)] = len(self._seen), value
        return self._describe_object(value, depth + 1) if depth < MAX_DEPTH else type(value).__qualname__

    def _describe_object(self, value: Any, depth: int) -> Any:
        if isinstance(value, list):
            return [self.describe(item, depth) for item in value]
        if isinstance(value, Mapping):
            return [self.describe(item, depth) for item in value.items()]
        if isinstance(value, ModuleType):
            return _origin(value.__name__)
        if isinstance(value, CodeType):
            return self.describe((value.co_code, value.co_names, value.co_consts), depth)
        if isinstance(value, FunctionType):
            return self._describe_function(value, depth)
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__), depth)
        if isinstance(value, partial):
            return self.describe((value.func, value.args, value.keywords), depth)
        if isinstance(value, property):
            return self.describe(value.fget, depth)
        if isinstance(value, type):
            return [self._describe_class(base, depth) for base in value.__mro__]
        return self._describe_instance(value, depth)

    def _describe_class(self, cls: type, depth: int) -> Any:
        if _is_library(cls.__module__):
            return [cls.__qualname__, _origin(cls.__module__)]
        members = [(name, x) for name, x in vars(cls).items() if not name.startswith(("__", "_abc_")) or callable(x)]
        return [cls.__qualname__, _origin(cls.__module__), self.describe(members, depth)]

    def _describe_function(self, function: FunctionType, depth: int) -> Any:
        module = function.__globals__.get("__name__", "")
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                closure.append(cell.cell_contents)
        parts: list[Any] = [function.__defaults__, function.__kwdefaults__, *closure]
        if not _is_library(module):
            names = sorted(_names_in(function.__code__) & function.__globals__.keys())
            parts += [function.__code__, *(function.__globals__[name] for name in names)]
        return [function.__qualname__, _origin(module), self.describe(tuple(parts), depth)]

    def _describe_instance(self, value: Any, depth: int) -> Any:
        if hasattr(type(value), "__cache_key__"):
            return self.describe((type(value), value.__cache_key__()), depth)
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # such as by `functools.cache`
            return self.describe(getattr(value, "__wrapped__", wrapped), depth)
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:  # locks, open files and the like have no state that could be compared
            return self.describe(type(value), depth)
        if isinstance(recipe, str):  # a function written in C
            return [recipe, _origin(getattr(value, "__module__", None) or "builtins")]
        items = (list(part) for part in recipe[3:5] if part is not None)
        return self.describe((type(value), *recipe[1:3], *items), depth)
