"""What Lightning is in the middle of, read from the call stack.

A loader is not told who iterates it, and a checkpoint is not told which hook saves it. Both decide what
is right to do, and the stack is the only place that has them.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.data_connector import _check_dataloader_iterable

LOOP_HOOKS = ("on_train_epoch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end")
MODEL = "LightningModule"


def stack() -> list[FrameType]:
    """The frames of the caller and of all its callers, outermost first."""
    return [frame for frame, _ in walk_stack(sys._getframe(1))][::-1]


def probing_trainer() -> Trainer | None:
    """The Trainer that is checking a loader with `iter()`, which it does once to each that it is about to use."""
    for frame, _ in walk_stack(sys._getframe(1)):
        if frame.f_code is _check_dataloader_iterable.__code__ and frame.f_back is not None:
            return frame.f_back.f_locals["self"].trainer
    return None


def is_fetching_for_training(trainer: Trainer) -> bool:
    """Whether it is the training loop that asks for a batch, rather than, say, a callback that has a look."""
    fetches = (frame for frame in stack() if frame.f_code is _DataFetcher.__next__.__code__)
    return any(frame.f_locals["self"] is trainer.fit_loop._data_fetcher for frame in fetches)


def ranks_end_with_the_stage(trainer: Trainer) -> bool:
    """Whether the ranks are children that return to their parent, as under `ddp_spawn` and `ddp_notebook`."""
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


class RunningHook(NamedTuple):
    """One of the `LOOP_HOOKS`, the callback or model whose turn it is, and the hook's own arguments."""

    name: str
    owner: Any
    arguments: tuple[Any, ...]


def running_hook(trainer: Trainer, frames: Iterable[FrameType]) -> RunningHook | None:
    for frame in frames:
        if frame.f_code in (call._call_callback_hooks.__code__, call._call_lightning_module_hook.__code__):
            names = frame.f_locals
            if names["hook_name"] in LOOP_HOOKS and names["trainer"] is trainer:
                owner = names.get("callback") if "monitoring_callbacks" in names else trainer.lightning_module
                return RunningHook(names["hook_name"], owner, names["args"])
    return None


def _owners(trainer: Trainer, hook: str) -> list[Any]:
    """The callbacks and the model, in the order in which Lightning calls `hook` on them."""
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    late = [each for each in callbacks if hook == "on_train_epoch_end" and isinstance(each, EarlyStopping | Checkpoint)]
    return [*(each for each in callbacks if each not in late), trainer.lightning_module, *late]


def _name_of(owner: Any) -> str:
    return owner.state_key if isinstance(owner, Callback) else MODEL


def still_to_call(trainer: Trainer, hook: RunningHook, including_owner: bool) -> list[str]:
    """The names of the callbacks, and of the model, whose turn in a running hook has not come yet."""
    owners = _owners(trainer, hook.name)
    first = next((place + (not including_owner) for place, owner in enumerate(owners) if owner is hook.owner), 0)
    return [_name_of(owner) for owner in owners[first:] if not isinstance(owner, ProgressBar)]


@contextmanager
def muted(owners: Sequence[Any], hook: str, stand_in: Callable[..., None] | None = None) -> Iterator[None]:
    """Keeps Lightning from calling `hook` on these callbacks or models. It passes over one that is not callable.

    A method that is called whatever it is needs a `stand_in`.
    """
    before = [vars(owner).get(hook) for owner in owners]
    for owner in owners:
        setattr(owner, hook, stand_in)
    try:
        yield
    finally:
        for owner, own_hook in zip(owners, before, strict=True):
            delattr(owner, hook)
            if own_hook is not None:
                setattr(owner, hook, own_hook)


@contextmanager
def only_for(trainer: Trainer, hook: str, names: Sequence[str]) -> Iterator[None]:
    """Within this, Lightning calls `hook` only on those that `still_to_call` has named."""
    wanted, others = list(names), []
    for owner in reversed(_owners(trainer, hook)):
        if _name_of(owner) in wanted:
            wanted.remove(_name_of(owner))
        else:
            others.append(owner)
    with muted(others, hook):
        yield


def call_hooks(trainer: Trainer, hook: str, names: Sequence[str]) -> None:
    """Calls a hook without arguments on those that `still_to_call` has named."""
    with only_for(trainer, hook, names):
        call._call_callback_hooks(trainer, hook)
        call._call_lightning_module_hook(trainer, hook)


def call_model_hook(trainer: Trainer, hook: RunningHook) -> None:
    call._call_lightning_module_hook(trainer, hook.name, *hook.arguments)
