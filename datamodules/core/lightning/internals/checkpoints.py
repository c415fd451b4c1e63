"""Adds the save point to each checkpoint, and finds a DataModule's state under any class name.

A callback could do neither for a checkpoint of weights alone, and would come too late to let the model end its batch.
"""

from dataclasses import replace
from typing import IO, Any

from lightning.fabric.utilities.cloud_io import _load
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from datamodules.core.lightning.internals import calls, finders
from datamodules.core.lightning.internals.fit_loop import SAVE_POINT, ResumingFitLoop
from datamodules.core.lightning.ranks import gather_states, go_on_alone
from datamodules.core.lightning.save_point import FORMAT, SavePoint, own_state
from datamodules.core.loading.position import Position


class ResumingCheckpoints(_CheckpointConnector):
    _saves = 0
    _alone = False
    """Whether this rank has failed, and has waited for the others in vain."""
    _resuming = False
    """Whether a fit has restored the weights from the user's checkpoint, and not yet the rest."""

    @property
    def _fit_loop(self) -> ResumingFitLoop:
        return self.trainer.fit_loop  # type: ignore[return-value]

    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        loop, frames = self._fit_loop, calls.stack()
        hook = calls.running_hook(self.trainer, frames)
        if hook is not None and hook.name == "on_train_batch_end" and loop.epoch_loop.loaders:
            loop.epoch_loop.end_batch_for_the_model(hook)
        checkpoint = super().dump_checkpoint(weights_only)
        if (point := loop.stored) is None and (point := loop.save_point(frames)) is not None:
            point = replace(point, ranks=[]) if weights_only else self._with_all_ranks(point)
        if point is not None:
            _write(replace(point, tuned=finders.tuned_values(self.trainer)), checkpoint, loop.loader_states)
            if (state := own_state(checkpoint, type(self.trainer.datamodule).__qualname__)) is not None:  # type: ignore[attr-defined]
                state |= {"position": point.next_position().state_dict(), "trainer_batches": point.total_steps}
        return checkpoint

    def _with_all_ranks(self, point: SavePoint) -> SavePoint:
        self._saves += 1
        (own,) = point.ranks
        assert own is not None
        place = [point.epoch, point.stage, point.total_steps]
        states, everyone_saves = gather_states(self.trainer, self._saves, place, own, wait=not self._alone)
        if not everyone_saves and self.trainer.interrupted:
            go_on_alone(self.trainer)
            self._alone = True
        return replace(point, ranks=states)

    def _restore_modules_and_callbacks(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        """This loads the user's checkpoint, and never one of a finder's own."""
        super()._restore_modules_and_callbacks(checkpoint_path, weights_only)
        self._resuming = bool(self._loaded_checkpoint) and self.trainer.state.fn == "fit"
        if self._resuming:
            self._fit_loop.while_loading.enter_context(finders.without_searches(self.trainer))

    def restore_training_state(self) -> None:
        super().restore_training_state()
        if self._resuming:
            self._resuming, point = False, self._fit_loop.stored
            self._fit_loop.while_loading.close()
            finders.restore_tuned_values(self.trainer, {} if point is None else point.tuned)

    def restore_datamodule(self) -> None:
        checkpoint, module = self._loaded_checkpoint, self.trainer.datamodule  # type: ignore[attr-defined]
        name = type(module).__qualname__
        if getattr(module, "state_format", None) == FORMAT and (state := own_state(checkpoint, name)) is not None:
            checkpoint[name] = state
            loader_states = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader")
            if "trainer_batches" in state and not any(SAVE_POINT in each for each in loader_states or []):
                _write(self._save_point_from_position(state), checkpoint, [state["position"]])
        super().restore_datamodule()

    def _save_point_from_position(self, state: dict[str, Any]) -> SavePoint:
        """The migration of a checkpoint from 0.1.0, which holds a position and a count of batches, and no more."""
        position, steps = Position.from_state_dict(state["position"]), state["trainer_batches"]
        optimizer_steps = self._loaded_checkpoint["global_step"]
        return SavePoint(
            position.epoch,
            "batch" if position.done else "between epochs",
            [position],
            total_steps=steps,
            optimizer_steps=optimizer_steps,
            logged_steps=optimizer_steps if self.trainer.lightning_module.automatic_optimization else steps,
            loaded_in=position.epoch,
        )


def _write(point: SavePoint, checkpoint: dict[str, Any], loader_states: list[dict[str, Any]]) -> None:
    """Puts the save point into the state of our first loader, and the right epoch into Lightning's counters."""
    loop = checkpoint["loops"]["fit_loop"]
    states = list(loop["state_dict"].get("combined_loader") or loader_states)
    if (ours := next((number for number, state in enumerate(states) if "legs" in state), None)) is not None:
        states[ours] = states[ours] | {SAVE_POINT: point.state_dict()}
        loop["state_dict"]["combined_loader"] = states
        if not (point.last and point.end_hooks is not None):
            counters = ResumingFitLoop.epoch_counters(point)
            loop["epoch_progress"] = {"total": counters.state_dict(), "current": counters.state_dict()}


def read_checkpoint(file: Any | IO[bytes], weights_only: bool | None) -> dict[str, Any]:
    """A checkpoint from wherever `load_from_checkpoint` takes one."""
    if hasattr(file, "seek"):
        file.seek(0)
    return _load(file, "cpu", weights_only)
