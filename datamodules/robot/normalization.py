"""Statistics of the training frames, and the scaling that follows from them."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from datamodules.tensors.devices import upload

METHODS = ("mean_std", "min_max", "quantile")
CHUNK_VALUES = 1 << 18
MOST_QUANTILE_VALUES = 1 << 23
LEAST_RELATIVE_SCALE = 1e-6  # a spread below this is float32's rounding, so the dimension is constant

Statistics = dict[str, Any]
"""`mean`, `std`, `min`, `max`, `q01` and `q99`, each a number or nested lists in the feature's shape."""

Values = TypeVar("Values", Tensor, np.ndarray)


def statistics_of(column: np.ndarray, rows: np.ndarray) -> Statistics:
    """Of `column[rows]`, a chunk at a time. The quantiles of very many rows are those of an even sample."""
    width = max(1, column[0].size)
    step = max(1, CHUNK_VALUES // width)
    origin = column[rows[0]].astype(np.float64).reshape(width, 1)  # sums about a typical value lose no precision
    total, squares = np.zeros(width), np.zeros(width)
    low, high = np.full(width, np.inf), np.full(width, -np.inf)
    for start in range(0, len(rows), step):
        values = _by_dimension(column, rows[start : start + step]).astype(np.float64)
        low, high = np.minimum(low, values.min(1)), np.maximum(high, values.max(1))
        values -= origin
        total += values.sum(1)
        squares += np.einsum("ij,ij->i", values, values)
    mean = total / len(rows)
    sample = _by_dimension(column, rows[:: -(-len(rows) * width // MOST_QUANTILE_VALUES)]).astype(np.float32)
    sample.sort()
    q01, q99 = np.quantile(sample, [0.01, 0.99], axis=1)
    std = np.sqrt(np.maximum(squares / len(rows) - mean**2, 0))
    found = {"mean": origin[:, 0] + mean, "std": std, "min": low, "max": high, "q01": q01, "q99": q99}
    return {name: values.reshape(column.shape[1:]).tolist() for name, values in found.items()}


def _by_dimension(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`(dimensions, rows)`, because NumPy reduces a long contiguous axis many times faster."""
    return np.ascontiguousarray(column.take(rows, 0).reshape(len(rows), -1).T)


class Scaling(NamedTuple):
    """A normalised value is `(value - centre) / scale`. A constant dimension has a scale of 1."""

    centre: np.ndarray
    scale: np.ndarray

    @staticmethod
    def of(statistics: Mapping[str, Any], method: str) -> "Scaling":
        if method == "mean_std":
            centre, scale = np.array(statistics["mean"]), np.array(statistics["std"])
        else:
            low, high = (
                np.array(statistics[name]) for name in (("min", "max") if method == "min_max" else ("q01", "q99"))
            )
            centre, scale = (low + high) / 2, (high - low) / 2
        constant = scale <= LEAST_RELATIVE_SCALE * np.abs(centre) + np.finfo(np.float32).tiny
        return Scaling(np.asarray(centre, np.float32), np.where(constant, 1, scale).astype(np.float32))

    def apply(self, values: Values) -> Values:
        centre, scale = self._for(values)
        return (values - centre) / scale

    def invert(self, values: Values) -> Values:
        centre, scale = self._for(values)
        return values * scale + centre

    def _for(self, values: Tensor | np.ndarray) -> tuple[Any, Any]:
        if tuple(values.shape[values.ndim - self.centre.ndim :]) != self.centre.shape:
            raise ValueError(f"The values must end in shape {self.centre.shape}, and have {tuple(values.shape)}.")
        if isinstance(values, Tensor):
            return upload(self.centre, values.device, torch.float32), upload(self.scale, values.device, torch.float32)
        return self.centre, self.scale
