"""Finds out whether reading a dataset's item twice gives two results."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from datamodules.core.generators import GeneratorStates, borrowed_generators, seed_generators


def follows_global_generators(read: Callable[[], Any]) -> bool:
    """Whether `read` draws from a global generator that it has not seeded itself."""
    drew, ends = [], []
    with borrowed_generators():
        for key in (b"one seed", b"another seed"):
            seed_generators(key)
            start = GeneratorStates.capture()
            read()
            ends.append(GeneratorStates.capture())
            drew.append([not same for same in start.agrees_with(ends[-1])])
    seeded_itself = ends[0].agrees_with(ends[1])
    return any((first or second) and not own for first, second, own in zip(*drew, seeded_itself, strict=True))


def has_own_generator(read: Callable[[], Any]) -> bool:
    """Whether `read` gives other numbers even when the global generators are the same."""
    results = []
    with borrowed_generators():
        for _ in range(2):
            seed_generators(b"the same seed")
            results.append(read())
    return _differ(*results)


def _differ(one: Any, other: Any) -> bool:
    """Compares arrays and pictures. Other values may differ for honest reasons, as a process id does."""
    if isinstance(one, Mapping):
        return any(_differ(value, other.get(key)) for key, value in one.items())
    if isinstance(one, list | tuple):
        return len(one) != len(other) or any(map(_differ, one, other))
    if isinstance(one, torch.Tensor) and one.layout == torch.strided and one.is_floating_point():
        return one.shape != other.shape or not torch.equal(one.nan_to_num(), other.nan_to_num())
    if isinstance(one, torch.Tensor) and one.layout == torch.strided:
        return one.ndim > 0 and not torch.equal(one, other)
    if hasattr(one, "__array_interface__") and (array := np.asarray(one)).dtype.kind in "biuf":
        return not np.array_equal(array, np.asarray(other), equal_nan=True)
    return False
