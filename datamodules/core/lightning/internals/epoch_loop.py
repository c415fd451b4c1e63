"""The loop over an epoch's batches, which knows at every moment where a resumed run would have to continue.

Lightning infers that from its counters when it loads them, and gets many places wrong: it skips a validation or
a scheduler step that was due, repeats a batch that was applied, and loses gradients that were not. This loop
notes each stage as it passes, and re-enters at that stage.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.loops.progress import _ProcessedTracker
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from datamodules.core.generators import GeneratorStates
from datamodules.core.lightning.internals import callbacks, calls, logged
from datamodules.core.lightning.metric_states import MetricStates
from datamodules.core.lightning.running_statistics import RunningStatistics
from datamodules.core.lightning.save_point import RankState, SavePoint, Stage
from datamodules.core.lightning.signals import HeldSignals
from datamodules.core.loading.position import Batches, Cursor, Position


@runtime_checkable
class Resumable(Protocol):
    """One of our training loaders."""

    cursor: Cursor

    def current_batches(self) -> Batches: ...


class ResumingEpochLoop(_TrainingEpochLoop):
    """With none of our loaders in `loaders`, it is Lightning's own loop."""

    loaders: Sequence[Resumable]
    signals: HeldSignals
    statistics: RunningStatistics
    metric_states: MetricStates
    resume_from: SavePoint | None
    earlier_totals: logged.Totals
    """What the steps before a resume have logged for this epoch."""
    _stage: Stage
    _before_batches: SavePoint | None
    """The place before the batches whose gradients have not been applied, if there are any."""
    _before_validation: RankState | None
    """This rank's state before the validation that is running, which would come again."""
    _validations: dict[int, tuple[list[str], GeneratorStates | None]]
    """By step: those whose `on_validation_end` is due, and the generators after the validation."""
    _stopped_at: SavePoint | None
    """The place at which a limit has ended the run in mid-epoch."""
    _resting: Sequence[int] = ()
    """The schedulers that had stepped before a checkpoint, and must not step again."""
    _until_batch_end: ExitStack

    def take_over(self) -> None:
        """In place of a constructor, since the loop exists already."""
        self.loaders, self.signals, self.resume_from, self.earlier_totals = [], HeldSignals(), None, {}
        self._until_batch_end = ExitStack()

    def begin_epoch(self) -> None:
        self._stage, self._before_batches, self._stopped_at = "epoch start", None, None
        self._before_validation, self._validations = None, {}
        self._note_counters()

    def _note_counters(self) -> None:
        """Notes what a batch starts from, so that it can be told later how far the batch has come."""
        self._first_optimizer_step, self._logged_steps = self.global_step, self._batches_that_stepped
        self._scheduler_epochs: list[Any] = self._last_epochs()
        self._stepped = False

    def _last_epochs(self) -> list[Any]:
        return [getattr(config.scheduler, "last_epoch", None) for config in self.trainer.lr_scheduler_configs]

    # Following the loop

    def run(self, data_fetcher: _DataFetcher) -> None:
        if not self.loaders:
            return super().run(data_fetcher)
        if (point := self.resume_from) is None:
            super().run(data_fetcher)
        else:
            self.resume_from = None
            self._continue(point, data_fetcher)
        if self.done and not self._num_ready_batches_reached():
            self._note_stop(self.save_point())
        else:
            self.batch_progress.is_last_batch = True  # also where the loader or the model has ended the epoch
            self._before_batches = None
        self._stage = "batch"
        self._note_counters()
        return None

    def on_run_start(self, data_fetcher: _DataFetcher) -> None:
        """Lightning may keep the iterator that it made while setting up. If that has read ahead, it must go."""
        kept = self.trainer.current_epoch == 0 or self.trainer.fit_loop.is_resuming or self.restarting
        if self.loaders and kept and data_fetcher.length is None:
            for loader in self.loaders:
                loader.cursor.seek(loader.cursor.start)
            iter(data_fetcher)
        super().on_run_start(data_fetcher)

    def advance(self, data_fetcher: _DataFetcher) -> None:
        if not self.loaders:
            return super().advance(data_fetcher)
        if self._before_batches is None:
            self._stage = "batch"
            self._note_counters()
            self.statistics.copy()
            self._before_batches = self._present()
        with self._watching_the_optimizers(), self._until_batch_end:
            super().advance(data_fetcher)
            self._stage = "validation"
        return None

    @contextmanager
    def _watching_the_optimizers(self) -> Iterator[None]:
        def before_step(*_: Any) -> None:
            self.signals.holding = True

        def after_step(optimizer: Any, *_: Any) -> None:
            if any(optimizer is own for own in self.trainer.optimizers):
                self._stepped, self._stage, self._before_batches = True, "schedulers", None

        with register_optimizer_step_pre_hook(before_step), register_optimizer_step_post_hook(after_step):
            try:
                yield
            except StopIteration:
                self.signals.release()
                raise
        self.signals.release()

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        """Lightning calls this right after each batch, and again right after the batch's validation."""
        if not self.loaders:
            return super().update_lr_schedulers(interval, update_plateau_schedulers)
        if interval == "step" and not update_plateau_schedulers:
            self._stage = "schedulers"
            if not self._gradients_wait():
                self._before_batches = None
        elif interval == "step" and self._before_validation is not None:
            self._before_validation = None
            self.statistics.keep_what_validation_changed()
            self._validations[self.batch_progress.current.ready] = [], self._generators()
        return super().update_lr_schedulers(interval, update_plateau_schedulers)

    def _gradients_wait(self) -> bool:
        """Whether the batch that has just run left gradients that no optimizer has applied."""
        if self.trainer.lightning_module.automatic_optimization:
            return self._should_accumulate()
        groups = (group for optimizer in self.trainer.optimizers for group in optimizer.param_groups)
        return not self._stepped and any(value.grad is not None for group in groups for value in group["params"])

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        if not self.loaders:
            return super().on_advance_end(data_fetcher)
        if (done := self._validations.get(self.batch_progress.current.ready)) is not None:
            self._finish_validation(*done)
        elif self._should_check_val_fx(data_fetcher):
            if not self._is_scheduled_validation(data_fetcher):
                self._note_stop(self.save_point())
            self._before_validation = self._rank_state()
            self.statistics.watch_validation()
        return super().on_advance_end(data_fetcher)

    def _is_scheduled_validation(self, data_fetcher: _DataFetcher) -> bool:
        """Lightning also validates when a run is told to stop, which an unbroken run would not do there."""
        should_stop, self.trainer.should_stop = self.trainer.should_stop, False
        scheduled = self._should_check_val_fx(data_fetcher)
        self.trainer.should_stop = should_stop
        return scheduled or self._num_ready_batches_reached()

    def _note_stop(self, point: SavePoint) -> None:
        """Lightning ends the epoch here, with its hooks. A run that continues must not feel those."""
        if self._stopped_at is None:
            self._stopped_at = replace(point, early_stopping=callbacks.early_stopping_states(self.trainer))

    def end_batch_for_the_model(self, hook: calls.RunningHook) -> None:
        """Runs the model's `on_train_batch_end` ahead of its turn, so that a checkpoint holds what it does.

        Lightning calls it after the callbacks that save, and it cannot be made up for later without its batch.
        """
        model = self.trainer.lightning_module
        if hook.owner is not model and callable(model.on_train_batch_end):
            calls.call_model_hook(self.trainer, hook)
            self._until_batch_end.enter_context(calls.muted([model], hook.name))

    # The place that has been reached

    def _generators(self) -> GeneratorStates:
        return GeneratorStates.capture(self.trainer.strategy.root_device)

    def _rank_state(self) -> RankState:
        """Lightning resets the metrics that a validation logs only after its last hook, so those are left out."""
        totals = logged.joined(self.earlier_totals, logged.running_totals(self._results, self.metric_states))
        states = self.metric_states.capture(without=logged.metric_objects(self.val_loop._results))
        return RankState(self._generators(), totals, states)

    def _present(self) -> SavePoint:
        """The counters and this rank's state as they are now."""
        fetcher = self.trainer.fit_loop._data_fetcher
        unused = len(getattr(fetcher, "batches", ()))  # Lightning reads ahead of a loader that has no length
        begun = self._stage != "epoch start"
        return SavePoint(
            epoch=self.trainer.current_epoch,
            stage=self._stage,
            positions=[loader.cursor.reached(unused) for loader in self.loaders],
            step=self.batch_progress.current.ready if begun else 0,
            fetched=fetcher.fetched - unused if begun and fetcher is not None else 0,
            last=begun and self._num_ready_batches_reached(),
            total_steps=self.batch_progress.total.ready,
            optimizer_steps=max(self.global_step, self._first_optimizer_step + self._stepped),
            logged_steps=self._logged_steps,
            ranks=[self._before_validation or self._rank_state()],
        )

    def between_epochs(self) -> SavePoint:
        """The place before the epoch that has not begun yet."""
        return SavePoint(
            epoch=self.trainer.current_epoch,
            stage="between epochs",
            positions=[],
            total_steps=self.batch_progress.total.ready,
            optimizer_steps=self.global_step,
            logged_steps=self._batches_that_stepped,
            ranks=[replace(self._rank_state(), totals={})],
        )

    def save_point(self, hook: calls.RunningHook | None = None, due: Sequence[str] = ()) -> SavePoint:
        """Where to continue from. `hook` is running, and `due` names those who have not had their turn in it."""
        name = hook and hook.name
        if self._stopped_at is not None:
            return replace(self._stopped_at, stepped_schedulers=list(range(len(self._scheduler_epochs))))
        point, validations = self._before_batches, dict(self._validations)
        if name == "on_validation_end":
            self.statistics.keep_what_validation_changed()
            validations[self.batch_progress.current.ready] = list(due), self._generators()
        if point is None:
            point = self._present()
            if name == "on_validation_end":
                point.ranks = [self._rank_state()]
            point.stage = "validation" if name == "on_train_batch_end" else point.stage
            epochs = zip(self._last_epochs(), self._scheduler_epochs, strict=False)
            point.stepped_schedulers = [number for number, (now, before) in enumerate(epochs) if now != before]
        else:
            point = replace(point, buffers={key: value.clone() for key, value in self.statistics.copies.items()})
        ahead = {step - point.step: done for step, done in validations.items() if step >= point.step}
        generators = {offset: states for offset, (_, states) in ahead.items() if offset and states is not None}
        (own,) = point.ranks
        assert own is not None
        return replace(
            point,
            validated={offset: names for offset, (names, _) in ahead.items()},
            start_hooks=list(due) if name == "on_train_epoch_start" else [],
            ranks=[replace(own, after_validation=generators)],
        )

    # Continuing from a place

    def _continue(self, point: SavePoint, data_fetcher: _DataFetcher) -> None:
        """Does what was due after the last batch that is done, and then runs the rest of the epoch."""
        self.on_run_start(data_fetcher)
        data_fetcher.fetched, data_fetcher.done = point.fetched + len(getattr(data_fetcher, "batches", ())), point.last
        if point.stage in ("schedulers", "validation"):
            self._stage = point.stage
            self.trainer._logger_connector.on_batch_start(None)
            with self.without_schedulers(point.stepped_schedulers):
                if point.stage == "schedulers":
                    self._step_schedulers()
                self._stage = "validation"
                self.on_advance_end(data_fetcher)
        while not self.done:
            try:
                self.advance(data_fetcher)
                self.on_advance_end(data_fetcher)
            except StopIteration:
                break

    def _step_schedulers(self) -> None:
        super().update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._num_ready_batches_reached():
            super().update_lr_schedulers("epoch", update_plateau_schedulers=False)

    @contextmanager
    def without_schedulers(self, numbers: Sequence[int]) -> Iterator[None]:
        """Within this, those learning-rate schedulers do not step."""
        self._resting = numbers
        try:
            yield
        finally:
            self._resting = ()

    def _update_learning_rates(self, interval: str, update_plateau_schedulers: bool) -> None:
        strategy = self.trainer.strategy
        configs = strategy.lr_scheduler_configs
        if self._resting:
            strategy.lr_scheduler_configs = [each for number, each in enumerate(configs) if number not in self._resting]
        try:
            super()._update_learning_rates(interval, update_plateau_schedulers)
        finally:
            strategy.lr_scheduler_configs = configs

    def _finish_validation(self, due: list[str], generators: GeneratorStates | None) -> None:
        """In place of a validation that ran before the checkpoint: its effect on the generators, and its last hooks."""
        if generators is not None:
            generators.restore(self.trainer.strategy.root_device)
        self.trainer.validating = True
        self.statistics.watch_validation()
        calls.call_hooks(self.trainer, "on_validation_end", due)
        self.statistics.keep_what_validation_changed()
        self.trainer.training = True
        self._validations[self.batch_progress.current.ready] = [], generators and self._generators()
        self._skip_next_val = True

    def return_to(self, point: SavePoint, own: RankState | None) -> None:
        """Sets the counters, the loaders and the notes of this loop to a place within an epoch."""
        self.batch_progress.current = _ProcessedTracker(*[point.step] * 4)
        self.batch_progress.is_last_batch = point.last
        self.begin_epoch()
        self._stage = point.stage
        for number in point.stepped_schedulers:
            self._scheduler_epochs[number : number + 1] = ["stepped"]
        later = {} if own is None else own.after_validation
        self._validations = {point.step + offset: (due, later.get(offset)) for offset, due in point.validated.items()}
        positions = point.positions if len(point.positions) == len(self.loaders) else []
        for number, loader in enumerate(self.loaders):
            loader.cursor.seek(positions[number] if positions else Position(point.epoch))
        self.resume_from = point

    def set_totals(self, point: SavePoint) -> None:
        """Sets the counters that run over all epochs."""
        self.batch_progress.total = _ProcessedTracker(*[point.total_steps] * 4)
        self._batches_that_stepped = point.logged_steps
        automatic = self.trainer.lightning_module.automatic_optimization
        steps = self.automatic_optimization.optim_progress.optimizer.step
        total = (steps if automatic else self.manual_optimization.optim_step_progress).total
        total.ready = total.completed = point.optimizer_steps
