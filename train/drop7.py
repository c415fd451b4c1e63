"""Predicts how long a Drop7 game lasts from one position. Run as `python -m train.drop7 fit --data.path PATH`."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, relu, smooth_l1_loss
from torchmetrics import PearsonCorrCoef

from datamodules.core.source import Batch
from datamodules.drop7.planes import HORIZONS, PLANES
from train.base import ReferenceModel, Values
from train.command import script

TYPICAL_LOG_MOVES = 3.2


def _convolution(inputs: int, outputs: int, size: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, padding="same", bias=False), nn.GroupNorm(math.gcd(32, outputs), outputs)]


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(*_convolution(width, width, 3), nn.ReLU(), *_convolution(width, width, 3))

    def forward(self, x: Tensor) -> Tensor:
        return relu(x + super().forward(x))


class Drop7Model(ReferenceModel):
    """A residual CNN with heads for survival, lifetime and the flow of discs."""

    loss_weights: ClassVar = {"survival": 1.0, "lifetime": 0.5, "flow": 0.25}
    mean_scores = ("mae_moves", *(f"accuracy_rise_{rise:02}" for rise in range(1, HORIZONS + 1)))
    headline = "pearson"

    def __init__(self, width: int = 128, blocks: int = 6, lr: float = 2e-3, weight_decay: float = 1e-4) -> None:
        super().__init__(lr, weight_decay)
        self.save_hyperparameters()
        tower = [*_convolution(PLANES, width, 3), nn.ReLU(), *(Residual(width) for _ in range(blocks))]
        self.trunk = nn.Sequential(*tower, nn.Conv2d(width, 32, 1), nn.ReLU(), nn.Flatten())
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(32 * 49, 2 * width), nn.ReLU(), nn.Linear(2 * width, size))
            for size in (HORIZONS, 1, 2)
        )
        self.metrics.add_metrics({"pearson": PearsonCorrCoef(), "pearson_of_free_cells": PearsonCorrCoef()})

    def forward(self, batch: Batch) -> Values:
        features = self.trunk(batch["planes"])
        survival, lifetime, flow = (head(features).float() for head in self.heads)
        return {"survival": survival, "log_moves": lifetime[:, 0] + TYPICAL_LOG_MOVES, "flow": flow}

    def losses(self, batch: Batch, output: Values) -> Values:
        survival = binary_cross_entropy_with_logits(output["survival"], batch["hazard"], reduction="none")
        lifetime = smooth_l1_loss(output["log_moves"], batch["log_moves"], reduction="none")
        return {
            "survival": survival[batch["hazard_mask"] > 0],
            "lifetime": lifetime[batch["log_moves_mask"] > 0],
            "flow": smooth_l1_loss(
                output["flow"], torch.stack([batch["clears"], batch["reveals"]], 1), reduction="none"
            ),
        }

    def scores(self, batch: Batch, output: Values) -> Values:
        """Lifetime is scored on finished games, beside a baseline that only counts the board's free cells."""
        finished = batch["log_moves_mask"] > 0
        guess, truth = output["log_moves"][finished], batch["log_moves"][finished].float()
        if len(truth):
            self.metrics["pearson"].update(guess, truth)
            self.metrics["pearson_of_free_cells"].update(batch["planes"][finished, 9].float().sum((1, 2)), truth)
        right, known = ((output["survival"] > 0) == (batch["hazard"] > 0)).T, batch["hazard_mask"].T > 0
        values = [(guess.expm1() - truth.expm1()).abs(), *(x[mask] for x, mask in zip(right, known, strict=True))]
        return dict(zip(self.mean_scores, values, strict=True))

    def predictions(self, batch: Batch, output: Values) -> dict[str, list[Any]]:
        return {"moves_left": output["log_moves"].expm1().tolist(), "survival": output["survival"].sigmoid().tolist()}


if __name__ == "__main__":
    script("drop7")
