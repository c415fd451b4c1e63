import gc
import threading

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
    cycle = [map_ahead(work, range(2), 1)]
    cycle.append(cycle)
    next(cycle[0])
    assert started.wait(5)
    (reader,) = set(threading.enumerate()) - before
    del cycle
    gc.collect()
    assert not finished
    release.set()
    reader.join(5)
    assert not reader.is_alive()
