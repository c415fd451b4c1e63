import gc
import threading
from contextlib import nullcontext
from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.core.pace import Pace
from datamodules.core.threads import map_ahead


def test_the_garbage_collector_waits_for_no_thread():
    """It may run while `threading` holds the lock that a join needs, and would then wait for ever."""
    started, release, finished = threading.Event(), threading.Event(), []

    def work(task):
        if task:
            started.set()
            release.wait(5)
            finished.append(task)

    before = set(threading.enumerate())
    ring = [map_ahead(work, range(2), 1)]
    ring.append(ring)
    next(ring[0])
    assert started.wait(5)
    (reader,) = set(threading.enumerate()) - before
    del ring
    gc.collect()
    assert not finished
    release.set()
    reader.join(5)
    assert not reader.is_alive()


class Scripted(Pace):
    """Changes its mind as it is told to, whatever the clock says."""

    def __init__(self, decisions):
        self.decisions = cycle(decisions)
        self.note(0)

    def note(self, step_seconds):
        self.reads_ahead = next(self.decisions)


@pytest.mark.parametrize("fails", ["the work", "making the task"])
@given(st.lists(st.booleans(), min_size=1, max_size=12), st.integers(1, 3), st.integers(0, 20), st.integers(0, 25))
def test_results_and_errors_keep_their_order_whoever_does_the_work(fails, decisions, threads, count, bad):
    def check(task):
        if task == bad:
            raise KeyError(task)
        return task

    work, tasks = (check, range(count)) if fails == "the work" else (int, map(check, range(count)))
    results = []
    with pytest.raises(KeyError) if bad < count else nullcontext():
        results.extend(map_ahead(work, tasks, threads, Scripted(decisions)))
    assert results == list(range(min(count, bad)))


@pytest.mark.parametrize("reads_ahead", [False, True])
def test_the_pace_says_whose_thread_does_the_work(reads_ahead):
    workers = set(map_ahead(lambda _: threading.current_thread(), range(8), 2, Scripted([reads_ahead])))
    assert {worker is threading.current_thread() for worker in workers} == {not reads_ahead}
