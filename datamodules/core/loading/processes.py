"""An executor on worker processes, for work that holds the interpreter's lock. It is built on torch's own workers."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from datamodules.core.loading.executors import Executor, Inline, Work
from datamodules.core.loading.parcels import Packer, Parcel, unpack
from datamodules.core.loading.schedule import Task
from datamodules.core.threads import may_join_threads

TASKS_AHEAD = 2  # for each worker


class Processes(Executor):
    """Reads ahead in `count` processes, which start with the first pass and stay for the next.

    A pass that is left early stops them too, unless `keep_alive` says that someone will call `close`.
    """

    same_process = False

    def __init__(self, count: int, start_method: str | None = None) -> None:
        self.count, self.start_method = count, start_method
        self.keep_alive = False
        self._work: Work | None = None
        self._tasks = _Tasks()
        self._workers: DataLoader[Parcel] | None = None
        self._busy = False
        self._recent: deque[Parcel] = deque(maxlen=count * (TASKS_AHEAD + 2))  # keeps the workers' blocks mapped

    def run(self, work: Work, tasks: Iterable[Task]) -> Generator[Any, None, None]:
        if self._busy:  # a look at the data in the middle of another pass
            yield from Inline().run(work, tasks)
            return
        self._busy, keep = True, False
        try:
            for parcel in self._start(work, tasks):
                self._recent.append(parcel)
                yield from unpack(parcel)
            keep = True
        except GeneratorExit:
            keep = self.keep_alive
            raise
        finally:
            self._busy, self._tasks.tasks = False, ()
            if not keep:
                self.close()

    def _start(self, work: Work, tasks: Iterable[Task]) -> Iterator[Parcel]:
        if self._workers is None or work != self._work:
            self.close()
            self._work = work
            self._workers = DataLoader(
                _Worker(work),
                batch_size=None,
                sampler=self._tasks,
                num_workers=self.count,
                collate_fn=_as_it_is,
                prefetch_factor=TASKS_AHEAD,
                persistent_workers=True,
                multiprocessing_context=self.start_method,
                generator=torch.Generator(),  # or torch would draw the workers' seeds from the global one
            )
        self._tasks.tasks = tasks
        return iter(self._workers)

    def close(self) -> None:
        """Stops the workers now. Torch would wait until nothing, not even a traceback, refers to them."""
        running: Any = None if self._workers is None else self._workers._iterator
        self._workers = self._work = None
        self._recent.clear()
        if running is not None:
            running._shutdown_workers()
            for queue in running._index_queues:  # that of an idle worker starts its thread only to say stop
                if queue._thread is not None and may_join_threads():
                    queue._thread.join(timeout=5)

    def __reduce__(self) -> tuple[type, tuple[int, str | None]]:
        return Processes, (self.count, self.start_method)


class _Tasks:
    """The sampler of the workers' `DataLoader`. It is given new tasks for each pass."""

    tasks: Iterable[Task] = ()

    def __iter__(self) -> Iterator[Task]:
        yield from self.tasks


class _Worker(Dataset[Parcel]):
    def __init__(self, work: Work) -> None:
        self.work = work
        # A block is free again once the tasks ahead, the one that is being unpacked and a spare have come after it.
        self.packer = Packer(blocks=TASKS_AHEAD + 2)

    def __getitem__(self, task: Task) -> Parcel:
        return self.packer.pack(list(self.work(task)))


def _as_it_is(parcel: Any) -> Any:
    return parcel
