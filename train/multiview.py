"""Predicts depth from colour and Plücker rays. Run as `python -m train.multiview fit --data.path PATH`."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from datamodules.core.source import Batch
from train.base import ReferenceModel, Values
from train.command import script

RAY_SCALE = 1 / 8  # brings the moments, which are in metres, near the range of the directions


class MultiViewModel(ReferenceModel):
    """A few dilated convolutions that see each frame, with its rays, at no more than `side` pixels."""

    loss_weights: ClassVar = {"log_depth": 1.0}
    mean_scores = ("abs_rel", "delta_1_25", "abs_rel_of_mean_depth")
    headline = "abs_rel"

    def __init__(self, width: int = 32, side: int = 128, lr: float = 3e-3, weight_decay: float = 0.01) -> None:
        super().__init__(lr, weight_decay)
        self.save_hyperparameters()
        self.side = side
        layers: list[nn.Module] = [nn.Conv2d(9, width, 3, 2, 1), nn.GELU()]
        for dilation in (1, 2, 4):
            layers += [nn.Conv2d(width, width, 3, padding="same", dilation=dilation), nn.GELU()]
        self.network = nn.Sequential(*layers, nn.Conv2d(width, 1, 1))

    def forward(self, batch: Batch) -> Tensor:
        """Log depth, shaped like `batch["depth"]`."""
        size = batch["cams"].hw
        small = [max(1, round(extent * min(1, self.side / max(size)))) for extent in size]
        visible = batch["rgb"] * batch["mask"] if "mask" in batch else batch["rgb"]
        rgb = interpolate(visible.flatten(0, 2), small, mode="bilinear")
        direction, moment = batch["cams"].resize(small).plucker().flatten(0, 2).to(rgb.dtype).chunk(2, 1)
        log_depth = self.network(torch.cat([2 * rgb - 1, direction, RAY_SCALE * moment], 1))
        return interpolate(log_depth.float(), size, mode="bilinear").view(batch["depth"].shape)

    @staticmethod
    def _known(batch: Batch) -> Tensor:
        """The pixels that count: those with a depth and a pose, and that no mask rules out."""
        known = (batch["depth"] > 0) & batch["pose_valid"][..., None, None, None]
        return known & batch["mask"] if "mask" in batch else known

    def losses(self, batch: Batch, output: Tensor) -> Values:
        return {"log_depth": (output - batch["depth"].clamp(min=1e-6).log()).abs()[self._known(batch)]}

    def scores(self, batch: Batch, output: Tensor) -> Values:
        """The baseline predicts each clip's own true mean depth, which no constant could better by much."""
        known, pixels = self._known(batch), (1, 2, 3, 4, 5)
        guess, truth = output[known].exp(), batch["depth"][known].float()
        mean = (batch["depth"] * known).sum(pixels, keepdim=True) / known.sum(pixels, keepdim=True)
        return {
            "abs_rel": (guess - truth).abs() / truth,
            "delta_1_25": torch.maximum(guess / truth, truth / guess) < 1.25,
            "abs_rel_of_mean_depth": (mean.expand_as(known)[known] - truth).abs() / truth,
        }

    def predictions(self, batch: Batch, output: Tensor) -> dict[str, list[Any]]:
        paths = self.data.scene_paths
        return {
            "scene": [str(paths[scene]) for scene in batch["scene_idx"].tolist()],
            "frame_indices": batch["frame_indices"].tolist(),
            "mean_depth": output.exp().mean((3, 4, 5)).tolist(),
        }


if __name__ == "__main__":
    script("multiview")
