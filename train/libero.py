"""Predicts the gripper's next voxels, one after another. Run as `python -m train.libero fit --data.path PATH`."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate

from datamodules.core.source import Batch
from datamodules.tensors.devices import upload
from datamodules.tensors.rotations import rotation_from_6d
from datamodules.tensors.voxels import voxel_center
from train.base import ReferenceModel, Values
from train.command import script
from train.vision import convolutions, shrink

STEP = 0.05  # metres; the scale on which the gripper moves between targets
HISTORY, SEEN_SIDE = 8, 112
DOWNWARD = (1.0, 0.0, 0.0, 0.0, -1.0, 0.0)


class LiberoModel(ReferenceModel):
    """A small CNN and a GRU. Each step is given the voxel that the step before it chose.

    A step's voxel logits are a Gaussian along each axis of the grid, around a predicted move. Unlike a
    free logit for each voxel, that carries over to cells that no training demo visited.
    """

    loss_weights: ClassVar = {"voxel": 1.0, "gripper": 1.0, "rotation": 10.0}
    mean_scores = ("position_mm", "position_mm_if_staying", "gripper_accuracy", "rotation_degrees")
    headline = "position_mm"

    def __init__(
        self, width: int = 128, grid: list[int] | None = None, lr: float = 3e-3, weight_decay: float = 0.01
    ) -> None:
        """`grid` is taken from the DataModule, and then kept in checkpoints."""
        super().__init__(lr, weight_decay)
        self.save_hyperparameters()
        self.vision = nn.Sequential(*convolutions(), nn.Flatten(), nn.Linear(32 * (SEEN_SIDE // 16) ** 2, width))
        self.motion = nn.Sequential(nn.Linear(3 * HISTORY + 3, width), nn.ReLU(), nn.Linear(width, width))
        self.cell, self.head = nn.GRUCell(6, width), nn.Linear(width, 3 + 3 + 1 + 6)

    def setup(self, stage: str) -> None:
        if self.data is not None:
            self.hparams["grid"] = list(self.data.grid)

    def _start(self, batch: Batch, place: Tensor) -> Tensor:
        moves = (batch["past_eef_world"] - batch["current_eef_world"][:, None]) / STEP
        history = interpolate(moves.mT, HISTORY, mode="linear", align_corners=True).flatten(1)
        seen = self.vision(shrink(batch["rgb"], SEEN_SIDE))
        return (0.1 * seen + self.motion(torch.cat([history, place], 1))).tanh()

    def forward(self, batch: Batch) -> dict[str, Any]:
        grid, now = self.hparams["grid"], batch["current_eef_world"].float()
        low, high = batch["bounds"].float().unbind(1)
        counts = upload(grid, low.device, low.dtype)
        cell_size, middle = (high - low) / counts, (low + high) / 2
        state, previous, steps = self._start(batch, (now - middle) / (high - middle)), now, []
        for _ in range(batch["valid_mask"].shape[1]):
            state = self.cell(torch.cat([(previous - now) / STEP, (previous - middle) / (high - middle)], 1), state)
            move, spread, rest = self.head(state).float().split([3, 3, 7], 1)
            aim = (previous + STEP * move - low) / cell_size
            chosen = aim.floor().clamp(min=0).minimum(counts - 1)
            previous = low + cell_size * (aim + (chosen + 0.5 - aim).detach())  # gradients pass the rounding
            steps.append((aim, 0.3 + spread.exp(), chosen.long(), rest))
        aim, spread, chosen, rest = (torch.stack(part, 1) for part in zip(*steps, strict=True))
        offsets = [
            torch.arange(cells, device=aim.device) + 0.5 - aim[..., axis, None] for axis, cells in enumerate(grid)
        ]
        return {
            "axis_logits": [-0.5 * (offset / spread[..., axis, None]) ** 2 for axis, offset in enumerate(offsets)],
            "voxel": (chosen[..., 0] * grid[1] + chosen[..., 1]) * grid[2] + chosen[..., 2],
            "gripper": rest[..., 0],
            "rotation": 0.1 * rest[..., 1:] + upload(DOWNWARD, rest.device, rest.dtype),
        }

    def _positions(self, batch: Batch, output: Values) -> Tensor:
        return voxel_center(output["voxel"], batch["bounds"][:, None], self.hparams["grid"])

    def losses(self, batch: Batch, output: dict[str, Any]) -> Values:
        valid, cells = (batch["valid_mask"], torch.unravel_index(batch["target_voxel_idx"], self.hparams["grid"]))
        axes = [
            x.log_softmax(-1).gather(-1, cell[..., None]) for x, cell in zip(output["axis_logits"], cells, strict=True)
        ]
        closed = (batch["target_grip"] > 0).float()
        return {
            "voxel": -torch.cat(axes, -1).sum(-1)[valid & batch["in_volume"]],
            "gripper": binary_cross_entropy_with_logits(output["gripper"], closed, reduction="none")[valid],
            "rotation": (output["rotation"] - batch["target_rot_6d"]).square().sum(-1)[valid],
        }

    def scores(self, batch: Batch, output: Values) -> Values:
        guess, truth = (rotation_from_6d(six.float()) for six in (output["rotation"], batch["target_rot_6d"]))
        scores = {
            "position_mm": 1000 * (self._positions(batch, output) - batch["target_eef_world"]).norm(dim=-1),
            "position_mm_if_staying": 1000
            * (batch["current_eef_world"][:, None] - batch["target_eef_world"]).norm(dim=-1),
            "gripper_accuracy": (output["gripper"] > 0) == (batch["target_grip"] > 0),
            "rotation_degrees": (((guess * truth).sum((-1, -2)) - 1) / 2).clamp(-1, 1).acos().rad2deg(),
        }
        return {name: values[batch["valid_mask"]] for name, values in scores.items()}

    def predictions(self, batch: Batch, output: Values) -> dict[str, list[Any]]:
        columns = {key: batch[key] for key in ("task_id", "demo_idx", "start_t")} | {
            "voxels": output["voxel"],
            "positions": self._positions(batch, output),
            "gripper_closed": output["gripper"].sigmoid(),
            "rotations_6d": output["rotation"],
        }
        return {key: values.tolist() for key, values in columns.items()}


if __name__ == "__main__":
    script("libero")
