"""The kinds of dataset that users bring, behind one way to read their items and columns."""

import sys
from bisect import bisect_right
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset, default_collate

from datamodules.core.errors import DataError
from datamodules.core.generators import borrowed_generators

KEYS_PER_DATASET = 1 << 40
READ_AS_TEXT = ("date", "time", "datetime", "timedelta", "period", "interval")  # as pandas names kinds of object


def _is_instance(value: Any, package: str, name: str) -> bool:
    """Checks for a class of a package that we do not depend on. Whoever has such a value has imported it."""
    kind = getattr(sys.modules.get(package), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


class Part:
    """A map-style dataset: all the data, or one given split."""

    reads_whole_batches = False
    """Whether `batch` works. Such a dataset draws no random numbers."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def items(self, rows: list[int]) -> list[Any]:
        if callable(read_many := getattr(self.dataset, "__getitems__", None)):
            return read_many(rows)
        return [self.dataset[row] for row in rows]

    def batch(self, rows: np.ndarray) -> Any:
        """What `default_collate` would make of the items, without making them."""
        raise NotImplementedError

    def row_keys(self, datasets: dict[int, int]) -> np.ndarray:
        """A number for each row, which is the same through any `Subset` or `ConcatDataset` that holds the row.

        `datasets` numbers those behind them by their `id`, in the order in which they are met.
        """
        return np.arange(len(self)) + KEYS_PER_DATASET * datasets.setdefault(id(self.dataset), len(datasets))

    def column(self, name: str) -> Any:
        """An attribute with one value a row, such as torchvision's `targets`, or else that key of every item."""
        values = getattr(self.dataset, name, None)
        if hasattr(values, "__len__") and not isinstance(values, str | Mapping) and len(values) == len(self):  # type: ignore[arg-type]
            return values
        with borrowed_generators():
            items = (self.dataset[row] for row in range(len(self)))
            return [self._field(item, name, row) for row, item in enumerate(items)]

    def _field(self, item: Any, name: str, row: int) -> Any:
        if not isinstance(item, Mapping) or name not in item:
            raise self._no_column(name, item if isinstance(item, Mapping) else [], f" in row {row:,}")
        return item[name].tolist() if hasattr(item[name], "tolist") else item[name]

    def _no_column(self, name: str, columns: Any, where: str = "") -> DataError:
        known = ", ".join(map(str, columns)) or "none"
        return DataError(
            f"{type(self.dataset).__name__}: has no column {name!r}{where} (its columns: {known}). "
            "Name one of them, or pass one value for each row."
        )


class Tensors(Part):
    """A `TensorDataset`, or one tensor or numeric array."""

    reads_whole_batches = True

    def batch(self, rows: np.ndarray) -> Any:
        if isinstance(self.dataset, np.ndarray):
            return torch.from_numpy(self.dataset[rows])
        index = torch.from_numpy(rows)
        if isinstance(self.dataset, torch.Tensor):
            return self.dataset.index_select(0, index.to(self.dataset.device))
        return [tensor.index_select(0, index.to(tensor.device)) for tensor in self.dataset.tensors]


class SubsetOf(Part):
    """A `Subset`, which is read through the dataset behind it."""

    def __init__(self, subset: Subset[Any]) -> None:
        super().__init__(subset)
        self.whole = as_part(subset.dataset)
        self.rows = np.arange(len(self.whole))[np.asarray(subset.indices, np.int64)]
        self.reads_whole_batches = self.whole.reads_whole_batches

    def items(self, rows: list[int]) -> list[Any]:
        return self.whole.items(self.rows[rows].tolist())

    def batch(self, rows: np.ndarray) -> Any:
        return self.whole.batch(self.rows[rows])

    def row_keys(self, datasets: dict[int, int]) -> np.ndarray:
        return self.whole.row_keys(datasets)[self.rows]

    def column(self, name: str) -> Any:
        values = as_list(self.whole.column(name))
        return [values[row] for row in self.rows.tolist()]


class Concatenated(Part):
    """A `ConcatDataset`, which is read through the datasets in it."""

    def __init__(self, dataset: ConcatDataset[Any]) -> None:
        super().__init__(dataset)
        self.parts = [as_part(each) for each in dataset.datasets]
        self.starts = [0, *dataset.cumulative_sizes[:-1]]

    def items(self, rows: list[int]) -> list[Any]:
        items: list[Any] = []
        for number, run in groupby(rows, lambda row: bisect_right(self.starts, row) - 1):
            items += self.parts[number].items([row - self.starts[number] for row in run])
        return items

    def row_keys(self, datasets: dict[int, int]) -> np.ndarray:
        return np.concatenate([part.row_keys(datasets) for part in self.parts])

    def column(self, name: str) -> Any:
        if name in vars(self.dataset):
            return super().column(name)
        return [value for part in self.parts for value in as_list(part.column(name))]


class DataFrame(Part):
    """A pandas DataFrame. An item is a dict of a row's values, with dates and times as text."""

    reads_whole_batches = True

    def __init__(self, frame: Any) -> None:
        super().__init__(frame)
        if not frame.columns.is_unique:
            raise DataError(f"DataFrame: has the column {frame.columns[frame.columns.duplicated()][0]!r} twice.")
        self.columns = {str(name): _as_array(values) for name, values in frame.items()}

    def items(self, rows: list[int]) -> list[Any]:
        return [{name: values[row] for name, values in self.columns.items()} for row in rows]

    def batch(self, rows: np.ndarray) -> Any:
        return {name: _collate_column(name, values[rows]) for name, values in self.columns.items()}

    def column(self, name: str) -> Any:
        if name in self.columns:
            return self.columns[name]
        if name in self.dataset.index.names:
            return _as_array(self.dataset.index.get_level_values(name).to_series())
        raise self._no_column(name, self.columns)


def _as_array(column: Any) -> np.ndarray:
    values = column.to_numpy()
    if values.dtype.kind in "biufc":
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    kind = sys.modules["pandas"].api.types.infer_dtype(values, skipna=True)
    if kind == "decimal":
        return column.astype("float64").to_numpy()
    if values.dtype.kind in "mM" or kind in READ_AS_TEXT:
        values = column.astype(str).to_numpy()
    values = values.astype(object)
    values[column.isna().to_numpy()] = None
    return values


class HuggingFace(Part):
    """A `datasets.Dataset`, in whichever format it has been given."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.reads_whole_batches = dataset.format["type"] in (None, "torch", "numpy")

    def batch(self, rows: np.ndarray) -> Any:
        return {name: _collate_column(name, values) for name, values in self.dataset[rows.tolist()].items()}

    def column(self, name: str) -> Any:
        if name not in self.dataset.column_names:
            raise self._no_column(name, self.dataset.column_names)
        return self.dataset.select_columns(name).with_format("arrow")[:][name].to_pylist()


def _collate_column(name: str, values: Any) -> Any:
    """The values of one column as `default_collate` joins them. Text with gaps, and objects, stay a list."""
    if isinstance(values, torch.Tensor):
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufc":
        return torch.from_numpy(values if values.flags.writeable else values.copy())
    values = as_list(values)
    try:
        return values if any(value is None for value in values) else default_collate(values)
    except TypeError:
        return values
    except RuntimeError as error:
        raise DataError(
            f"The values of column {name!r} cannot be stacked ({error}). Leave the column out, or pass a collate_fn "
            "that pads it."
        ) from error


def as_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def as_part(dataset: Any) -> Part:
    """Subclasses of torch's datasets may read in their own way, so only the classes themselves get a short cut."""
    if _is_instance(dataset, "pandas", "DataFrame"):
        return DataFrame(dataset)
    if _is_instance(dataset, "datasets", "Dataset"):
        return HuggingFace(dataset)
    if type(dataset) is Subset:
        return SubsetOf(dataset)
    if type(dataset) is ConcatDataset:
        return Concatenated(dataset)
    if type(dataset) in (TensorDataset, torch.Tensor) or (type(dataset) is np.ndarray and dataset.dtype.kind in "biuf"):
        return Tensors(dataset)
    indexable = hasattr(dataset, "__len__") and (hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__"))
    if isinstance(dataset, str | IterableDataset) or not indexable:
        raise ValueError(
            "dataset must be a map-style Dataset, a Hugging Face Dataset, a DataFrame or a dict of those by split, "
            f"not {type(dataset).__name__}. A split by group and an exact resume need a length and rows by number."
        )
    return Part(dataset)
