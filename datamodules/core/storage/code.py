"""A digest of the user's code and of the values that it works with, so that an edit finds no stale cache entry."""

import copyreg
import dis
import inspect
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

from datamodules.core.storage.digests import digest
from datamodules.core.storage.modules import all_instructions, imported_sources, is_library, origin

MAX_DEPTH = 60


@dataclass
class IfRead:
    """Within a `__cache_key__()`, attributes that count only if the user's code reads one of that name."""

    values: dict[str, Any]


def code_digest(*things: Any) -> str:
    """A digest of classes, functions and values that is the same in every process until one of them changes.

    The user's classes and functions count by their code, defaults, closure values and the globals that they read, and
    by the source of their modules. Those of installed packages count by name, version and module source. Any other
    object counts by its class and its state, or by what its `__cache_key__()` returns. If the code looks at the
    environment, so do the variables that it names.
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

    @property
    def reads_environment(self) -> bool:
        return "environ" in self.read or "getenv" in self.read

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
        if isinstance(value, str) and self.known.reads_environment and value.isidentifier() and value in os.environ:
            return [value, os.environ[value]]
        if value is None or isinstance(value, bool | int | float | str | np.ndarray | torch.Tensor):
            return value
        if isinstance(value, bytes | bytearray):
            return xxhash.xxh3_128_hexdigest(value)
        if isinstance(value, PurePath | Enum | np.generic | np.dtype):
            return repr(value)
        if isinstance(value, set | frozenset):
            return sorted(digest(self._describe_apart(item, depth)) for item in value)
        if type(value) is tuple:  # equal tuples may or may not be one object
            return [self.describe(item, depth) for item in value]
        if isinstance(value, tuple):
            return self.describe((type(value), *value), depth)
        if id(value) in self._seen:
            return {"same as": self._seen[id(value)][0]}
        self._seen[id(value)] = len(self._seen), value
        return self._describe_object(value, depth + 1) if depth < MAX_DEPTH else type(value).__qualname__

    def _describe_apart(self, value: Any, depth: int) -> Any:
        """For the items of a set, whose order must not matter."""
        if isinstance(value, str | int):
            return self.describe(value, depth)
        seen, self._seen = self._seen, dict(self._seen)
        description = self.describe(value, depth + 1)
        self._seen = seen
        return description

    def _describe_object(self, value: Any, depth: int) -> Any:
        if type(value) is list:
            return self.describe(tuple(value), depth)
        if type(value) is dict or isinstance(value, MappingProxyType):
            return self.describe(tuple(value.items()), depth)
        if value is os.environ:  # its variables count where they are named
            return "environment"
        if isinstance(value, IfRead):
            return self.describe(tuple(item for item in value.values.items() if item[0] in self.known.read), depth)
        if isinstance(value, ModuleType):
            members = () if is_library(value.__name__) else sorted(self.known.read & vars(value).keys())
            return [origin(value.__name__), self.describe(tuple(vars(value)[name] for name in members), depth)]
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
        if is_library(cls.__module__):
            return [cls.__qualname__, origin(cls.__module__)]
        members = [(name, x) for name, x in vars(cls).items() if not name.startswith(("__", "_abc_")) or callable(x)]
        return [cls.__qualname__, origin(cls.__module__), self.describe(self.known.without_tallies(members), depth)]

    def _describe_function(self, function: FunctionType, depth: int) -> Any:
        module, code = function.__globals__.get("__name__", ""), function.__code__
        variables = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                variables[name] = cell.cell_contents
        parts: list[Any] = [function.__defaults__, function.__kwdefaults__]
        if not is_library(module):
            instructions = list(all_instructions(code))
            self.found.note(instructions)
            named = {x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")} - {"__name__"}
            variables |= {name: function.__globals__[name] for name in sorted(named & function.__globals__.keys())}
            parts += [code, imported_sources(code, function.__globals__.get("__package__") or "")]
        parts += self.known.without_tallies(variables.items())
        return [function.__qualname__, origin(module), self.describe(tuple(parts), depth)]

    def _describe_instance(self, value: Any, depth: int) -> Any:
        if hasattr(type(value), "__cache_key__"):
            return self.describe((type(value), value.__cache_key__()), depth)
        if inspect.getattr_static(value, "__wrapped__", None):  # by `staticmethod` or `functools.cache`, say
            return self.describe(value.__wrapped__, depth)
        try:  # what pickle would store
            reduce = copyreg.dispatch_table.get(type(value))
            recipe = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # locks, open files and the like have no state that could be compared
            entries = tuple(value.items()) if isinstance(value, Mapping) else ()
            return self.describe((type(value), getattr(value, "__dict__", None), entries), depth)
        if isinstance(recipe, str):  # a function written in C
            return [recipe, origin(getattr(value, "__module__", None) or "builtins")]
        arguments, state, *items = (*recipe, None)[1:5]
        if isinstance(state, dict):
            state = self.known.without_tallies(state.items())
        return self.describe((type(value), arguments, state, *(tuple(part) for part in items if part)), depth)
