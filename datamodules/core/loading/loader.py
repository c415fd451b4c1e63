"""Delivers a split's batches in order, reading ahead on threads.

This is not a `DataLoader`, on purpose: under DDP Lightning rebuilds those around its own sampler, which
repeats evaluation rows and shards a second time. It leaves any other iterable alone.
"""

import copy
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from datamodules.core.context import CPU
from datamodules.core.errors import DataError
from datamodules.core.lightning.placement import Placement
from datamodules.core.lightning.resume import position_from_state, position_state
from datamodules.core.loading.batches import BatchMaker, Part, move, pin
from datamodules.core.loading.schedule import START, Position, Schedule
from datamodules.core.source import Batch
from datamodules.core.threads import automatic_threads, map_ahead
from datamodules.tensors import buffers

if TYPE_CHECKING:
    from datamodules.core.lightning.module import DataModule

THREAD_TASK_DIVISOR = 4  # a thread holds all the batches of its task at once, so its tasks are smaller


class Loader:
    """An iterable of finished batches for val, test or predict, in source order."""

    def __init__(self, module: "DataModule", split: str) -> None:
        self.module, self.split, self.batch_size = module, split, module.batch_size
        self._overrides: dict[str, Any] = {}

    def to(self, device: torch.device | str) -> Self:
        """A loader whose batches arrive on `device`. For loops without a Trainer."""
        return self._with(device=torch.device(device))

    def shard(self, rank: int, world: int) -> Self:
        """A loader for one of `world` ranks, where neither a Trainer nor `torch.distributed` can tell."""
        if not 0 <= rank < world:
            raise ValueError(f"rank must be at least 0 and below world={world}, not {rank}.")
        return self._with(rank=rank, world=world)

    def _with(self, **overrides: Any) -> Self:
        loader = copy.copy(self)
        loader._overrides = self._overrides | overrides
        return loader

    def _placement(self) -> Placement:
        """Found anew each time, because a loader can be made before the ranks start."""
        return replace(Placement.of(self.module.running_trainer), **self._overrides)

    def schedule(self) -> Schedule:
        place = self._placement()
        return Schedule(self.module.assignment.rows(self.split), self.batch_size, place.rank, place.world)

    def __len__(self) -> int:
        return self.schedule().steps()

    def __iter__(self) -> Iterator[Batch]:
        batches = self._pass()  # a generator, so the `iter()` that Lightning probes with starts nothing
        self.module.open_passes.add(batches)
        return batches

    def _pass(self) -> Generator[Batch, None, None]:
        yield from self._deliver(self.schedule(), START)

    def _deliver(self, schedule: Schedule, position: Position) -> Generator[Batch, None, None]:
        module, source, place = self.module, self.module.source, self._placement()
        device = place.device or CPU
        late = module.transform_on == "device" or (module.transform_on == "auto" and device != CPU)
        threads = module.num_workers
        if threads is None:
            cheap_reads = source.cheap_reads and (late or module.transform is None)
            threads = 0 if cheap_reads else automatic_threads(place.local_ranks)
        maker = BatchMaker(source, module.transform, self.split, position.epoch, module.seed)
        make = maker.compact if late else maker.finished

        def work(steps: list[np.ndarray]) -> Iterable[Part]:
            if device.type != "cuda":
                return list(make(steps)) if threads else make(steps)
            with torch.cuda.device(device), buffers.pinned():
                return [(pin(batch), context) for batch, context in make(steps)]

        rows_at_once = source.rows_at_once[0] // (THREAD_TASK_DIVISOR if threads else 1)
        tasks = schedule.batches(position, max(1, rows_at_once // self.batch_size))
        with closing(map_ahead(work, tasks, threads)) as done:
            for batch, context in chain.from_iterable(done):
                if late:
                    yield maker.finished_on(device, batch, context)
                else:  # a Trainer moves the batch itself
                    yield move(batch, device) if "device" in self._overrides else batch


class TrainLoader(Loader):
    """The training batches. Each new pass is the next epoch, or the rest of a restored one.

    Under a Trainer, the Trainer names the epoch and `ResumeCallback` counts the steps. A pass then
    changes nothing, so a callback may look at a batch without disturbing the run.
    """

    batch_sampler = None  # Lightning reads this from any loader that has a `sampler`

    @property
    def sampler(self) -> Self:
        """Lightning calls `set_epoch` on whatever this is."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass `epoch`."""
        self.module.cursor.set_epoch(epoch)
        if self.module.running_trainer is not None:
            self.module.cursor.begin(self.schedule())

    def schedule(self) -> Schedule:
        module = self.module
        schedule = replace(
            super().schedule(),
            training=True,
            seed=module.seed,
            drop_last=module.drop_last,
            lengths=module.source.lengths,
        )
        if 0 < len(schedule.rows) < (schedule.global_size if module.drop_last else schedule.world):
            raise DataError(
                f"{module.cache.owner}: {len(schedule.rows):,} training row(s) cannot fill one step on "
                f"{schedule.world} rank(s) with batch_size={self.batch_size} and drop_last={module.drop_last}."
            )
        return schedule

    def _pass(self) -> Generator[Batch, None, None]:
        schedule, trainer, cursor = self.schedule(), self.module.running_trainer, self.module.cursor
        if trainer is not None:
            overfit = trainer.overfit_batches > 0  # type: ignore[attr-defined]
            yield from self._deliver(schedule, cursor.start._replace(epoch=0) if overfit else cursor.start)
            return
        lap = cursor.begin(schedule)
        with closing(self._deliver(schedule, lap.start)) as batches:
            for batch in batches:
                lap.steps += 1
                yield batch

    def state_dict(self) -> dict[str, Any]:
        """The position alone, for a Trainer that was handed this loader and not the DataModule."""
        return position_state(self.module.cursor.position)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.module.running_trainer is None:
            self.module.cursor.seek(position_from_state(state))
