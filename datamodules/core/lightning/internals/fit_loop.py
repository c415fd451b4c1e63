"""The loop over epochs, which finishes an interrupted epoch before it carries on as Lightning's own.

Lightning's own resume skips the hooks and the scheduler step that were due at the end of an epoch, takes an
epoch that `max_steps` cut short for a whole one, and under `max_steps` takes every resume for mid-epoch.
"""

import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from traceback import walk_tb
from types import FrameType
from typing import Any

from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.loops.progress import _ProcessedTracker

from datamodules.core.lightning.internals import callbacks, calls, finders, logged
from datamodules.core.lightning.internals.epoch_loop import Resumable, ResumingEpochLoop
from datamodules.core.lightning.metric_states import MetricStates
from datamodules.core.lightning.running_statistics import RunningStatistics
from datamodules.core.lightning.save_point import RankState, SavePoint
from datamodules.core.loading.position import Position

SAVE_POINT = "save_point"
"""The key within a loader's state. Only that part of a checkpoint outlasts loading, until a bare loader is seen."""


class ResumingFitLoop(_FitLoop):
    """With none of our loaders, it is Lightning's own loop."""

    epoch_loop: ResumingEpochLoop
    stored: SavePoint | None
    """The place that a checkpoint names, until the run has returned to it."""
    ended_at: SavePoint | None
    """The place at which the last run ended or failed."""
    loader_states: list[dict[str, Any]]
    """The states of all training loaders, for a checkpoint that is saved when Lightning no longer has them."""
    while_loading: ExitStack
    """What holds from the loading of a checkpoint's weights until its training state is restored, or the fit fails."""
    _following: bool
    """Whether a run with our loaders is under way."""
    _in_epoch: bool
    _end_hooks_called: bool
    _given_accumulation: int

    def take_over(self) -> None:
        """In place of a constructor, since the loop exists already."""
        self._following, self.while_loading = False, ExitStack()
        self._note_loaded_states()

    def on_load_checkpoint(self, state_dict: dict[str, Any]) -> None:
        super().on_load_checkpoint(state_dict)
        self._note_loaded_states()

    def _note_loaded_states(self) -> None:
        self.loader_states = list(self._combined_loader_states_to_load)
        points = [state[SAVE_POINT] for state in self.loader_states if SAVE_POINT in state]
        self.stored = SavePoint.from_state_dict(points[0]) if points else None
        self.ended_at = None

    def _our_loaders(self) -> list[Resumable]:
        loaders = [] if self._combined_loader is None else self._combined_loader.flattened
        return [loader for loader in loaders if isinstance(loader, Resumable)]

    def _load_combined_loader_states(self) -> None:
        """Lightning would offer the state of our loader to a stock one that has taken its place, and fail."""
        if not self._our_loaders():
            states = self._combined_loader_states_to_load
            self._combined_loader_states_to_load = [state for state in states if "legs" not in state]
        super()._load_combined_loader_states()

    # Starting

    def run(self) -> None:
        """A second `fit` of the same model on the same data finishes the epoch that the first left unfinished."""
        if (point := self.ended_at) is not None and point.stage != "between epochs":
            self.setup_data()
            same_data = [x.cursor for x in self._our_loaders()] == [x.cursor for x in self.epoch_loop.loaders]
            if same_data and self.epoch_loop.statistics.model is self.trainer.lightning_module:
                self.stored = replace(point, ranks=point.ranks * self.trainer.world_size)
                self.epoch_progress.current = self.epoch_counters(point)
        self.ended_at = None
        super().run()

    @staticmethod
    def epoch_counters(point: SavePoint) -> _ProcessedTracker:
        begun = point.epoch + (point.stage != "between epochs")
        return _ProcessedTracker(ready=begun, started=begun, processed=point.epoch, completed=point.epoch)

    @property
    def skip(self) -> bool:
        """A run that has reached its limit still does what was due there."""
        point = self.stored
        if point is None or not self._our_loaders() or point.stage == "between epochs":
            return super().skip
        return self.max_batches == 0 or (self.max_epochs not in (None, -1) and point.epoch >= self.max_epochs)

    def reset(self) -> None:
        self.epoch_loop.loaders = self._our_loaders()
        if not self.epoch_loop.loaders:
            self.stored = None
        elif self.stored is None and self.is_resuming:
            self.stored = self._after_a_stored_epoch()
        if self.stored is not None:  # keeps Lightning from correcting counters that are about to be replaced
            _Loop.restarting.fset(self, False)  # type: ignore[attr-defined]
            self._loaded_from_state_dict = False
        super().reset()

    def _after_a_stored_epoch(self) -> SavePoint | None:
        """The place of a checkpoint from 0.1.0 that holds bare loaders, if it was saved after an epoch."""
        start = Position(self.epoch_progress.current.processed)  # type: ignore[attr-defined]
        positions = [Position.from_state_dict(state) for state in self.loader_states if "legs" in state]
        if start not in positions:
            return None
        return SavePoint(
            epoch=start.epoch,
            stage="between epochs",
            positions=[],
            total_steps=self.epoch_loop.batch_progress.total.ready,
            optimizer_steps=self.epoch_loop.global_step,
            logged_steps=self.epoch_loop._batches_that_stepped,
            loaded_in=start.epoch,
        )

    def on_run_start(self) -> None:
        if self.epoch_loop.loaders:
            finders.refuse_a_search_while_resuming(self.trainer)
            self._follow()
        super().on_run_start()
        if (point := self.stored) is not None:
            self._resume(point)

    def _follow(self) -> None:
        loop, environment = self.epoch_loop, self.trainer._accelerator_connector.cluster_environment
        loop.statistics, loop.earlier_totals = RunningStatistics(self.trainer.lightning_module), {}
        loop.metric_states = MetricStates(self.trainer.lightning_module)
        loop.signals.install([signal.SIGINT, getattr(environment, "requeue_signal", None) or signal.SIGINT])
        loop.begin_epoch()
        self._given_accumulation = self.trainer.accumulate_grad_batches
        self._following, self._in_epoch, self._end_hooks_called = True, False, False

    # Following the loop

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """A checkpoint that is saved after an exception needs the place at which that was raised."""
        try:
            yield
        except BaseException as error:
            if self._following:
                self._end([frame for frame, _ in walk_tb(error.__traceback__)], failed=True)
            raise

    def on_advance_start(self) -> None:
        with self._noting_failure():
            if self._following:
                self.setup_data()
                self._begin_epoch()
            super().on_advance_start()

    def _begin_epoch(self) -> None:
        self.epoch_loop.loaders = self._our_loaders()
        self.epoch_loop.begin_epoch()
        if not self.restarted_mid_epoch:  # else Lightning resumes by itself, from a loader's state alone
            for loader in self.epoch_loop.loaders:
                loader.cursor.seek(Position(self.trainer.current_epoch))
        self._in_epoch, self._end_hooks_called = True, False

    def advance(self) -> None:
        self.stored = None
        with self._noting_failure():
            super().advance()

    def on_advance_end(self) -> None:
        if not self._following:
            return super().on_advance_end()
        results, earlier = self.epoch_loop._results, self.epoch_loop.earlier_totals
        created = logged.add_totals(self.trainer, results, earlier, self.epoch_loop.metric_states) if earlier else []
        self.epoch_loop.earlier_totals, self._end_hooks_called = {}, True
        with self._noting_failure():
            cut_short = self.save_point([]) if not self.epoch_loop.batch_progress.is_last_batch else None
            epoch = self.trainer.current_epoch
            try:
                super().on_advance_end()
            finally:
                if self.epoch_progress.current.completed > epoch:  # Lightning raises for a SIGTERM after that
                    for key in created:
                        del results[key]
                    self._in_epoch, self.ended_at = False, cut_short
        return None

    def on_run_end(self) -> None:
        if self._following:
            self._end([], failed=False)
        super().on_run_end()

    def _end(self, frames: Sequence[FrameType], failed: bool) -> None:
        self.ended_at = self.save_point(frames, failed)
        self.loader_states = [] if self._combined_loader is None else self._combined_loader._state_dicts()
        self._following = False
        self.epoch_loop.signals.uninstall()

    def teardown(self) -> None:
        self._following = False
        self.epoch_loop.signals.uninstall()
        self.while_loading.close()
        super().teardown()

    def save_point(self, frames: Sequence[FrameType], failed: bool = False) -> SavePoint | None:
        """Where a run from a checkpoint of this moment must continue, with this rank's state alone.

        A hook that saves has had its turn. One that has failed has not.
        """
        if not self._following or not self.epoch_loop.loaders or (self.ended_at is not None and not self._in_epoch):
            return self.ended_at
        hook = calls.running_hook(self.trainer, frames)
        due = [] if hook is None else calls.still_to_call(self.trainer, hook, including_owner=failed)
        point = self.epoch_loop.save_point(hook, due) if self._in_epoch else self.epoch_loop.between_epochs()
        batches = [loader.current_batches() for loader in self.epoch_loop.loaders]
        accumulation = self.trainer.accumulate_grad_batches
        val_loaded_in = self.epoch_loop.val_loop._last_val_dl_reload_epoch
        return replace(
            point,
            shapes=[[each.global_size, each.steps()] for each in batches],
            loaded_in=int(self._last_train_dl_reload_epoch),
            val_loaded_in=None if val_loaded_in < 0 else int(val_loaded_in),
            accumulation=None if accumulation == self._given_accumulation else accumulation,
            end_hooks=due if self._in_epoch and self._end_hooks_called else None,
            metrics=logged.latest_metrics(self.trainer),
            thawed=callbacks.thawed_modules(self.trainer),
        )

    # Continuing from a place

    def _resume(self, point: SavePoint) -> None:
        """Returns to `point`. If that is within an epoch, runs the rest of the epoch."""
        trainer, device = self.trainer, self.trainer.strategy.root_device
        own = self._own_state(point)
        self._reload_as_in(point.loaded_in)
        if point.val_loaded_in is not None:
            self.epoch_loop.val_loop._last_val_dl_reload_epoch = point.val_loaded_in
        self.epoch_progress.current, self.epoch_progress.total = self.epoch_counters(point), self.epoch_counters(point)
        self.epoch_loop.set_totals(point)
        self.epoch_loop.begin_epoch()
        logged.restore_metrics(trainer, point.metrics)
        trainer.accumulate_grad_batches = point.accumulation or trainer.accumulate_grad_batches
        callbacks.restore_early_stopping(trainer, point)
        callbacks.restore_thawed_modules(trainer, point)
        if own is not None:
            self.epoch_loop.metric_states.restore(own.metric_states)
            own.generators.restore(device)
        if point.stage != "between epochs":
            self._finish_epoch(self._renumbered(point), own)
        self.stored = None
        self.on_iteration_done()
        self._resuming_from_checkpoint = False

    def _own_state(self, point: SavePoint) -> RankState | None:
        """This rank's state, if the run has as many ranks as before."""
        if len(point.ranks) != self.trainer.world_size or (own := point.ranks[self.trainer.global_rank]) is None:
            return None
        # All ranks must reduce the same totals.
        return own if all(point.ranks) else replace(own, totals={}, metric_states={})

    def _reload_as_in(self, epoch: int) -> None:
        """Calls `train_dataloader` again as in the epoch of its last call, for settings that follow the epoch."""
        reloads = self.trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        if reloads and self._last_train_dl_reload_epoch != epoch:
            self.epoch_progress.current.completed, self._combined_loader = epoch, None
            self.setup_data()
            self.epoch_loop.loaders = self._our_loaders()

    def _renumbered(self, point: SavePoint) -> SavePoint:
        """`point` in steps of the present loaders, which may have another batch size or other rows."""
        batches = [loader.current_batches() for loader in self.epoch_loop.loaders]
        unchanged = point.shapes == [[each.global_size, each.steps()] for each in batches]
        if unchanged or len(point.positions) != len(batches):
            return replace(point, last=point.last or point.step >= self.max_batches)
        longest, position = max(zip(batches, point.positions, strict=True), key=lambda pair: pair[0].steps())
        step = longest.steps() - longest.steps(position)
        last = point.last or step >= self.max_batches
        step = int(self.max_batches) if last else step
        validated = {0: point.validated[0]} if 0 in point.validated else {}
        return replace(point, step=step, fetched=step, last=last, validated=validated)

    def _finish_epoch(self, point: SavePoint, own: RankState | None) -> None:
        loop = self.epoch_loop
        with self._noting_failure():
            self._restart_stage = RestartStage.RESTARTED_MID_EPOCH
            super().on_advance_start()  # which then only tells other loaders the epoch
            callbacks.reenter_weight_averaging(self.trainer, point)
            loop.statistics.restore(point.buffers)
            loop.return_to(point, own)
            loop.earlier_totals = {} if own is None else own.totals
            self._in_epoch, self.stored = True, None
            calls.call_hooks(self.trainer, "on_train_epoch_start", point.start_hooks)
        self.advance()
        trained_on = loop.batch_progress.current.ready > point.step
        if trained_on or point.end_hooks is None:
            self.on_advance_end()
            return
        self._skip_backward = False  # weight averaging's own hook for this may not be due any more
        with (
            calls.only_for(self.trainer, "on_train_epoch_end", point.end_hooks),
            loop.without_schedulers(point.stepped_schedulers),
        ):
            self.on_advance_end()
