"""Lets the command import the user's classes from the current folder, whatever their modules are called.

Many projects have a `train.py` or a `transforms.py`, and the command has packages of the same names. One run can need
both, as when the user's model imports from their `transforms` and the config names `transforms.ColorJitter`. So each
name becomes the project's module, which also offers our submodules, and those of our names that it lacks.
"""

import os
import sys
from collections.abc import Sequence
from functools import cache
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

OUR_ROOT = Path(__file__).resolve().parents[1]
SHARED_NAMES = ("train", "transforms")


def make_project_importable() -> None:
    """Puts the current folder last on the import path, where it shadows nothing, and shares our two names with it."""
    folder = str(Path.cwd())
    folders = [folder, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    folders = [str(Path(entry).resolve()) for entry in folders if Path(entry).resolve() != OUR_ROOT]
    if folder not in sys.path:
        sys.path.append(folder)
    if any(isinstance(finder, _SharedNames) for finder in sys.meta_path):
        return
    theirs = {name: spec for name in SHARED_NAMES if (spec := PathFinder.find_spec(name, folders))}
    # A folder with no __init__.py that is called train nearly always holds data.
    theirs = {name: spec for name, spec in theirs.items() if spec.origin or name != "train" or _has_code(spec)}
    if theirs:
        sys.meta_path.insert(0, _SharedNames(theirs))
        for name in theirs:
            if sys.modules.pop(name, None):
                __import__(name)


def _has_code(spec: ModuleSpec) -> bool:
    return any(any(Path(folder).glob("*.py")) for folder in spec.submodule_search_locations or ())


class _SharedNames(MetaPathFinder, Loader):
    """Imports `train` and `transforms` as the project's modules, joined with our packages."""

    def __init__(self, theirs: dict[str, ModuleSpec]) -> None:
        self.theirs = theirs
        self.folders = {name: list(spec.submodule_search_locations or ()) for name, spec in theirs.items()}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.theirs:
            return None
        spec = ModuleSpec(name, self, origin=self.theirs[name].origin, is_package=True)
        spec.has_location = spec.origin is not None
        ours, theirs = [str(OUR_ROOT / name)], self.folders[name]
        # The command cannot run without its own submodules of `train`, so there ours come first.
        spec.submodule_search_locations = ours + theirs if name == "train" else theirs + ours
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _JoinedModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        spec = self.theirs[name]
        if spec.origin is None:
            return
        _waiting[name] = spec
        # The command itself imports `train`, and a train.py often starts training when it runs. So that file waits
        # until one of its names is asked for.
        if name != "train" or self.folders[name]:
            _run_their_code(module)


_waiting: dict[str, ModuleSpec] = {}
"""The project's modules whose code has not run yet."""


def _run_their_code(module: ModuleType) -> None:
    spec: Any = _waiting.pop(module.__name__)
    exec(spec.loader.get_code(spec.name), vars(module))


class _JoinedModule(ModuleType):
    """The project's module. A name that it lacks is looked up in our package."""

    def __getattr__(self, name: str) -> Any:
        package = self.__name__
        special = name.startswith("__")
        if package in _waiting and (name == "__all__" or not (special or _is_only_ours(package, name))):
            _run_their_code(self)
            return getattr(self, name)
        if f"{package}.{name}" in sys.modules:
            return sys.modules[f"{package}.{name}"]
        if not special and hasattr(_our_package(package), name):
            return getattr(_our_package(package), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """Python stores an imported submodule on its package. Ours must not replace one of the project's names."""
        is_submodule = isinstance(value, ModuleType) and value.__name__ == f"{self.__name__}.{name}"
        if not (is_submodule and Path(value.__file__ or "").is_relative_to(OUR_ROOT / self.__name__)):
            super().__setattr__(name, value)


def _is_only_ours(package: str, name: str) -> bool:
    """Whether one of our loaded submodules defines `name`, and the project's waiting file does not mention it.

    jsonargparse asks `train` for each reference model by name, in search of a shorter path. That must run nothing.
    """
    submodules = [module for key, module in list(sys.modules.items()) if key.startswith(f"{package}.")]
    if not any(getattr(vars(module).get(name), "__module__", None) == module.__name__ for module in submodules):
        return False
    return name.encode() not in Path(str(_waiting[package].origin)).read_bytes()


@cache
def _our_package(name: str) -> ModuleType:
    spec: Any = spec_from_file_location(name, OUR_ROOT / name / "__init__.py")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
