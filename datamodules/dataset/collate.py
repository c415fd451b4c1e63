"""`default_collate` on reused memory. A batch of pictures on fresh pages costs more in page faults than in copying."""

from typing import Any

import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from datamodules.tensors.buffers import POOLED_TYPES, empty_tensor
from datamodules.tensors.devices import is_plain


def collate_on_reused_memory(items: list[Any]) -> Any:
    return collate(items, collate_fn_map=default_collate_fn_map | {torch.Tensor: _stack})  # as its docs suggest


def _stack(tensors: list[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
    first = tensors[0]
    alike = all(isinstance(x, torch.Tensor) and x.dtype == first.dtype and not x.requires_grad for x in tensors)
    if not (is_plain(first) and alike and first.dtype in POOLED_TYPES):
        return default_collate_fn_map[torch.Tensor](tensors, collate_fn_map=collate_fn_map)
    return torch.stack(tensors, out=empty_tensor((len(tensors), *first.shape), first.dtype, first.device))
