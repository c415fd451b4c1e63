"""What reading a few items tells about a dataset: whether it is random, and whether another rank has the same."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from datamodules.core.generators import GeneratorStates, borrowed_generators, seed_generators
from datamodules.dataset.parts import Part

PROBED_ROWS = 4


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


def has_own_generator(read: Callable[[], Any], reads: int = 2) -> bool:
    """Whether `read` gives other numbers even when the global generators are the same."""
    results = []
    with borrowed_generators():
        for _ in range(reads):
            seed_generators(b"the same seed")
            results.append(read())
    first, *others = (list(_arrays(result)) for result in results)
    equal = partial(np.array_equal, equal_nan=True)
    return not all(len(first) == len(other) and all(map(equal, first, other)) for other in others)


def outline(part: Part) -> list[str]:
    """The shapes and rough means of a few items. They are rough so that two kinds of processor agree on them."""
    rows = sorted({len(part) * place // PROBED_ROWS for place in range(PROBED_ROWS)} if len(part) else [])
    if any(has_own_generator(partial(part.items, [row])) for row in rows):
        return []
    with borrowed_generators():
        seed_generators(b"the same seed")
        items = [part.items([row])[0] for row in rows]
    return [f"{array.shape} {array.mean(dtype=np.float64) if array.size else 0:.3g}" for array in _arrays(items)]


def _arrays(value: Any) -> Iterator[np.ndarray]:
    """The numeric arrays and pictures in an item. Lone integers are left out: a process id may honestly differ."""
    if isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(member)
    elif isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not value.is_complex() and (value.ndim or value.is_floating_point()):
            yield value.detach().to("cpu", torch.float64).numpy()
    elif hasattr(value, "__array_interface__") and (array := np.asarray(value)).dtype.kind in "biuf":
        yield array
