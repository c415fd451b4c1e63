"""A batch without rows, for a rank that has none at an evaluation step. Collators cannot make one themselves."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence


def without_rows(one: Any, two: Any) -> Any:
    """The batch of no rows, given those of an item once and twice. Whatever grows between them is emptied."""
    if isinstance(one, torch.Tensor | np.ndarray):
        return one[tuple(slice(0 if size != other else None) for size, other in zip(one.shape, two.shape, strict=True))]
    if isinstance(one, Mapping):
        emptied = {key: without_rows(value, two[key]) for key, value in one.items()}
        if not isinstance(one, MutableMapping):
            return emptied
        result = copy.copy(one)
        result.update(emptied)
        return result
    if isinstance(one, list | tuple) and not isinstance(one, PackedSequence):
        members = [without_rows(*pair) for pair in zip(one, two, strict=True)] if len(one) == len(two) else []
        return type(one)(*members) if hasattr(one, "_fields") else type(one)(members)
    if dataclasses.is_dataclass(one) and not isinstance(one, type):
        names = [field.name for field in dataclasses.fields(one) if field.init]
        return dataclasses.replace(
            one, **{name: without_rows(getattr(one, name), getattr(two, name)) for name in names}
        )
    if one is None or isinstance(one, str | int | float):
        return one
    raise ValueError(
        f"A rank has no rows at an evaluation step, and a {type(one).__name__} cannot be made without rows. "
        "Pass an eval_batch_size of at least 2, and evaluate on no more ranks than there are rows."
    )
