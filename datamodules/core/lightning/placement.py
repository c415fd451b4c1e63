"""Where this process stands: its rank, its neighbours on the machine, and its device."""

import os
from dataclasses import dataclass

import torch
from lightning.pytorch import Trainer


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world: int = 1
    local_ranks: int = 1
    device: torch.device | None = None

    @classmethod
    def of(cls, trainer: Trainer | None) -> "Placement":
        """Asks the running Trainer, or else `torch.distributed`."""
        if trainer is not None:
            # These count data-parallel replicas, which are fewer than the processes under tensor parallelism.
            ranks = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
            return cls(ranks["rank"], ranks["num_replicas"], trainer.num_devices, trainer.strategy.root_device)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            world = torch.distributed.get_world_size()
            return cls(torch.distributed.get_rank(), world, int(os.environ.get("LOCAL_WORLD_SIZE", world)))
        return cls()
