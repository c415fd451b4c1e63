"""The arguments that every DataModule takes, in a form that editors and type checkers can show."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Literal, TypedDict

import numpy as np

from datamodules.core.source import Hook
from datamodules.core.storage.paths import PathLike

Labels = Sequence[int] | Sequence[str] | np.ndarray
SampleWeights = Literal["balanced"] | Sequence[float] | np.ndarray


class SharedArguments(TypedDict, total=False):
    """The arguments that mean the same on every DataModule."""

    eval_batch_size: int | None
    seed: int
    fractions: Sequence[float]
    split_method: Literal["hash", "permutation"]
    split_seed: int
    folds: int | None
    fold: int | None
    split_file: PathLike | None
    on_overlap: Literal["error", "drop", "keep"]
    sample_weights: SampleWeights | None
    drop_last: bool
    transform: Hook | None
    transform_on: Literal["auto", "loader", "device"]
    cache_dir: PathLike | None
    cache_limit: int | str | None


class CommonArguments(SharedArguments, total=False):
    """For a source's constructor: `**common: Unpack[CommonArguments]`. Each source names `batch_size` itself."""

    strata: Labels | None
    num_workers: int | None


def describe_arguments(constructor: Callable[..., None]) -> None:
    """Copies the constructor's descriptions and defaults to the two classes, where `--data.help` looks for them."""
    parameters = inspect.signature(constructor).parameters
    described = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(constructor) or "", re.MULTILINE))
    for arguments in (SharedArguments, CommonArguments):
        lines = [
            f"    {name}: {' '.join(described.get(name, '').split())} Default: {parameters[name].default}."
            for name in arguments.__annotations__
        ]
        arguments.__doc__ = "\n".join([arguments.__doc__ or "", "", "Attributes:", *lines])
