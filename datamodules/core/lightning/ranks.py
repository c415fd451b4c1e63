"""This process's place among the ranks, and what the ranks tell each other."""

import io
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
import torch.distributed as distributed
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from datamodules.core.errors import DataError
from datamodules.core.lightning.save_point import RankState

PATIENCE = 120.0  # seconds to wait for ranks that are expected to come
BRIEF_PATIENCE = 5.0  # seconds to wait for ranks that may well be busy with something else
LARGEST_MESSAGE = 1 << 22  # bytes; the process group's store refuses a value of more than 8 MiB

Fingerprint = dict[str, Any]

_comparisons = count()


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


@dataclass(frozen=True)
class Placement:
    """Which share of each batch this process takes, how many ranks share its machine, and where batches go."""

    rank: int = 0
    world: int = 1
    local_ranks: int = 1
    device: torch.device | None = None
    moved_by_model: bool = False
    """Whether the model has transfer hooks of its own, which expect a batch that is still on the CPU."""
    keep_workers: bool = False
    """Whether someone will stop the worker processes, so that a pass that is left early need not."""

    @classmethod
    def of(cls, trainer: Trainer | None) -> "Placement":
        """Asks the running Trainer, or else `torch.distributed`."""
        if trainer is not None:
            # These count data-parallel replicas, which are fewer than the processes under tensor parallelism.
            ranks = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
            device = trainer.strategy.root_device
            moved_by_model = device.type != "cpu" and _has_transfer_hooks(trainer)
            return cls(ranks["rank"], ranks["num_replicas"], trainer.num_devices, device, moved_by_model, True)
        if is_distributed():
            world = distributed.get_world_size()
            return cls(distributed.get_rank(), world, int(os.environ.get("LOCAL_WORLD_SIZE", world)))
        return cls()


def _has_transfer_hooks(trainer: Trainer) -> bool:
    owners = (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    hooks = ("on_before_batch_transfer", "transfer_batch_to_device")
    return any(is_overridden(hook, owner) for owner in owners for hook in hooks)


def agree(title: str, fingerprint: Callable[[], Fingerprint]) -> None:
    """Raises on every rank if one cannot open its data, or if their fingerprints differ. All must call it."""
    failure = None
    try:
        own = fingerprint()
    except Exception as error:
        own, failure = {"failure": f"{type(error).__name__}: {error}"}, error
    everyone: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(everyone, own)
    if failure is not None:
        raise failure
    _compare(title, everyone)


def agree_with_those_present(title: str, fingerprint: Fingerprint) -> None:
    """Like `agree`, for a plain loop. That may be running on some ranks alone, so the others are not waited for."""
    _compare(title, _exchange(f"fingerprint/{next(_comparisons)}", 0, fingerprint, BRIEF_PATIENCE))


def _compare(title: str, fingerprints: list[Fingerprint | None]) -> None:
    present = {rank: each for rank, each in enumerate(fingerprints) if each is not None}
    for rank, each in present.items():
        if "failure" in each:
            raise DataError(f"{title}: rank {rank} cannot open its data. {each['failure']}")
    (first, expected), *others = present.items()
    for rank, each in others:
        if differing := [key for key in expected if each.get(key) != expected[key]]:
            facts = "; ".join(f"{key}: {expected[key]} against {each.get(key)}" for key in differing[:4])
            raise DataError(
                f"{title}: ranks {first} and {rank} differ in their data or its split ({facts}). "
                "Give every rank the same files and arguments; each takes its own share of a batch."
            )


def gather_states(
    trainer: Trainer, save: int, place: Any, own: RankState, wait: bool
) -> tuple[list[RankState | None], bool]:
    """The state of each rank that is saving at the same place, and whether every rank is saving at all.

    Only the ranks that write need the others' states. After an exception, all need to know who else is there.
    """
    if not is_distributed():
        return [own], True
    message = {"place": place, "state": own.state_dict()}
    patience = BRIEF_PATIENCE if trainer.interrupted else PATIENCE if trainer.is_global_zero else None
    try:
        messages = _exchange("save point", save, message, patience if wait else 0)
    except distributed.DistError:  # the store has ended with rank 0
        if not trainer.interrupted:
            raise
        messages = [message if rank == trainer.global_rank else None for rank in range(trainer.world_size)]
    states = [RankState.from_state_dict(x["state"]) if x and x["place"] == place else None for x in messages]
    return states, all(messages)


def _exchange(topic: str, turn: int, message: Any, patience: float | None) -> list[Any]:
    """Each rank's message for this turn, or None for one that has not come in time. With no patience, it only posts.

    This goes through the process group's store. A collective call would hang if one rank were missing.
    """
    store, rank = distributed.distributed_c10d._get_default_store(), distributed.get_rank()
    _post(store, f"datamodules/{topic}/{rank}", turn, message)
    messages = [message if other == rank else None for other in range(distributed.get_world_size())]
    if patience is None:
        return messages
    deadline = time.monotonic() + patience
    while True:
        for other in (other for other, found in enumerate(messages) if found is None):
            messages[other] = _collect(store, f"datamodules/{topic}/{other}", turn)
        if all(found is not None for found in messages) or time.monotonic() > deadline:
            return messages
        time.sleep(0.01)


def _post(store: Any, key: str, turn: int, message: Any) -> None:
    """Stores a message in pieces, and then says under `key` that it is whole."""
    stream = io.BytesIO()
    torch.save(message, stream)
    content = stream.getvalue()
    starts = range(0, len(content), LARGEST_MESSAGE)
    for number, start in enumerate(starts):
        store.set(f"{key}/{number}", content[start : start + LARGEST_MESSAGE])
    store.set(key, f"{turn} {len(starts)}")


def _collect(store: Any, key: str, turn: int) -> Any:
    """The message under `key`, or None if that of this turn has not come."""
    if not store.check([key]):
        return None
    their_turn, pieces = map(int, store.get(key).split())
    if their_turn != turn:
        return None
    content = b"".join(store.get(f"{key}/{number}") for number in range(pieces))
    return torch.load(io.BytesIO(content), "cpu", weights_only=True)


def go_on_alone(trainer: Trainer) -> None:
    """Keeps a rank that has failed from waiting for the others, as Lightning would do after writing a checkpoint."""
    strategy: Any = trainer.strategy
    strategy.barrier = lambda name=None: None
    strategy.reduce_boolean_decision = lambda decision, all=True: decision
