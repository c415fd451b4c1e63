"""What a collator or a hook may know about its batch, and its only source of randomness."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import xxhash

from datamodules.tensors.devices import CPU, upload

_STEP = np.uint64(0x9E3779B97F4A7C15)


def _mix(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser, in place."""
    x ^= x >> 30
    x *= 0xBF58476D1CE4E5B9
    x ^= x >> 27
    x *= 0x94D049BB133111EB
    x ^= x >> 31
    return x


@dataclass(slots=True)
class Context:
    """The split and epoch of a batch, and random numbers for its rows.

    A row's numbers depend on the seed, the epoch, the row and `stream`, and on nothing else: not on
    the batch, the rank or the thread. So the same call gives the same numbers twice. Name another
    `stream` for an independent draw. Outside training the epoch is always 0.
    """

    split: str
    epoch: int
    seed: int
    rows: np.ndarray
    device: torch.device = CPU
    draws: np.ndarray | None = None
    """Where a row can come more than once in an epoch: for each row, a number that tells its draws apart."""
    will_move: bool = False
    """Whether the compact batch goes to a device before it is finished, and so should be a few large tensors."""

    @property
    def training(self) -> bool:
        return self.split == "train"

    def random_array(self, *shape: int, stream: str = "") -> np.ndarray:
        """Uniform float32 strictly between 0 and 1, of shape `(rows, *shape)`."""
        key = xxhash.xxh3_64_intdigest(f"{self.seed} {self.epoch} {stream}".encode())
        bits = _mix(self.rows.astype(np.uint64) * _STEP + np.uint64(key))
        if self.draws is not None:
            bits += _mix(self.draws.astype(np.uint64))  # which leaves draw 0 as it is
        if shape:
            bits = _mix(bits[:, None] + np.arange(math.prod(shape), dtype=np.uint64) * _STEP)
        odd = ((bits >> 40).astype(np.int32) | 1).astype(np.float32)
        return (odd * np.float32(2**-24)).reshape(len(self.rows), *shape)

    def random(self, *shape: int, stream: str = "") -> torch.Tensor:
        """`random_array` as a tensor on the batch's device. The numbers are the same on every device."""
        return upload(self.random_array(*shape, stream=stream), self.device)

    def normal(self, *shape: int, stream: str = "") -> torch.Tensor:
        """Standard normal numbers of shape `(rows, *shape)`, on the batch's device."""
        uniform = torch.from_numpy(self.random_array(*shape, stream=f"normal {stream}"))
        return upload(torch.special.ndtri(uniform), self.device)
