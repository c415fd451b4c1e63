"""Every use of Lightning's private state. Nothing outside this folder touches a name of Lightning's with an underscore.

Lightning has no public way to say where a resumed loop should continue, so a Trainer that runs our loaders has
some of its parts turned into subclasses of themselves. With other loaders those behave as they did before.
Each module gives its reasons, and `tests/core/lightning/test_internals.py` fails by name when Lightning
changes something that they rely on.
"""

from typing import Any, TypeVar

from lightning.pytorch import Trainer

from datamodules.core.lightning.internals.checkpoints import ResumingCheckpoints
from datamodules.core.lightning.internals.epoch_loop import ResumingEpochLoop
from datamodules.core.lightning.internals.fit_loop import ResumingFitLoop
from datamodules.core.lightning.internals.logged import ExactResults

Part = TypeVar("Part")


def attach(trainer: Trainer) -> None:
    """Gives a Trainer exact resume and exact logged means. A second call does nothing."""
    fit_loop = trainer.fit_loop
    if isinstance(fit_loop, ResumingFitLoop):
        return
    for loop in (fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        _extend(loop._results, ExactResults)
    _extend(trainer._checkpoint_connector, ResumingCheckpoints)
    _extend(fit_loop.epoch_loop, ResumingEpochLoop).take_over()
    _extend(fit_loop, ResumingFitLoop).take_over()


def _extend(part: Any, subclass: type[Part]) -> Part:
    """Makes `part` an instance of `subclass`. If it is of someone else's subclass already, it stays that too."""
    own = type(part)
    part.__class__ = subclass if issubclass(subclass, own) else type(own.__name__, (subclass, own), {})
    return part
