"""Task numbers that stay distinct when datasets are read together."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from datamodules.core.errors import DataError, listed, whole

SHOWN_TASKS = 10


def check_tasks(tasks: Any) -> list[int | str] | None:
    """Checks a `tasks` argument, which is a number or a name, a list of them, or None."""
    if tasks is None:
        return None
    if not (chosen := listed(tasks)):
        raise ValueError(f"tasks must name at least one task, not {tasks!r}.")
    return [task if isinstance(task, str) else whole("a task", task, 0) for task in chosen]


def number_tasks(own: Mapping[str, int | None], known: Mapping[str, int] | None = None) -> dict[str, int]:
    """A different number for each task, given the `own` number that its dataset has for it.

    A task keeps the number that is `known` from a checkpoint, or else its own if no earlier task has that.
    The rest are numbered after those, in order.
    """
    numbers = dict(known or {})
    taken = set(numbers.values())
    for task, number in own.items():
        if task not in numbers and number is not None and number not in taken:
            numbers[task] = number
            taken.add(number)
    rest = [task for task in own if task not in numbers]
    return numbers | {task: number for number, task in enumerate(rest, max(taken, default=-1) + 1)}


def has_task(where: object, wanted: Collection[int | str], names: Sequence[str], numbers: Sequence[int]) -> np.ndarray:
    """For each pair of a name and a number, whether either is `wanted`. A wanted task that is absent is an error."""
    present = sorted(set(zip(numbers, names, strict=True)))
    known = {label for task in present for label in task}
    if missing := [task for task in wanted if task not in known]:
        shown = ", ".join(f"{number} ({name})" for number, name in present[:SHOWN_TASKS])
        more = f", and {len(present) - SHOWN_TASKS:,} more" if len(present) > SHOWN_TASKS else ""
        raise DataError(f"{where}: has no task {missing[0]!r}. There are: {shown}{more}.")
    labels = set(wanted)
    return np.array([name in labels or number in labels for name, number in zip(names, numbers, strict=True)], bool)
