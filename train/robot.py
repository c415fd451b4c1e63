"""Predicts a chunk of actions from cameras and state. Run as `python -m train.robot fit --data.path PATH`."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from datamodules.core.source import Batch
from datamodules.episodes.episode import ACTION, STATE
from train.base import ReferenceModel, Values
from train.command import script
from train.vision import convolutions, shrink

SEEN_SIDE = 64


class RobotModel(ReferenceModel):
    """A small CNN for each camera, and an MLP that gives the whole chunk at once. The loss leaves out padding.

    Where an action has the shape of the state, as when both are joint positions, the network also has a linear path
    from the state to each action. It starts as the identity, which about holds the present state.
    """

    loss_weights: ClassVar = {"action": 1.0}
    mean_scores = ("action_error", "action_error_if_holding")
    headline = "action_error"

    def __init__(
        self, width: int = 256, shapes: dict[str, Any] | None = None, lr: float = 1e-3, weight_decay: float = 0.01
    ) -> None:
        """`shapes` are those of a row's cameras, state and action. They are taken from the DataModule."""
        super().__init__(lr, weight_decay)
        self.save_hyperparameters()
        self.built = False
        if shapes is not None:
            self._build(shapes)

    def setup(self, stage: str) -> None:
        if not self.built:
            if self.data is None:
                raise ValueError("This model takes its shapes from a RobotDataModule, and the run has none.")
            shapes = self.data.source.row_shapes()
            if ACTION not in self.data.source.windows:
                raise ValueError(f'This model needs a chunk of actions, such as windows={{"{ACTION}": [0, 1, 2, 3]}}.')
            cameras = {key: shapes[key] for key in self.data.camera_keys}
            self._build({"cameras": cameras, "state": shapes.get(STATE, [0]), "action": shapes[ACTION]})

    def _build(self, shapes: dict[str, Any]) -> None:
        self.hparams["shapes"], self.built, width = shapes, True, self.hparams["width"]
        state, chunk = torch.Size(shapes["state"]), torch.Size(shapes["action"])
        self.eyes = nn.ModuleList(
            nn.Sequential(
                *convolutions(torch.Size(shape[:-2]).numel()),
                nn.Flatten(),
                nn.Linear(32 * (SEEN_SIDE // 16) ** 2, width),
            )
            for shape in shapes["cameras"].values()
        )
        self.senses = nn.Linear(state.numel() + 1, width)
        self.head = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, chunk.numel()))
        self.can_hold = state[-1:] == chunk[1:]
        self.hold = nn.Parameter(torch.ones(chunk)) if self.can_hold else None

    def _present_state(self, batch: Batch) -> Tensor:
        """The last of a window of states."""
        return batch[STATE][:, -1] if batch[STATE].dim() == 3 else batch[STATE]

    def forward(self, batch: Batch) -> Tensor:
        shapes, rows = self.hparams["shapes"], len(batch["index"])
        inputs = [torch.ones(rows, 1, device=batch["index"].device)]
        if STATE in batch:
            inputs.append(batch[STATE].reshape(rows, self.senses.in_features - 1))
        features = self.senses(torch.cat(inputs, 1).float())
        for key, eye in zip(shapes["cameras"], self.eyes, strict=True):
            features = features + 0.1 * eye(shrink(batch[key].flatten(1, -3), SEEN_SIDE))
        chunk = self.head(features).float().view(rows, *shapes["action"])
        return chunk if self.hold is None else chunk + self.hold * self._present_state(batch)[:, None]

    def losses(self, batch: Batch, output: Tensor) -> Values:
        return {"action": (output - batch[ACTION]).abs()[~batch[f"{ACTION}_is_pad"]]}

    def scores(self, batch: Batch, output: Tensor) -> Values:
        """Mean absolute errors in the robot's own units. That of holding is right only if actions are positions."""
        truth, real = self.data.unnormalize(ACTION, batch[ACTION].float()), ~batch[f"{ACTION}_is_pad"]
        scores = {"action_error": (self.data.unnormalize(ACTION, output) - truth).abs()[real]}
        if self.can_hold:
            state = self.data.unnormalize(STATE, self._present_state(batch).float())
            scores["action_error_if_holding"] = (state[:, None] - truth).abs()[real]
        return scores

    def predictions(self, batch: Batch, output: Tensor) -> dict[str, list[Any]]:
        columns = {key: batch[key] for key in ("episode_index", "frame_index")}
        columns["actions"] = self.data.unnormalize(ACTION, output)
        return {key: values.tolist() for key, values in columns.items()}


if __name__ == "__main__":
    script("robot")
