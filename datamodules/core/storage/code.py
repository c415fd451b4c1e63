"""A digest of the user's code and of the values that it works with, so that an edit finds no stale cache entry."""

import copyreg
import dis
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, lru_cache, partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

from datamodules.core.storage.digests import digest, stamp

MAX_DEPTH = 60

_LIBRARY_FOLDERS = (f"{Path(__file__).parents[2]}{os.sep}", f"{Path(inspect.__file__).parent}{os.sep}")
"""Ours and Python's."""


def code_digest(*things: Any) -> str:
    """A digest of classes, functions and values that is the same in every process until one of them changes.

    The user's classes and functions count by their code, defaults, closure values and the globals that they read, and
    by the source of their modules. Those of installed packages count by name, version and module source. Any other
    object counts by its class and its state, or by what its `__cache_key__()` returns.
    """
    known = _Names()
    while True:  # which variables matter is known only when all the code has been seen
        describer = _Describer(known)
        description = describer.describe(things, 0)
        if describer.found == known:
            return digest(description)
        known = describer.found


def is_ours(function: Any) -> bool:
    """Whether this package defines a function, or the class of a callable."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__module__", "")).partition(".")[0] == "datamodules"


def file_digest(file: str | None) -> str:
    """A digest of a source file. Empty if there is none, as in a notebook."""
    with suppress(OSError):
        return _content_digest(file, *stamp(file)) if file else ""
    return ""


@lru_cache(1024)
def _content_digest(file: str, *version: int) -> str:
    return xxhash.xxh3_128_hexdigest(Path(file).read_bytes())


def _is_installed(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or f"site-packages{os.sep}" in file or f"dist-packages{os.sep}" in file


def _is_library(module_name: str) -> bool:
    """Whether a module is Python's, ours or an installed package's, and so not edited by the user."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if file is None:
        return module_name.partition(".")[0] in sys.stdlib_module_names
    return module_name != "__main__" and _is_installed(file)


def _origin(module_name: str) -> list[str]:
    """What changes when a module does."""
    source = file_digest(getattr(sys.modules.get(module_name), "__file__", None))
    if not _is_library(module_name):
        return [source]  # without its name, which for a script differs in a spawned process
    return [module_name, source, str(getattr(sys.modules.get(module_name.partition(".")[0]), "__version__", ""))]


def _imported_source(module_name: str) -> str:
    """For an import inside a function, which may not have run yet."""
    with suppress(ImportError, ValueError, AttributeError):
        top = importlib.util.find_spec(module_name.partition(".")[0])
        if top is not None and not _is_installed(str(top.origin)):
            return file_digest(importlib.util.find_spec(module_name).origin)  # type: ignore[union-attr]
    return ""


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _only_adds(following: list[dis.Instruction]) -> bool:
    """Whether the instructions after the load of `x` are those of `x.append(...)`, `x += 1` or `x[0] += 1`."""
    if following[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return following[0].argval == "append"
    constant = following[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    return constant and (following[1].argrepr == "+=" or (following[1].opname, following[1].arg) == ("COPY", 2))


@dataclass
class _Names:
    """The variables and attributes that some code reads, and those that it adds to."""

    read: set[str] = field(default_factory=set)
    added_to: set[str] = field(default_factory=set)

    def note(self, instructions: list[dis.Instruction]) -> None:
        for number, instruction in enumerate(instructions[:-1]):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD"):
                adds = _only_adds(instructions[number + 1 : number + 3])
                (self.added_to if adds else self.read).add(instruction.argval)

    def without_tallies(self, variables: Iterable[tuple[Any, Any]]) -> tuple[tuple[Any, Any], ...]:
        """Leaves out counters and logs, which the code changes and never reads."""
        return tuple((name, value) for name, value in variables if name in self.read or name not in self.added_to)


class _Describer:
    """Turns objects into JSON that holds no address."""

    def __init__(self, known: _Names) -> None:
        self.known, self.found = known, _Names(set(known.read), set(known.added_to))
        self._seen: dict[int, tuple[int, object]] = {}

    def describe(self, value: Any, depth: int) -> Any:
        if value is None or isinstance(value, bool | int | float | str | np.ndarray | torch.Tensor):
            return value
        if isinstance(value, bytes | bytearray):
            return xxhash.xxh3_128_hexdigest(value)
        if isinstance(value, PurePath | Enum | np.generic | np.dtype):
            return repr(value)
        if isinstance(value, set | frozenset):
            return sorted(digest(self._describe_apart(item, depth)) for item in value)
        if isinstance(value, tuple):  # equal tuples may or may not be one object
            return [self.describe(item, depth) for item in value]
        if id(value) in self._seen:
            return {"same as": self._seen[id(value)][0]}
        self._seen[id(value)] = len(self._seen), value
        return self._describe_object(value, depth + 1) if depth < MAX_DEPTH else type(value).__qualname__

    def _describe_apart(self, value: Any, depth: int) -> Any:
        """For the items of a set, whose order must not matter."""
        if isinstance(value, str | int):
            return value
        seen, self._seen = self._seen, dict(self._seen)
        description = self.describe(value, depth + 1)
        self._seen = seen
        return description

    def _describe_object(self, value: Any, depth: int) -> Any:
        if isinstance(value, list):
            return self.describe(tuple(value), depth)
        if isinstance(value, Mapping):
            return self.describe(tuple(value.items()), depth)
        if isinstance(value, ModuleType):
            members = () if _is_library(value.__name__) else sorted(self.known.read & vars(value).keys())
            return [_origin(value.__name__), self.describe(tuple(vars(value)[name] for name in members), depth)]
        if isinstance(value, CodeType):
            return self.describe((value.co_code, value.co_names, value.co_consts), depth)
        if isinstance(value, FunctionType):
            return self._describe_function(value, depth)
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__), depth)
        if isinstance(value, partial):
            return self.describe((value.func, value.args, value.keywords), depth)
        if isinstance(value, property | cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func, depth)
        if isinstance(value, type):
            return [self._describe_class(base, depth) for base in value.__mro__]
        return self._describe_instance(value, depth)

    def _describe_class(self, cls: type, depth: int) -> Any:
        if _is_library(cls.__module__):
            return [cls.__qualname__, _origin(cls.__module__)]
        members = [(name, x) for name, x in vars(cls).items() if not name.startswith(("__", "_abc_")) or callable(x)]
        return [cls.__qualname__, _origin(cls.__module__), self.describe(self.known.without_tallies(members), depth)]

    def _describe_function(self, function: FunctionType, depth: int) -> Any:
        module, code = function.__globals__.get("__name__", ""), function.__code__
        variables = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                variables[name] = cell.cell_contents
        parts: list[Any] = [function.__defaults__, function.__kwdefaults__]
        if not _is_library(module):
            instructions = list(_instructions(code))
            self.found.note(instructions)
            named = {x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")} - {"__name__"}
            variables |= {name: function.__globals__[name] for name in sorted(named & function.__globals__.keys())}
            parts += [code, *(_imported_source(x.argval) for x in instructions if x.opname == "IMPORT_NAME")]
        parts += self.known.without_tallies(variables.items())
        return [function.__qualname__, _origin(module), self.describe(tuple(parts), depth)]

    def _describe_instance(self, value: Any, depth: int) -> Any:
        if hasattr(type(value), "__cache_key__"):
            return self.describe((type(value), value.__cache_key__()), depth)
        if inspect.getattr_static(value, "__wrapped__", None):  # by `staticmethod` or `functools.cache`, say
            return self.describe(value.__wrapped__, depth)
        try:  # what pickle would store
            reduce = copyreg.dispatch_table.get(type(value))
            recipe = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # locks, open files and the like have no state that could be compared
            return self.describe((type(value), getattr(value, "__dict__", None)), depth)
        if isinstance(recipe, str):  # a function written in C
            return [recipe, _origin(getattr(value, "__module__", None) or "builtins")]
        arguments, state, *items = (*recipe, None)[1:5]
        if isinstance(state, dict):
            state = self.known.without_tallies(state.items())
        return self.describe((type(value), arguments, state, *(tuple(part) for part in items if part)), depth)
