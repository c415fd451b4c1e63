"""An ordered, bounded map over threads."""

import gc
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

MAX_AUTOMATIC_THREADS = 8
NAME = "datamodules-reader"

Task = TypeVar("Task")
Result = TypeVar("Result")


class _Collector:
    """Knows on which thread the garbage collector is running."""

    thread: int | None = None

    def __call__(self, phase: str, info: dict[str, int], own_thread: Callable[[], int] = threading.get_ident) -> None:
        self.thread = own_thread() if phase == "start" else None  # an argument, since globals go at exit


_collector = _Collector()
gc.callbacks.append(_collector)


def may_join_threads() -> bool:
    """Whether it is safe to wait for a thread to end.

    The garbage collector can close an abandoned pass on any thread and at any moment: on one of that pass's own
    threads, or while `threading` holds the lock that a join needs.
    """
    return _collector.thread != threading.get_ident() and not threading.current_thread().name.startswith(NAME)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def automatic_threads(local_ranks: int) -> int:
    """This rank's share of the machine's cores."""
    return max(1, min(MAX_AUTOMATIC_THREADS, cores() // local_ranks))


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _work_alone(openmp: ThreadpoolController) -> None:
    """Keeps torch from starting a team of threads under this one.

    OpenMP's limit belongs to the calling thread, whereas `torch.set_num_threads` also changes the
    process's default.
    """
    torch.get_num_threads()  # torch sets its own limit on a thread's first call, so that goes first
    openmp.limit(limits=1)
    with suppress(AttributeError, OSError):  # on Linux, waking this thread then never preempts the training thread
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def one_core() -> Iterator[None]:
    """Within this, torch starts no team of threads under the caller. A team would spin on the readers' cores."""
    libraries = _openmp().lib_controllers
    torch.get_num_threads()
    limits = [library.get_num_threads() for library in libraries]
    for library in libraries:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, limit in zip(libraries, limits, strict=True):
            library.set_num_threads(limit)


def map_ahead(work: Callable[[Task], Result], tasks: Iterable[Task], threads: int) -> Generator[Result, None, None]:
    """Yields `work(task)` in order, at most `threads + 1` tasks ahead of the consumer.

    An exception arrives in its turn, with its own traceback. However the generator ends, its threads do.
    """
    if not threads:
        yield from map(work, tasks)
        return
    tasks = iter(tasks)
    pool = ThreadPoolExecutor(threads, NAME, _work_alone, (_openmp(),))
    try:
        ahead = deque(pool.submit(work, task) for task in islice(tasks, threads + 1))
        while ahead:
            done = [ahead.popleft().result()]
            ahead.extend(pool.submit(work, task) for task in islice(tasks, 1))
            yield done.pop()  # no reference stays here, so the consumer alone decides when it is freed
    finally:
        pool.shutdown(wait=may_join_threads(), cancel_futures=True)
