"""The loaders that a DataModule returns: iterables that find their rank and device, and count what they hand out.

They are not `DataLoader`s, on purpose. Under DDP Lightning rebuilds those around its own sampler, which repeats
evaluation rows and shards a second time. It leaves any other iterable alone.
"""

import copy
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import Dataset

from datamodules.core.lightning import internals
from datamodules.core.lightning.internals import calls
from datamodules.core.lightning.internals.batch_sampler import BatchSampler
from datamodules.core.lightning.ranks import Placement
from datamodules.core.loading.executors import Executor
from datamodules.core.loading.position import START, Batches, Cursor, Position


class Passes:
    """What the loaders of one DataModule share: the training position, the passes under way, and their Trainer."""

    def __init__(self, cursor: Cursor | None = None) -> None:
        self.cursor = cursor or Cursor()
        self.open: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._workers: weakref.WeakSet[Executor] = weakref.WeakSet()
        self._trainer: Callable[[], Trainer | None] = lambda: None

    def run_by(self, trainer: Trainer) -> None:
        self._trainer = weakref.ref(trainer)
        internals.attach(trainer)

    @property
    def trainer(self) -> Trainer | None:
        """The Trainer that uses these loaders, while it is running."""
        trainer = self._trainer()
        return trainer if trainer is not None and trainer.state.status == "running" else None

    def note_workers(self, batches: Batches) -> None:
        """Sees to it that the worker processes of `batches` stop with the Trainer, whoever's DataModule it has."""
        self._workers.update(executor for executor in batches.executors() if not executor.same_process)
        trainer: Any = self.trainer
        if self._workers and trainer is not None and StopWorkers(self) not in trainer.callbacks:
            trainer.callbacks = [StopWorkers(self), *trainer.callbacks]

    def close(self) -> None:
        """Stops every pass that was left unfinished, and all worker processes."""
        for batches in list(self.open):
            batches.close()
        for executor in list(self._workers):
            executor.close()

    def __reduce__(self) -> tuple[type, tuple[Cursor]]:
        return Passes, (self.cursor,)


@dataclass(unsafe_hash=True)
class StopWorkers(Callback):
    passes: Passes

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.passes.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.passes.close()


class SplitLoader:
    """An iterable of finished batches for val, test or predict, in source order.

    Under a Trainer, Fabric or `torch.distributed`, it gives this rank's share.
    """

    def __init__(
        self,
        build: Callable[[Placement], Batches],
        passes: Passes,
        batch_size: int,
        compare_ranks: Callable[[], None],
        dataset: Callable[[], Dataset[Any]] | None = None,
    ) -> None:
        """`build` is called for each pass, since a loader may be made before ranks start or a checkpoint loads."""
        self.batch_size = batch_size
        self._build, self._passes, self._compare_ranks, self._dataset = build, passes, compare_ranks, dataset
        self._overrides: dict[str, Any] = {}

    def to(self, device: torch.device | str) -> Self:
        """A loader whose batches arrive on `device`. For loops without a Trainer."""
        return self._with(device=torch.device(device), moved_by_model=False)

    def shard(self, rank: int, world: int) -> Self:
        """A loader for one of `world` ranks, where neither a Trainer nor `torch.distributed` can tell."""
        if not 0 <= rank < world:
            raise ValueError(f"rank must be at least 0 and below world={world}, not {rank}.")
        return self._with(rank=rank, world=world)

    def _with(self, **overrides: Any) -> Self:
        loader = copy.copy(self)
        loader._overrides = self._overrides | overrides
        return loader

    def current_batches(self) -> Batches:
        """The batches of this rank, as the data and the split are now."""
        return self._build(replace(Placement.of(self._passes.trainer), **self._overrides))

    def __len__(self) -> int:
        return self.current_batches().steps()

    def __iter__(self) -> Iterator[Any]:
        if (trainer := calls.probing_trainer()) is not None:
            self._passes.run_by(trainer)
        batches = self._pass()  # a generator, so the `iter()` that Lightning probes with starts nothing
        self._passes.open.add(batches)
        return batches

    def _pass(self) -> Generator[Any, None, None]:
        yield from self._begin().batches(START)

    def _begin(self) -> Batches:
        if "world" not in self._overrides:
            self._compare_ranks()
        batches = self.current_batches()
        self._passes.note_workers(batches)
        return batches

    @property
    def dataset(self) -> Dataset[Any]:
        """The split as a `Dataset`, whose length the Tuner reads.

        Under `overfit_batches` there is none, because Lightning would rebuild any loader that has one.
        """
        trainer: Any = self._passes.trainer
        if self._dataset is None or (trainer is not None and trainer.overfit_batches > 0):
            raise AttributeError("This loader has no dataset.")
        return self._dataset()

    @property
    def batch_sampler(self) -> Any:
        """The batch size, and this rank's row numbers at each step."""
        return BatchSampler(self.batch_size, lambda: self.current_batches().schedule)  # type: ignore[attr-defined]


class TrainLoader(SplitLoader):
    """The training batches. In a plain loop, each new pass is the next epoch, or the rest of a restored one.

    Under a Trainer, the Trainer names the epoch, and a second pass within it is shuffled anew. Only the
    training loop's own passes count, so a callback may look at a batch without disturbing the run.
    """

    @property
    def cursor(self) -> Cursor:
        return self._passes.cursor

    @property
    def sampler(self) -> Self:
        """This loader, for code that calls `loader.sampler.set_epoch(epoch)`."""
        return self

    @property
    def batch_sampler(self) -> Any:
        """The batch size, where DeepSpeed's strategy looks for it."""
        return SimpleNamespace(batch_size=self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass of a plain loop `epoch`."""
        if self._passes.trainer is None:
            self.cursor.set_epoch(epoch)

    def _pass(self) -> Generator[Any, None, None]:
        trainer: Any = self._passes.trainer
        source = self._begin()
        if trainer is None:
            progress = self.cursor.next_epoch(source)
        elif calls.is_fetching_for_training(trainer):
            progress = self.cursor.next_cycle(source, trainer.current_epoch)
        else:
            yield from source.batches(Position(trainer.current_epoch))
            return
        overfitting = trainer is not None and trainer.overfit_batches > 0
        with closing(source.batches(progress.start._replace(epoch=0) if overfitting else progress.start)) as batches:
            for batch in batches:
                progress.delivered += 1
                yield batch

    def state_dict(self) -> dict[str, Any]:
        """The position alone. A Trainer stores this for a loader that it was handed."""
        return self.cursor.position.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cursor.seek(Position.from_state_dict(state))
