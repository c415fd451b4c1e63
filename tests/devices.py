"""Counts what a block would cost on a GPU, with the meta device standing in for one."""

from dataclasses import dataclass, field

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META = torch.device("meta")

# Each of these returns a value, or a tensor of a shape, that the host can only learn by waiting for the device.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "unique_consecutive",
           "bincount", "_linalg_check_errors"}  # fmt: skip


@dataclass
class Traffic:
    copies: list = field(default_factory=list)
    waits: list = field(default_factory=list)
    operations: list = field(default_factory=list)


class _Operations(TorchDispatchMode):
    def __init__(self, traffic):
        super().__init__()
        self.traffic = traffic

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if name == "_to_copy" and args[0].is_cpu and kwargs.get("device") == META:
            self.copied(args[0], kwargs.get("non_blocking", False))
        elif name == "copy_" and args[0].is_meta and args[1].is_cpu:
            self.copied(args[1], len(args) > 2 and args[2])
        elif any(x.is_meta for x in tensors):
            indices = [x for x in args[1] if x is not None] if name in ("index", "index_put", "index_put_") else []
            if name in WAITING or any(x.dtype == torch.bool or x.is_cpu for x in indices):
                self.traffic.waits.append(name)
            if not function.is_view:
                self.traffic.operations.append(name)
        return function(*args, **kwargs)

    def copied(self, tensor, non_blocking):
        self.traffic.copies.append(tensor)
        if not non_blocking:
            self.traffic.waits.append(f"a blocking copy of shape {tuple(tensor.shape)}")


class _Constructors(TorchFunctionMode):
    """A tensor that is made on a device from Python values is a blocking copy, which no dispatch mode sees."""

    def __init__(self, traffic):
        super().__init__()
        self.traffic = traffic

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        made = function in (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
        if made and result.is_meta and not isinstance(args[function is torch.Tensor.new_tensor], torch.Tensor):
            self.traffic.waits.append(f"{function.__name__} of shape {tuple(result.shape)}")
        return result


def watch(work):
    """Calls `work()`, and returns its result and the `Traffic` that it caused on this thread."""
    traffic = Traffic()
    with _Constructors(traffic), _Operations(traffic):
        return work(), traffic
