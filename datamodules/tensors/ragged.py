"""From the packed layout of ragged features to the padded one."""

from typing import Any

import torch
from torch import Tensor


def pad_packed(values: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """`values` (N, ...) cut at `offsets` (B + 1), as zero-padded (B, longest, ...) and its mask (B, longest)."""
    counts = offsets.diff()
    mask = torch.arange(int(counts.max()) if len(counts) else 0, device=values.device) < counts[:, None]
    padded = values.new_zeros(mask.numel(), *values.shape[1:])
    padded.index_copy_(0, mask.flatten().nonzero()[:, 0], values)
    return padded.view(*mask.shape, *values.shape[1:]), mask


def pad_events(batch: dict[str, Any], context: object = None) -> dict[str, Any]:
    """A packed DRIVE-UGC batch in the padded layout. As a `transform`, it makes the padding on the device."""
    batch = dict(batch)
    for key, unit in (("posts", "post"), ("regions", "image")):
        if f"{unit}_offsets" in batch:
            batch[key], batch[f"{unit}_mask"] = pad_packed(batch[key], batch.pop(f"{unit}_offsets"))
    return batch
