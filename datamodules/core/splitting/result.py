"""A source's split."""

from collections.abc import Sequence

import numpy as np

from datamodules.core.sides import SPLITS
from datamodules.core.source import Source
from datamodules.core.splitting.assignment import Assignment
from datamodules.core.splitting.remembered import RememberedSplit
from datamodules.core.splitting.rules import SplitRules
from datamodules.core.splitting.split_file import SplitFile
from datamodules.core.storage.paths import Input


class Split(Assignment):
    """The side of every row."""

    remembered: RememberedSplit

    def splits_of(self, rows: np.ndarray) -> list[str]:
        """The name of the split that each of `rows` is in."""
        lengths = self.source.run_lengths
        runs = rows if lengths is None else np.searchsorted(np.cumsum(lengths), rows, "right")
        return [(*SPLITS, "none")[side] for side in self._sides[runs].tolist()]


def split_source(
    source: Source,
    inputs: Sequence[Input],
    rules: SplitRules,
    remembered: RememberedSplit | None = None,
    split_file: SplitFile | None = None,
) -> Split:
    """Splits an opened source by the rules, the split file and the sides that a checkpoint remembers."""
    split = Split(source, inputs, rules)
    if split_file is not None:
        split_file.follow(split, remembered)
    split.fold()
    split.remembered = split.obey(remembered)
    return split
