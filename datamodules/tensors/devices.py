"""Copies from the host to a device that do not make the host wait."""

from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")


def copies_without_blocking(device: torch.device) -> bool:
    """Whether `non_blocking=True` is safe for `device`. On MPS it can read memory that has been freed.

    The meta device stands in for CUDA in tests.
    """
    return device.type in ("cuda", "meta")


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A small list, array or tensor as a tensor on `device`, for use inside a hook.

    `torch.tensor(values, device=...)`, `new_tensor` and a plain `to` all wait until the GPU has finished
    the work that is queued on it. This does not.
    """
    if isinstance(values, Tensor) and not values.is_cpu:
        return values.to(device, dtype)
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda" and not tensor.requires_grad:
        # Torch made this buffer itself, so it holds it back from reuse until the copy has ended.
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=copies_without_blocking(device))


def is_plain(value: Any) -> bool:
    """Whether `value` is an ordinary tensor on the host, and so is nothing but its numbers."""
    if type(value) is not Tensor or not value.is_cpu or value.layout != torch.strided:
        return False
    return not (value.requires_grad or value.is_nested or value.is_quantized)
