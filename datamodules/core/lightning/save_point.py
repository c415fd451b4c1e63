"""Where in a run a checkpoint was taken, and what Lightning leaves out of it."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from torch import Tensor

from datamodules.core.generators import GeneratorStates
from datamodules.core.loading.position import Position

FORMAT = "datamodules"

Stage = Literal["between epochs", "epoch start", "batch", "schedulers", "validation"]


@dataclass
class RankState:
    """The part of a save point that differs between ranks."""

    generators: GeneratorStates
    totals: dict[str, dict[str, Any]]
    """What `self.log` has collected for the epoch."""
    metric_states: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What the model's torchmetrics objects have collected."""
    after_validation: dict[int, GeneratorStates] = field(default_factory=dict)
    """The generators after each validation among batches that will come again, by the keys of `validated`."""

    def state_dict(self) -> dict[str, Any]:
        later = {offset: states.state_dict() for offset, states in self.after_validation.items()}
        return vars(self) | {"generators": self.generators.state_dict(), "after_validation": later}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "RankState":
        later = {offset: GeneratorStates.from_state_dict(each) for offset, each in state["after_validation"].items()}
        return cls(GeneratorStates.from_state_dict(state["generators"]), state["totals"], state["metric_states"], later)


@dataclass
class SavePoint:
    """A place from which a run can continue as if it had never stopped.

    A checkpoint holds no gradients, so the place is never after a batch whose gradients have not been applied.
    Such batches come again.
    """

    epoch: int
    stage: Stage
    """What comes next. `schedulers` and `validation` are what follows batch number `step`."""
    positions: list[Position]
    """The position of each of our training loaders."""
    shapes: list[list[int]] = field(default_factory=list)
    """The global batch size and the length of each. If they are different now, so is the number of the step."""
    step: int = 0
    """The training steps of this epoch that are done."""
    fetched: int = 0
    """The batches that those steps took. A step that is given `dataloader_iter` takes as many as it likes."""
    last: bool = False
    """Whether the epoch has no more batches."""
    total_steps: int = 0
    optimizer_steps: int = 0
    logged_steps: int = 0
    """The step number that loggers are given."""
    loaded_in: int = 0
    """The epoch in which `train_dataloader` was last called."""
    val_loaded_in: int | None = None
    """The same for `val_dataloader`."""
    accumulation: int | None = None
    """`accumulate_grad_batches`, if a callback has changed it."""
    stepped_schedulers: list[int] = field(default_factory=list)
    """The learning-rate schedulers that have already stepped for this batch or epoch."""
    start_hooks: list[str] = field(default_factory=list)
    """Those whose `on_train_epoch_start` is still due."""
    end_hooks: list[str] | None = None
    """Those whose `on_train_epoch_end` is still due, or None if the calls have not begun."""
    validated: dict[int, list[str]] = field(default_factory=dict)
    """Validations that have run, by their steps after `step`, with those whose `on_validation_end` is still due."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """The latest logged values, which schedulers and callbacks monitor."""
    buffers: dict[str, Tensor] = field(default_factory=dict)
    """The model's running statistics at this place, if later batches have changed them."""
    early_stopping: dict[str, dict[str, Any]] = field(default_factory=dict)
    """If a limit ended the run in mid-epoch: the state of early stopping before Lightning's extra check."""
    thawed: list[str] = field(default_factory=list)
    """The modules that a fine-tuning callback lets train."""
    tuned: dict[str, Any] = field(default_factory=dict)
    """The learning rate and the batch size that Lightning's finders have set, by the name of the attribute."""
    ranks: list[RankState | None] = field(default_factory=list)
    """The state of each rank. It is None for a rank that did not take part in saving."""

    def state_dict(self) -> dict[str, Any]:
        state = {each.name: getattr(self, each.name) for each in fields(self)}
        state["positions"] = [position.state_dict() for position in self.positions]
        state["ranks"] = [rank and rank.state_dict() for rank in self.ranks]
        return state

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "SavePoint":
        positions = [Position.from_state_dict(position) for position in state["positions"]]
        ranks = [rank and RankState.from_state_dict(rank) for rank in state["ranks"]]
        return replace(cls(**state), positions=positions, ranks=ranks)

    def next_position(self) -> Position:
        """Where the first loader continues, for a reader of the checkpoint that knows nothing of Lightning."""
        if self.stage == "between epochs":
            return Position(self.epoch)
        return Position(self.epoch + 1) if self.last else self.positions[0]


def own_state(checkpoint: dict[str, Any], name: str) -> dict[str, Any] | None:
    """A DataModule's state in a checkpoint. Lightning files it under the class's name, which can have changed."""
    states = [checkpoint.get(name), *checkpoint.values()]
    return next((state for state in states if isinstance(state, dict) and state.get("format") == FORMAT), None)
