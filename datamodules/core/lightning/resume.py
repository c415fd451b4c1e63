"""Keeps the DataModule's position and Lightning's loop counters in step, across a checkpoint.

Lightning's counters come back wrong from several save points: the last batch of an epoch, a stop by
`max_steps`, the middle of a gradient accumulation, or any of them with another batch size. So the
position is the truth, and the counters in a checkpoint are rewritten from it before Lightning reads them.
"""

from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.core.loading.schedule import START, Position

if TYPE_CHECKING:
    from datamodules.core.lightning.module import DataModule

FORMAT = "datamodules"
_STAGES = ("ready", "started", "processed", "completed")


def position_state(position: Position) -> dict[str, Any]:
    return {"epoch": position.epoch, "legs": [list(leg) for leg in position.legs]}


def position_from_state(state: dict[str, Any]) -> Position:
    return Position(state["epoch"], tuple((size, rows) for size, rows in state["legs"]))


class ResumeCallback(Callback):
    """Added to the Trainer by `DataModule.setup`. It moves the position on at each optimizer step.

    Batches whose gradients have not been applied yet are not in a checkpoint, so they do not count as
    done, and a resumed run is given them again.
    """

    def __init__(self, module: "DataModule") -> None:
        self.module = module
        self._position, self._batches = START, 0
        self._unapplied = 0
        self._resumed_between_epochs = False

    @classmethod
    def attach(cls, module: "DataModule", trainer: Trainer) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        own = next((callback for callback in callbacks if isinstance(callback, cls)), None)
        if own is None:
            callbacks.insert(0, cls(module))  # ahead of every callback that may save
        else:
            own.module = module

    def _active(self, trainer: Trainer) -> bool:
        return trainer.datamodule is self.module  # type: ignore[attr-defined]

    def _mark(self, trainer: Trainer) -> None:
        self._position = self.module.cursor.position
        self._batches = trainer.fit_loop.total_batch_idx + 1
        self._unapplied = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._active(trainer) and stage == "fit":
            self.module.cursor.seek(Position(trainer.current_epoch))
            self._mark(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._resumed_between_epochs:  # under `max_steps`, Lightning takes every resume as mid-epoch
            trainer.fit_loop.epoch_loop.restarting = self._resumed_between_epochs = False

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._active(trainer) or (lap := self.module.cursor.lap) is None:
            return
        self._unapplied += 1
        if trainer.is_last_batch:
            lap.finish()
        elif (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            lap.steps += self._unapplied
        else:
            return
        self._mark(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._active(trainer) and trainer.is_last_batch and (lap := self.module.cursor.lap) is not None:
            lap.finish()  # the model may have ended the epoch from `on_train_batch_start`
            self._mark(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.module.teardown()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._active(trainer):  # a plain loop may have moved the DataModule on since `fit`
            state = checkpoint[type(self.module).__qualname__]
            state |= {"position": position_state(self._position), "trainer_batches": self._batches}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if not self._active(trainer):
            return
        own = type(self.module).__qualname__
        keys = [key for key, value in checkpoint.items() if isinstance(value, dict) and value.get("format") == FORMAT]
        if not keys:
            return
        state = checkpoint[own if own in keys else keys[0]]
        if own not in keys:  # Lightning looks by class name, so it misses a subclass or a renamed class
            self.module.load_state_dict(state)
        if trainer.state.fn == "fit" and "trainer_batches" in state:
            self._batches = state["trainer_batches"]
            stepped = checkpoint["global_step"] if pl_module.automatic_optimization else self._batches
            self._rewrite(checkpoint["loops"]["fit_loop"], stepped)

    def _rewrite(self, loop: dict[str, Any], stepped: int) -> None:
        """Writes one of the two states that Lightning resumes rightly: between epochs, or after a batch."""
        schedule, cursor = self.module.train_dataloader().schedule(), self.module.cursor
        if not schedule.steps(cursor.position):
            cursor.seek(Position(cursor.position.epoch + 1))
        self._position = cursor.position
        epoch, step = cursor.position.epoch, schedule.steps() - schedule.steps(cursor.position)
        within = int(step > 0)
        self._resumed_between_epochs = not within

        def counts(*values: int) -> dict[str, int]:
            return dict(zip(_STAGES, values, strict=True))

        epochs = counts(epoch + within, epoch + within, epoch, epoch)
        loop["epoch_progress"] = {"total": epochs, "current": epochs}
        loop["epoch_loop.batch_progress"] = {
            "total": counts(*[self._batches] * 3, self._batches - within),
            "current": counts(step, step, step, step - within),
            "is_last_batch": False,
        }
        idle = counts(0, 0, 0, 0)
        loop["epoch_loop.val_loop.batch_progress"] = {"total": idle, "current": idle, "is_last_batch": False}
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] = stepped - within
