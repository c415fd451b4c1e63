"""Which modules are the user's own, and what changes when a module is edited or installed anew."""

import dis
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType

import xxhash

from datamodules.core.storage.digests import stamp

_LIBRARY_FOLDERS = (f"{Path(__file__).parents[2]}{os.sep}", f"{Path(inspect.__file__).parent}{os.sep}")
"""Ours and Python's."""


def file_digest(file: str | None) -> str:
    """A digest of a source file. Empty if there is none, as in a notebook."""
    with suppress(OSError):
        return _content_digest(file, *stamp(file)) if file else ""
    return ""


def package_digests(file: str) -> list[str]:
    """A digest of each source file in or below the folder of `file`."""
    return [file_digest(str(source)) for source in sorted(Path(file).parent.rglob("*.py"))]


@lru_cache(1024)
def _content_digest(file: str, *version: int) -> str:
    return xxhash.xxh3_128_hexdigest(Path(file).read_bytes())


def _is_installed(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or f"site-packages{os.sep}" in file or f"dist-packages{os.sep}" in file


def _file_of(module_name: str) -> str | None:
    return getattr(sys.modules.get(module_name), "__file__", None)


def is_library(module_name: str) -> bool:
    """Whether a module is Python's, ours or an installed package's, and so not edited by the user."""
    if (file := _file_of(module_name)) is None:
        return module_name.partition(".")[0] in sys.stdlib_module_names
    return module_name != "__main__" and _is_installed(file)


def origin(module_name: str) -> list[str]:
    """What changes when a module does."""
    source = file_digest(file := _file_of(module_name))
    if not is_library(module_name):
        return [source]  # without its name, which for a script differs in a spawned process
    package = module_name.partition(".")[0]
    version = str(getattr(sys.modules.get(package), "__version__", ""))
    is_ours_or_pythons = package == "datamodules" or package in sys.stdlib_module_names
    return [module_name, source, version, "" if is_ours_or_pythons else _installed_at(file)]


def _installed_at(file: str | None) -> str:
    """People install a package of their own again after an edit, under the same version."""
    with suppress(OSError):
        return str(stamp(file)[1]) if file else ""
    return ""


def all_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the code, and of the functions and classes that it defines."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from all_instructions(inner)


def imported_sources(code: CodeType, package: str) -> dict[str, str]:
    """A digest of each module that some code imports, and of each that the user's among those import in turn.

    An import inside a function may not have run yet, so this reads the files and runs none of them.
    """
    sources: dict[str, str] = {}
    waiting = list(_imported_names(code, package))
    while waiting:
        name = waiting.pop()
        if name in sources or (spec := _find_without_importing(name)) is None or not spec.has_location:
            continue
        file = str(spec.origin)
        if not _is_installed(file):
            sources[name] = file_digest(file)
            within = name if spec.submodule_search_locations else name.rpartition(".")[0]
            with suppress(OSError, SyntaxError, ValueError):  # such as a module that is written in C
                waiting += _imported_names(compile(Path(file).read_bytes(), file, "exec"), within)
        elif "." not in name and name not in sys.stdlib_module_names:
            sources[name] = _installed_at(file)
    return sources


def _imported_names(code: CodeType, package: str) -> Iterator[str]:
    """The full name of all that may be a module, with the packages above it."""
    instructions = [x for x in all_instructions(code) if x.opname != "EXTENDED_ARG"]
    for level, members, statement in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if statement.opname == "IMPORT_NAME":
            with suppress(ImportError):
                parts = resolve_name("." * level.argval + statement.argval, package).split(".")
                yield from (".".join(parts[: depth + 1]) for depth in range(len(parts)))
                yield from (".".join([*parts, member]) for member in members.argval or ())


def _find_without_importing(name: str) -> ModuleSpec | None:
    parent, _, last = name.rpartition(".")
    with suppress(ImportError, ValueError):
        if not parent:
            return find_spec(name)
        if (above := _find_without_importing(parent)) is not None and above.submodule_search_locations:
            return PathFinder.find_spec(last, list(above.submodule_search_locations))
    return None
