"""Lightning's `LearningRateFinder` and `BatchSizeFinder`, which must not search again in a resumed run.

They search when a fit starts, and then load a checkpoint of their own. By then Lightning has restored only the weights
from the user's checkpoint, and it forgets the rest. So a resumed run takes what they found from its save point.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_hasattr, lightning_setattr

from datamodules.core.errors import log
from datamodules.core.lightning.hparams import plain
from datamodules.core.lightning.internals import calls
from datamodules.core.lightning.internals.callbacks import of_kind

Finder = LearningRateFinder | BatchSizeFinder


def _finders(trainer: Trainer) -> list[Finder]:
    """Those of the `Tuner` are left out: it runs them in place of a fit."""
    finders: list[Finder] = [*of_kind(trainer, LearningRateFinder), *of_kind(trainer, BatchSizeFinder)]
    return [finder for finder in finders if not finder._early_exit]


def _tuned_names(trainer: Trainer) -> list[str]:
    """The attributes of the model or the DataModule that the finders set."""
    names = []
    for finder in _finders(trainer):
        if isinstance(finder, BatchSizeFinder):
            names.append(finder._batch_arg_name)
        elif finder._update_attr:
            names += [finder._attr_name] if finder._attr_name else ["lr", "learning_rate"]
    return [name for name in names if lightning_hasattr(trainer.lightning_module, name)]


def tuned_values(trainer: Trainer) -> dict[str, Any]:
    return {name: plain(lightning_getattr(trainer.lightning_module, name)) for name in _tuned_names(trainer)}


def restore_tuned_values(trainer: Trainer, values: Mapping[str, Any]) -> None:
    for name in _tuned_names(trainer):
        if name in values:
            lightning_setattr(trainer.lightning_module, name, values[name])
        else:
            log.warning("A resumed run does not search for %s, and its checkpoint holds no result of a search.", name)


@contextmanager
def without_searches(trainer: Trainer) -> Iterator[None]:
    """Within this, the finders do nothing. Whatever else a subclass does in its hooks still happens."""
    with ExitStack() as stack:
        for finder in _finders(trainer):
            search = "scale_batch_size" if isinstance(finder, BatchSizeFinder) else "lr_find"
            stack.enter_context(calls.muted([finder], search, lambda *_, **__: None))
        yield


def refuse_a_search_while_resuming(trainer: Trainer) -> None:
    """Loaders that are not from our DataModule first meet the Trainer within the search, too late to prevent it."""
    if trainer._checkpoint_connector._loaded_checkpoint:
        raise RuntimeError(
            "LearningRateFinder or BatchSizeFinder would start this resumed run afresh. Leave the callback out when "
            "you resume, or pass the DataModule itself to fit in place of its loaders."
        )
