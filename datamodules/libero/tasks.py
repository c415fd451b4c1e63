"""The `task_id` of each demo. LIBERO numbers the tasks of each suite from 0, so two suites' numbers clash."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from datamodules.episodes.episode import Episode
from datamodules.episodes.formats.libero.common import task_numbers
from datamodules.episodes.tasks import number_tasks


def task_ids(
    demos: Sequence[Episode], splits: Sequence[str], known: Mapping[str, int] | None
) -> tuple[list[int], dict[str, int]]:
    """The number of each demo's task, and the numbers by name, which a checkpoint makes `known` later.

    A task keeps its own number unless a task of an earlier suite has that. The rest are numbered after all those,
    suite by suite, and then the tasks that have no number, by name. `splits` are the demos' given splits.
    """
    names = [demo.details["listed_task"] or demo.details["task_name"] for demo in demos]
    own = [next(iter(demo.task_numbers.values()), None) for demo in demos]
    same = _same_tasks(names, own, splits)
    names = [same.get(name, name) for name in names]
    numbered = {
        (Path(demo.file).parent, number, name)
        for demo, number, name in zip(demos, own, names, strict=True)
        if number is not None
    }
    in_order: dict[str, int | None] = {name: number for _, number, name in sorted(numbered)}
    numbers = number_tasks(in_order | dict.fromkeys(sorted(set(names) - in_order.keys())), known)
    return [numbers[name] for name in names], numbers


def _same_tasks(names: Sequence[str], own: Sequence[int | None], splits: Sequence[str]) -> dict[str, str]:
    """Other names of one task. Given splits such as `train/task_3` and `val/task_3` are not two suites."""
    claims = defaultdict(set)
    for name, number, split in zip(names, own, splits, strict=True):
        if number is not None:
            claims[number].add((name, split))
    same: dict[str, str] = {}
    for claim in claims.values():
        tasks = {name for name, _ in claim}
        listed = tasks & task_numbers().keys()
        if len(claim) == len({split for _, split in claim}) and len(listed) <= 1:
            same |= dict.fromkeys(tasks, min(listed or tasks))
    return same
