"""The global random generators of Python, NumPy and torch: saving them, and lending them to users' code."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from datamodules.tensors.devices import CPU


def _has_generator(device: torch.device) -> bool:
    return device.type in ("cuda", "mps", "xpu")


class GeneratorStates(NamedTuple):
    """The state of each global generator at one moment. `accelerator` is that of one device, if there is one."""

    python: tuple[Any, ...]
    numpy: dict[str, Any]
    cpu: torch.Tensor
    accelerator: torch.Tensor | None

    @classmethod
    def capture(cls, device: torch.device = CPU) -> "GeneratorStates":
        accelerator = torch.get_device_module(device).get_rng_state(device) if _has_generator(device) else None
        return cls(random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state(), accelerator)

    def restore(self, device: torch.device = CPU) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.accelerator is not None and _has_generator(device):
            torch.get_device_module(device).set_rng_state(self.accelerator, device)

    def agrees_with(self, other: "GeneratorStates") -> tuple[bool, bool, bool]:
        """For Python, NumPy and torch on the CPU, whether the two states are the same."""
        return self.python == other.python, _same_state(self.numpy, other.numpy), torch.equal(self.cpu, other.cpu)

    def state_dict(self) -> dict[str, Any]:
        """The states as plain values and tensors, which a checkpoint can load with `weights_only=True`."""
        return self._asdict() | {"numpy": _without_arrays(self.numpy)}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "GeneratorStates":
        accelerator = None if state["accelerator"] is None else state["accelerator"].cpu()
        return cls(state["python"], state["numpy"], state["cpu"].cpu(), accelerator)


def _same_state(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same_state(one[key], other[key]) for key in one)
    return one.tobytes() == other.tobytes() if isinstance(one, np.ndarray) else one == other


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


@contextmanager
def borrowed_generators(device: torch.device = CPU) -> Iterator[None]:
    """Puts the global generators back as they were, whatever the block does with them."""
    before = GeneratorStates.capture(device)
    try:
        yield
    finally:
        before.restore(device)


def seed_generators(key: bytes, device: torch.device = CPU) -> None:
    """Seeds the global generators from `key`.

    Each gets other bits of its hash. NumPy and torch use the same algorithm, and would else draw alike.
    """
    bits = xxhash.xxh3_128_intdigest(key)
    random.seed(bits)
    np.random.seed(bits & 0xFFFF_FFFF)
    torch.default_generator.manual_seed(bits >> 64)
    if _has_generator(device):
        state = torch.Generator(device).manual_seed(bits >> 64).get_state()
        torch.get_device_module(device).set_rng_state(state, device)
