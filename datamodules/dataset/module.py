"""Any map-style `Dataset` as a DataModule."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np
from torch.utils.data import Dataset, default_collate

from datamodules.core.errors import flag
from datamodules.core.lightning.arguments import SharedArguments
from datamodules.core.lightning.module import DataModule
from datamodules.core.lightning.ranks import Fingerprint, Placement
from datamodules.core.loading.dataset import SplitDataset
from datamodules.core.loading.executors import Executor, Inline
from datamodules.core.loading.loader import Loader
from datamodules.core.loading.processes import Processes
from datamodules.core.sides import SPLITS
from datamodules.core.storage.digests import digest
from datamodules.core.storage.paths import Input
from datamodules.dataset.parts import Part, as_list, as_part
from datamodules.dataset.probes import outline
from datamodules.dataset.source import Collate, DatasetSource, Items, ItemTransform, Settings

OTHER_NAMES = {"validation": "val", "valid": "val", "dev": "val"}

PerRow = str | Sequence[int] | Sequence[str] | np.ndarray | Mapping[str, Any]


class DatasetDataModule(DataModule[DatasetSource]):
    """Grouped splits, exact resume and DDP for a dataset that you already have.

    The dataset, its transforms and the collator may draw from the global generators of `random`, NumPy and
    torch. Those are seeded for each item and then put back, so values are the same for any `num_workers`.
    """

    unsaved = ("dataset", "groups", "strata", "collate_fn", "train_transform", "eval_transform", "path")
    changeable = (
        *DataModule.changeable,
        "collate_fn",
        "train_transform",
        "eval_transform",
        "as_dict",
        "multiprocessing_context",
    )

    def __init__(
        self,
        dataset: Dataset | dict[str, Dataset] | Any,  # jsonargparse cannot build a `Dataset[Any]` from YAML
        groups: PerRow | None = None,
        collate_fn: Collate = default_collate,
        *,
        strata: PerRow | None = None,
        train_transform: ItemTransform | None = None,
        eval_transform: ItemTransform | None = None,
        as_dict: bool = True,
        batch_size: int = 32,
        num_workers: int | None = 0,
        multiprocessing_context: Literal["fork", "spawn", "forkserver"] | None = None,
        **common: Unpack[SharedArguments],
    ) -> None:
        """Takes the arguments of `DataModule` too.

        Args:
            dataset: A map-style Dataset, a Hugging Face `Dataset` or a DataFrame, to be split. Or given splits:
                a `DatasetDict`, or a dict with any of train, val, test and predict.
            groups: The group of each row, or the name of a column that holds it. For given splits, also a dict
                of those. If unset, each row is its own group.
            collate_fn: Makes a batch from a list of items.
            strata: A label for each row, in the same forms as `groups`.
            train_transform: Takes one training item and returns one.
            eval_transform: The same for val, test and predict.
            as_dict: Whether a batch is a dict that starts with `index`. Items that are dicts keep their keys,
                and tuples become `input`, `target`, `item_2` and so on. If not, it is what `collate_fn` returned.
            batch_size: Rows per process.
            num_workers: Worker processes for each split. It never changes a value.
            multiprocessing_context: How the workers start. The platform's default if unset.
        """
        super().__init__(None, batch_size=batch_size, num_workers=num_workers, **common)
        self._given = _given_splits(dataset)
        self._parts = [as_part(each) for each in self._given.values()] or [as_part(dataset)]
        self._groups = self._per_row("groups", groups)
        self.strata = self._per_row("strata", strata)
        self.collate_fn = default_collate if collate_fn is None else collate_fn
        self.train_transform, self.eval_transform = train_transform, eval_transform
        for name in ("collate_fn", "train_transform", "eval_transform"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise ValueError(f"{name} must be a function, not {getattr(self, name)!r}.")
        self.as_dict, self.multiprocessing_context = flag("as_dict", as_dict), multiprocessing_context
        self._workers: dict[str, Processes] = {}
        self._source: DatasetSource | None = None

    def _per_row(self, name: str, values: Any) -> Any:
        """`groups` or `strata` with one value for each row of all parts together."""
        if values is None:
            return None
        if isinstance(values, Mapping):
            by_split = {OTHER_NAMES.get(key, key): each for key, each in values.items()}
            if by_split.keys() != self._given.keys():
                raise ValueError(f"{name} is a dict, so dataset must be a dict with the same keys.")
            columns = [
                _column(name, by_split[split], part) for split, part in zip(self._given, self._parts, strict=True)
            ]
        elif isinstance(values, str):
            columns = [_column(name, values, part) for part in self._parts]
        else:
            columns = [_checked(name, values, sum(map(len, self._parts)))]
        return columns[0] if len(columns) == 1 else [value for column in columns for value in as_list(column)]

    @property
    def data_name(self) -> str:
        return ", ".join(dict.fromkeys(type(part.dataset).__name__ for part in self._parts))

    def inputs(self) -> list[Input]:
        return [Input(Path(f"dataset[{split!r}]"), split) for split in self._given]

    def open(self, inputs: list[Input]) -> DatasetSource:
        return DatasetSource(self._parts, self._groups, self._settings())

    def _settings(self) -> Settings:
        return Settings(self.collate_fn, self.train_transform, self.eval_transform, self.as_dict)

    @property
    def source(self) -> DatasetSource:
        """The opened data, with the collator and the transforms as they are now."""
        if self._source is None:
            self._source = super().source
        if self._source.settings != self._settings():
            self._source = self._source.with_settings(self._settings())
        return self._source

    def build_loader(self, split: str, batch_size: int, place: Placement) -> Loader:
        self.source.probe(split, self.assignment.rows(split))
        return super().build_loader(split, batch_size, place)

    def make_executor(self, split: str, place: Placement) -> Executor:
        """Processes, because a dataset that is written in Python holds the interpreter's lock."""
        if not self.num_workers:
            return Inline()
        workers, wanted = self._workers.get(split), (self.num_workers, self.multiprocessing_context)
        if workers is None or (workers.count, workers.start_method) != wanted:
            self._workers[split] = Processes(*wanted)
        self._workers[split].keep_alive = place.keep_workers
        return self._workers[split]

    def rank_fingerprint(self) -> Fingerprint:
        return super().rank_fingerprint() | {"content": digest([outline(part) for part in self._parts])}

    def dataset(self, split: str) -> SplitDataset:
        """A split as a map-style `Dataset`. With `as_dict=False`, it gives your own items, transformed."""
        rows = super().dataset(split)
        return rows if self.as_dict else Items(partial(self._dataset_contents, split))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_source": None}


def _given_splits(dataset: Any) -> dict[str, Any]:
    """The datasets by our names for their splits, in the order of those. Empty if the data is to be split."""
    if not isinstance(dataset, Mapping) or not all(isinstance(key, str) for key in dataset):
        return {}
    given = {OTHER_NAMES.get(str(key), str(key)): value for key, value in dataset.items() if value is not None}
    if not given or given.keys() - set(SPLITS) or len(given) != sum(value is not None for value in dataset.values()):
        raise ValueError(
            f"A dict of datasets may have the keys {', '.join(SPLITS)}, each once (validation means val), "
            f"not {', '.join(map(repr, dataset)) or 'none'}."
        )
    return {split: given[split] for split in SPLITS if split in given}


def _column(name: str, values: Any, part: Part) -> Any:
    return _checked(name, part.column(values) if isinstance(values, str) else values, len(part))


def _checked(name: str, values: Any, rows: int) -> Any:
    if not hasattr(values, "__len__") or len(values) != rows or getattr(values, "ndim", 1) != 1:
        found = f"shape {tuple(values.shape)}" if hasattr(values, "shape") else f"{values!r:.40}"
        raise ValueError(f"{name} must hold one key for each of {rows:,} rows, or name a column, not {found}.")
    return values
