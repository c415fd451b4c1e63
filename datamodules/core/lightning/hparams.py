"""Constructor arguments in a form that a checkpoint can hold and load with `weights_only=True`."""

import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

from datamodules.core.context import Context
from datamodules.core.source import Batch

MOST_STORED_VALUES = 10_000
TOO_MANY_VALUES = "<too many values to store>"


def constructor_arguments(module: object) -> dict[str, Any]:
    """The arguments of the constructors that are now building `module`. Those of a subclass come out on top."""
    arguments: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            names, _, others, values = inspect.getargvalues(frame)
            if names and values.get(names[0]) is module:
                arguments |= {name: values[name] for name in names[1:] if name in values}
                arguments |= values.get(others or "", {})
        frame = frame.f_back
    return arguments


@cache
def built_in_arguments(kind: type) -> frozenset[str]:
    """The names that this library's constructors of `kind` take. Those that a user's subclass adds are left out."""
    ours = [parent for parent in kind.__mro__ if parent.__module__.startswith("datamodules.")]
    parameters = [each for parent in ours for each in inspect.signature(parent).parameters.values()]
    return frozenset(each.name for each in parameters if each.kind is not each.VAR_KEYWORD)


def one_value_a_row(name: str, values: Any) -> Any:
    """Checks an argument that may be too long for a checkpoint, which then holds a mark in its place."""
    if isinstance(values, str) and values == TOO_MANY_VALUES:
        raise ValueError(f"The checkpoint does not hold {name}, which has one value a row. Pass {name}= again.")
    return values


def storable(values: Any) -> Any:
    """An argument with one value a row, or a mark in its place if there are many."""
    return TOO_MANY_VALUES if not isinstance(values, str | None) and len(values) > MOST_STORED_VALUES else values


def plain(value: Any) -> Any:
    """`value` as numbers, strings, lists and dicts. Any other object leaves only its name."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):  # Hydra's lists too
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if hasattr(value, "__qualname__") and not hasattr(value, "__self__"):
        return f"{value.__module__}:{value.__qualname__}"
    return getattr(value, "name_or_path", "") or f"<{type(value).__name__} object>"


def imported_function(name: str) -> Any:
    """The function that `plain` gave this name, or None. A checkpoint never makes us import anything."""
    module, _, path = name.partition(":")
    try:
        return reduce(getattr, path.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        return None


@dataclass(frozen=True)
class NamedHook:
    """A transform that a checkpoint knows by name."""

    name: str

    def __call__(self, batch: Batch, context: Context) -> Batch:
        if (hook := imported_function(self.name)) is None:
            raise ValueError(
                f"The transform {self.name} is not a function of an imported module, so it cannot be "
                "restored. Import its module, or pass transform= (None for none) to load_from_checkpoint."
            )
        return hook(batch, context)
