"""Lightning's own callbacks whose effect on a run is not all in their `state_dict`."""

from typing import Any, TypeVar

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import BaseFinetuning, EarlyStopping, StochasticWeightAveraging
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from torch.nn.modules.batchnorm import _BatchNorm

from datamodules.core.errors import log
from datamodules.core.lightning.running_statistics import RunningStatistics
from datamodules.core.lightning.save_point import SavePoint

Kind = TypeVar("Kind", bound=Callback)


def of_kind(trainer: Trainer, kind: type[Kind]) -> list[Kind]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def early_stopping_states(trainer: Trainer) -> dict[str, dict[str, Any]]:
    return {callback.state_key: callback.state_dict() for callback in of_kind(trainer, EarlyStopping)}


def restore_early_stopping(trainer: Trainer, point: SavePoint) -> None:
    """Lightning forgets that early stopping has asked it to stop."""
    for callback in of_kind(trainer, EarlyStopping):
        if callback.state_key in point.early_stopping:
            callback.load_state_dict(point.early_stopping[callback.state_key])
        if callback.stopping_reason != EarlyStoppingReason.NOT_STOPPED:
            log.warning("Early stopping had ended this run. To train on, resume it without that callback.")
            trainer.should_stop = True


def thawed_modules(trainer: Trainer) -> list[str]:
    """The modules whose own parameters are all being trained, if a fine-tuning callback decides that."""
    if not of_kind(trainer, BaseFinetuning):
        return []
    modules = trainer.lightning_module.named_modules()
    return [name for name, module in modules if {x.requires_grad for x in module.parameters(recurse=False)} == {True}]


def restore_thawed_modules(trainer: Trainer, point: SavePoint) -> None:
    """A fine-tuning callback freezes its modules at every start, and thaws them only in the epoch that it names."""
    if of_kind(trainer, BaseFinetuning):
        thawed = set(point.thawed) - set(thawed_modules(trainer))
        for name, module in trainer.lightning_module.named_modules():
            if name in thawed:
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad = True
                if isinstance(module, _BatchNorm):
                    module.track_running_stats = True


def reenter_weight_averaging(trainer: Trainer, point: SavePoint) -> None:
    """Stochastic weight averaging makes its scheduler, and begins its pass for batch norm, at an epoch's start only.

    It averages once an epoch, however often it is called. But it clears the statistics, so those are put back.
    """
    for callback in of_kind(trainer, StochasticWeightAveraging):
        if callback.state_key not in point.start_hooks:
            statistics = RunningStatistics(trainer.lightning_module)
            statistics.copy()
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
            statistics.restore(statistics.copies)
