"""Finds the demos of the chosen benchmark and tasks, in either format."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from datamodules.core.errors import DataError, Problems
from datamodules.core.storage.paths import Input, search
from datamodules.libero import folders, hdf5
from datamodules.libero.demo import Demo


def _is_hdf5(path: Path) -> bool:
    return path.suffix.lower() in hdf5.SUFFIXES and not path.is_dir()


def find_demos(path: Path, benchmark: str) -> list[Path]:
    """Demo folders and HDF5 files. Of the suites that lie below `path`, only `benchmark` counts."""
    if path.is_file():
        return [path]
    chosen, others = [], set()
    for found in search(path.resolve(), lambda item: folders.is_demo(item) or _is_hdf5(item)):
        suite = found.parent if _is_hdf5(found) else found.parent.parent
        named = not _is_hdf5(found) or suite.name.startswith("libero_")
        if named and path.resolve() in suite.parents and suite.name != benchmark:
            others.add(suite.name)
        else:
            chosen.append(found)
    if not chosen:
        hint = f" Pass benchmark= one of: {', '.join(sorted(others))}." if others else ""
        raise DataError(f"{path}: holds no {benchmark}/task_<n>/demo_<n> folder and no HDF5 file of that suite.{hint}")
    return chosen


def _tasks_of(inputs: Sequence[Input], problems: Problems) -> dict[int, tuple[str, int]]:
    """The task of each readable input. Tasks that LIBERO does not list are numbered after the others."""
    found: dict[int, tuple[str, int | None]] = {}
    for origin, item in enumerate(inputs):
        with problems.collect():
            found[origin] = (folders if item.path.is_dir() else hdf5).task_of(item.path)
    first = max((number for _, number in found.values() if number is not None), default=-1) + 1
    unlisted = sorted({name for name, number in found.values() if number is None})
    return {origin: (name, first + unlisted.index(name) if n is None else n) for origin, (name, n) in found.items()}


def read_demos(
    inputs: Sequence[Input], tasks: Sequence[int | str] | None, max_demos: int | None
) -> list[tuple[int, Demo]]:
    """Each chosen demo, after the number of its input."""
    demos: list[tuple[int, Demo]] = []
    taken: Counter[tuple[str, str | None]] = Counter()
    with Problems() as problems:
        found = _tasks_of(inputs, problems)
        for wanted in tasks or ():
            if not any(wanted in task for task in found.values()):
                present = ", ".join(f"{number} ({name})" for name, number in sorted(set(found.values()))[:10])
                problems.add(f"{inputs[0].path.parent}: has no task {wanted!r}. There are: {present}.")
        for origin, task in found.items():
            path, split = inputs[origin]
            taken[task[0], split] += 1
            if tasks is not None and not any(wanted in task for wanted in tasks):
                continue
            with problems.collect():
                if not path.is_dir():
                    demos += [(origin, demo) for demo in hdf5.read_demos(path, task, max_demos)]
                elif max_demos is None or taken[task[0], split] <= max_demos:
                    demos.append((origin, folders.read_demo(path)))
    return demos
