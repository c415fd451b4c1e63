"""An ordered, bounded map over threads."""

import ctypes
import gc
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import islice
from time import perf_counter
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from datamodules.core.pace import Pace

MAX_AUTOMATIC_THREADS = 8
NAME = "datamodules-reader"

Task = TypeVar("Task")
Result = TypeVar("Result")


# The phase that the garbage collector reported last is at the end. The callback must not be written in Python. That
# would let other threads in during a collection, which in some releases of Python 3.11 breaks `np.load` on threads.
_collector_phases = OrderedDict.fromkeys(["start", "stop"])
gc.callbacks.append(_collector_phases.move_to_end)  # type: ignore[arg-type]


def may_join_threads() -> bool:
    """Whether it is safe to wait for a thread to end.

    The garbage collector can close an abandoned pass on any thread and at any moment: on one of that pass's own
    threads, or while `threading` holds the lock that a join needs.
    """
    is_collecting = next(iter(_collector_phases)) == "stop"
    return not is_collecting and not threading.current_thread().name.startswith(NAME)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def automatic_threads(local_ranks: int) -> int:
    """This rank's share of the machine's cores."""
    return max(1, min(MAX_AUTOMATIC_THREADS, cores() // local_ranks))


@cache
def _openmp() -> list[ctypes.PyDLL]:
    """The OpenMP libraries that are loaded. Calls through `PyDLL` keep the interpreter's lock, and so are quick."""
    return [ctypes.PyDLL(found["filepath"]) for found in ThreadpoolController().select(user_api="openmp").info()]


def _work_alone(openmp: list[ctypes.PyDLL]) -> None:
    """Keeps torch from starting a team of threads under this one.

    OpenMP's limit belongs to the calling thread, whereas `torch.set_num_threads` also changes the
    process's default.
    """
    torch.get_num_threads()  # torch sets its own limit on a thread's first call, so that goes first
    for library in openmp:
        library.omp_set_num_threads(1)
    with suppress(AttributeError, OSError):  # on Linux, waking this thread then never preempts the training thread
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def on_one_core(work: Callable[..., Result], *arguments: object) -> Result:
    """Calls `work` with no team of torch's threads under the caller. A team would spin on the readers' cores."""
    torch.get_num_threads()
    limits = [(library, library.omp_get_max_threads()) for library in _openmp()]
    for library, _ in limits:
        library.omp_set_num_threads(1)
    try:
        return work(*arguments)
    finally:
        for library, limit in limits:
            library.omp_set_num_threads(limit)


def map_ahead(
    work: Callable[[Task], Result], tasks: Iterable[Task], threads: int, pace: Pace | None = None
) -> Generator[Result, None, None]:
    """Yields `work(task)` in order, at most `threads + 1` tasks ahead of the consumer.

    An exception, from `work` or from `tasks`, arrives in its turn, with its own traceback. However the generator ends,
    its threads do. With a `pace`, the consumer does the tasks itself for as long as that is quicker.
    """
    if not threads:
        yield from map(work, tasks)
        return

    def read_ahead() -> None:
        if pace is not None and not pace.reads_ahead:
            return
        try:
            for task in islice(tasks, threads + 1 - len(ahead)):
                ahead.append(pool.submit(work, task))
        except Exception as error:  # it waits behind the results before it
            ahead.append(Future())
            ahead[-1].set_exception(error)

    # A thread is never in inference mode, and the kind of a result's tensors must not depend on the pace.
    work_here = torch.inference_mode(False)(work) if torch.is_inference_mode_enabled() else work
    tasks = iter(tasks)
    pool = ThreadPoolExecutor(threads, NAME, _work_alone, (_openmp(),))  # it starts a thread only for a task
    ahead: deque[Future[Result]] = deque()
    try:
        asked = perf_counter()
        read_ahead()
        while ahead or (following := list(islice(tasks, 1))):
            done = [ahead.popleft().result() if ahead else work_here(following.pop())]
            read_ahead()
            yield done.pop()  # no reference stays here, so the consumer alone decides when it is freed
            if pace is not None:
                previous, asked = asked, perf_counter()
                pace.note(asked - previous)
    finally:
        pool.shutdown(wait=may_join_threads(), cancel_futures=True)
