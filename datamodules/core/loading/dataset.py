"""A split as a map-style `Dataset`, for people who bring their own `DataLoader`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch.utils.data import Dataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from datamodules.core.loading.batches import BatchMaker, take_rows
from datamodules.core.source import Batch

if TYPE_CHECKING:
    from datamodules.core.lightning.module import DataModule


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

    def __init__(self, module: "DataModule", split: str) -> None:
        self.module, self.split, self.epoch = module, split, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch if self.split == "train" else 0

    def __len__(self) -> int:
        return len(self.module.assignment.rows(self.split))

    def __getitems__(self, items: Sequence[int]) -> Rows:
        module = self.module
        rows = module.assignment.rows(self.split)[list(items)]
        maker = BatchMaker(module.source.by_row(), module.transform, self.split, self.epoch, module.seed)
        return Rows(next(maker.finished([rows]))[0], len(rows))

    def __getitem__(self, item: int) -> Row:
        return self.__getitems__([item])[0]
