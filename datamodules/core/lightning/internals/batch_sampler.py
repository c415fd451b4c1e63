"""What Lightning reads from a loader's `batch_sampler`.

DeepSpeed's strategy reads `batch_size`. `BasePredictionWriter` gets row numbers only from an instance of a
private class.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper

from datamodules.core.loading.schedule import Schedule


class StepRows(Sequence[list[int]]):
    """This rank's row numbers at each step of an evaluation."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def __len__(self) -> int:
        return self.schedule.steps()

    def __getitem__(self, step: Any) -> Any:
        return self.schedule.rows_at(range(len(self))[step]).tolist()


class BatchSampler(_IndexBatchSamplerWrapper):
    """Describes an evaluation loader's batches. Changing it changes nothing."""

    def __init__(self, batch_size: int, schedule: Callable[[], Schedule]) -> None:
        self.batch_size, self._schedule = batch_size, schedule

    @property
    def seen_batch_indices(self) -> StepRows:  # type: ignore[override]
        return StepRows(self._schedule())

    def __iter__(self) -> Iterator[list[int]]:  # type: ignore[override]
        return iter(self.seen_batch_indices)

    def __len__(self) -> int:
        return len(self.seen_batch_indices)
