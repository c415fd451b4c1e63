"""Where batches are made: in the caller, or ahead of it on threads. `processes.py` has the third executor."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from datamodules.core.pace import Pace
from datamodules.core.threads import map_ahead

Work = Callable[[Any], Iterable[Any]]


class Executor:
    """Runs work on tasks, and delivers the results in order. It changes how fast a value comes, never the value."""

    reads_ahead = True
    """Whether the results of a task are all made before the first is asked for."""
    shares_generators = False
    """Whether the work runs while the caller goes on using the same global random generators."""
    same_process = True
    """Whether the work can make its outputs in the caller's pinned memory."""

    def run(self, work: Work, tasks: Iterable[Any]) -> Generator[Any, None, None]:
        """Yields each item of `work(task)` for each task. An exception arrives after the earlier tasks' items."""
        raise NotImplementedError

    def close(self) -> None:
        """Stops whatever the executor keeps running between passes."""


class Inline(Executor):
    """Makes each batch when it is asked for."""

    reads_ahead = False

    def run(self, work: Work, tasks: Iterable[Any]) -> Generator[Any, None, None]:
        for task in tasks:
            yield from work(task)


@dataclass(frozen=True)
class Threads(Executor):
    """Reads ahead on `count` threads, which last for one pass."""

    count: int
    pace: Pace | None = None
    """With this, the caller does the work itself while reading ahead would gain nothing."""
    shares_generators = True

    def run(self, work: Work, tasks: Iterable[Any]) -> Generator[Any, None, None]:
        if self.count == 1 and self.pace is None:
            # A lone thread takes the tasks in order, so it can spare the caller working them out.
            each = (list(work(task)) for task in tasks)
            done = map_ahead(lambda _: next(each, None), repeat(None), 1)
        else:
            done = map_ahead(lambda task: list(work(task)), tasks, self.count, self.pace)
        try:
            for results in done:
                if results is None:
                    return
                results.reverse()
                while results:
                    yield results.pop()  # no reference stays here, so that the memory can be reused at once
        finally:
            done.close()
