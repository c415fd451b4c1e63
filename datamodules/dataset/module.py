"""Any map-style `Dataset` as a DataModule, given a group key for each of its rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from datamodules.core.context import Context
from datamodules.core.lightning.module import DataModule
from datamodules.core.loading.batches import take_rows
from datamodules.core.source import Batch, Source
from datamodules.core.storage.paths import Input

Collate = Callable[[list[Any]], Any]


class DatasetSource(Source):
    def __init__(self, dataset: Any, groups: np.ndarray, collate: Collate) -> None:
        self.dataset, self.groups, self.collate = dataset, groups, collate

    def read(self, rows: np.ndarray, context: Context) -> Batch:
        batch = self.collate([self.dataset[row] for row in rows.tolist() or [0]])
        if not isinstance(batch, Mapping):
            parts = batch if isinstance(batch, list | tuple) else [batch]
            batch = dict(zip(("input", "target", *(f"item_{i}" for i in range(2, len(parts)))), parts, strict=False))
        batch = {"dataset_index" if key == "index" else key: value for key, value in batch.items()}
        return batch if len(rows) else take_rows(batch, slice(0))


class DatasetDataModule(DataModule[DatasetSource]):
    """Grouped splits, exact resume and DDP for a `Dataset` that you already have.

    Items that are dicts keep their keys. Tuples become `input`, `target`, `item_2` and so on. The dataset
    must not draw random numbers itself: augment in `transform`. Reading threads are off unless you pass
    `num_workers`, because a dataset written for worker processes need not be safe on threads.
    """

    unsaved = ("dataset", "groups", "collate_fn", "path")

    def __init__(
        self,
        dataset: Any,
        groups: Sequence[int] | Sequence[str] | np.ndarray,
        collate_fn: Collate = default_collate,
        *,
        num_workers: int | None = 0,
        **common: Any,
    ) -> None:
        super().__init__(type(dataset).__name__, num_workers=num_workers, **common)
        keys = np.asarray(groups)
        if keys.shape != (len(dataset),):
            raise ValueError(f"groups must hold one key for each of {len(dataset):,} rows, not shape {keys.shape}.")
        self.path = [type(dataset).__name__]
        self._source = DatasetSource(dataset, keys, collate_fn)

    def inputs(self) -> list[Input]:
        return []

    def open(self, inputs: list[Input]) -> DatasetSource:
        return self._source
