"""What the random hooks share, and `Compose`."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from datamodules.core.context import Context
from datamodules.core.errors import listed
from datamodules.core.source import Batch, Hook

Range = tuple[float, float]


def checked_range(name: str, value: Any, least: float, most: float = math.inf) -> Range:
    """Checks that an argument is `(low, high)`, or one number for both, between `least` and `most`."""
    ends = listed(value)
    are_numbers = all(isinstance(end, Real) and not isinstance(end, bool) and math.isfinite(end) for end in ends)
    if len(ends) not in (1, 2) or not are_numbers or not least <= ends[0] <= ends[-1] <= most:
        limits = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{name} must be a number or (low, high), with finite values {limits}, not {value!r}.")
    return float(ends[0]), float(ends[-1])


def between(low: Any, high: Any, share: np.ndarray) -> np.ndarray:
    """The numbers that lie `share` of the way from `low` to `high`."""
    return low + (high - low) * share


class Augmentation:
    """A hook that makes one random draw for each row and camera."""

    _repeat = 0
    """How many hooks of the same class come before this one in a `Compose`."""

    def __call__(self, batch: Batch, context: Context) -> Batch:
        """A new batch. The one that was given is left as it is."""
        raise NotImplementedError

    def _draw(self, context: Context, key: str, clips_shape: Sequence[int], count: int) -> np.ndarray:
        """`count` uniform numbers for each row and view of the picture `key`, as (count, B, V)."""
        rows, _, views = clips_shape[:3]
        if rows != len(context.rows):
            raise ValueError(f"batch[{key!r}] has {rows} row(s) on its first axis, not {len(context.rows)}.")
        stream = f"{type(self).__name__} {self._repeat} {key}"
        return np.moveaxis(context.random_array(views, count, stream=stream).astype(np.float64), -1, 0)

    def __repr__(self) -> str:
        shown = [f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_" and value is not None]
        return f"{type(self).__name__}({', '.join(shown)})"


class Compose:
    """A hook that runs other hooks in order, each on the batch that the one before it returned.

    Any function `(batch, context) -> batch` may be among them. Two crops, or two jitters, draw independently.
    """

    def __init__(self, transforms: Sequence[Hook]) -> None:
        """Checks the hooks.

        Args:
            transforms: The hooks, in the order in which they run.
        """
        self.transforms: list[Hook] = []
        seen: Counter[type] = Counter()
        for given in listed(transforms):
            for hook in given.transforms if type(given) is Compose else [given]:
                if not callable(hook) or isinstance(hook, type):
                    raise ValueError(f"Compose takes a list of hooks, (batch, context) -> batch, not {hook!r}.")
                if isinstance(hook, Augmentation):
                    hook = copy.copy(hook)
                    hook._repeat = seen[type(hook)]
                    seen[type(hook)] += 1
                self.transforms.append(hook)

    def __call__(self, batch: Batch, context: Context) -> Batch:
        for hook in self.transforms:
            batch = hook(batch, context)
            if batch is None:
                raise TypeError(f"The transform {hook!r} returned None. It must return the batch.")
        return batch

    def __repr__(self) -> str:
        return f"Compose({self.transforms!r})"
