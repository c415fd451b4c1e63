"""A split as a map-style `Dataset`, for people who bring their own `DataLoader`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from datamodules.core.loading.batches import BatchMaker, take_rows
from datamodules.core.loading.schedule import Task
from datamodules.core.source import Batch


class Row(dict[str, Any]):
    """One finished row."""


class Rows(Sequence[Row]):
    """Rows that were read together. The default collator takes their batch whole."""

    def __init__(self, batch: Batch, size: int) -> None:
        self.batch, self.size = batch, size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, row: Any) -> Any:
        chosen = range(self.size)[row]
        return [self[i] for i in chosen] if isinstance(chosen, range) else Row(take_rows(self.batch, chosen))


def _collate(rows: Sequence[Row], **_: Any) -> Batch:
    return rows.batch if isinstance(rows, Rows) else default_collate([dict(row) for row in rows])


default_collate_fn_map[Row] = _collate  # the extension point that `default_collate` documents


class SplitDataset(Dataset[Row]):
    """Finished rows of one split. A stock `DataLoader` reads a batch of them at once, padded alike.

    The order, the ranks and resuming are then the `DataLoader`'s affair. Call `set_epoch` before each
    epoch to draw new augmentations.
    """

    def __init__(self, contents: Callable[[], tuple[BatchMaker, np.ndarray]]) -> None:
        """`contents` gives the maker and the split's rows. It is pickled in their stead, and opens the data anew."""
        self._contents, self.epoch = contents, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self._contents()[1])

    def __getitems__(self, items: Sequence[int]) -> Rows:
        maker, rows = self._contents()
        chosen = rows[list(items)].astype(np.int64)
        task = Task(chosen, [len(chosen)], self.epoch if maker.split == "train" else 0)
        return Rows(maker.call_hook(*next(maker.finished(task))), len(chosen))

    def __getitem__(self, item: int) -> Row:
        return self.__getitems__([item])[0]
