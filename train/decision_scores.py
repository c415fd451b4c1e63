"""The scores of the decisions model, over all rows and by question type and input file."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from datamodules.core.errors import printable
from datamodules.decisions import QTYPES

BINS = 15
_AS_TEXT = str.maketrans("[]", "()")  # Lightning prints the names of metrics as rich markup


class DecisionScores:
    """Sums for each input and type of question. They add up across batches and ranks.

    A sum holds the rows, the right answers, the Brier score, and for each bin of confidence the right answers
    less the confidence, after and before calibration.
    """

    def __init__(self, files: Sequence[Path], device: torch.device) -> None:
        self.names = _short_names(files)
        self.sums = torch.zeros(max(1, len(files)) * len(QTYPES), 3 + 2 * BINS, device=device)

    def update(
        self, logits: Tensor, temperature: Tensor | float, labels: Tensor, targets: Tensor, qtype: Tensor, file: Tensor
    ) -> None:
        """`file` is the number of each row's input. Rows with no label count for nothing."""
        before, after = logits.softmax(1), (logits / temperature).softmax(1)
        right = (logits.argmax(1) == labels).float()
        values = torch.stack([torch.ones_like(right), right, (after - targets).square().sum(1)], 1)
        values = torch.cat([values, _gaps(after, right), _gaps(before, right)], 1)
        self.sums.index_add_(0, file * len(QTYPES) + qtype, values * (labels >= 0)[:, None])

    def pooled(self, sums: Tensor) -> dict[str, Tensor]:
        """The scores over all rows, from the `sums` of all ranks."""
        return _scores(sums.sum(0))

    def parts(self, sums: Tensor) -> dict[str, Tensor]:
        """The scores of each type and of each input, as `accuracy/choice` and `accuracy/a.csv`."""
        sums = sums.view(-1, len(QTYPES), sums.shape[1])
        parts = [*zip(QTYPES, sums.sum(0), strict=True), *zip(self.names, sums.sum(1), strict=False)]
        return {f"{name}/{part}": value for part, total in parts for name, value in _scores(total).items()}


def _gaps(probabilities: Tensor, right: Tensor) -> Tensor:
    confidence = probabilities.amax(1)
    bins = (confidence * BINS).long().clamp(max=BINS - 1)
    return (bins[:, None] == torch.arange(BINS, device=bins.device)) * (right - confidence)[:, None]


def _scores(total: Tensor) -> dict[str, Tensor]:
    if not (rows := total[0]):
        return {}
    after, before = total[3:].view(2, BINS).abs().sum(1) / rows
    return {
        "accuracy": total[1] / rows,
        "brier": total[2] / rows,
        "calibration_error": after,
        "calibration_error_before": before,
    }


def _short_names(files: Sequence[Path]) -> list[str]:
    """Each path below the folder that the files share. Data in Python has a name and no folder."""
    folders = [file.parent for file in files if file.is_absolute()]
    shared = os.path.commonpath(folders) if folders else ""
    paths = [file.relative_to(shared) if file.is_absolute() else file for file in files]
    return [printable(path.as_posix()).translate(_AS_TEXT) for path in paths]
