"""From the packed layout of ragged features to the padded one."""

from typing import Any

import torch
from torch import Tensor


def pad_packed(values: Tensor, offsets: Tensor, longest: int | None = None) -> tuple[Tensor, Tensor]:
    """`values` (N, ...) cut at `offsets` (B + 1), as zero-padded (B, longest, ...) and its mask (B, longest).

    `longest` is the padded length, which no row may exceed. Without it the length is read from `offsets`, and on a
    GPU the host has to wait for that.
    """
    counts, items = offsets.diff(), torch.arange(len(values), device=values.device)
    if longest is None:
        longest = int(counts.max()) if len(counts) else 0
    rows = torch.searchsorted(offsets.contiguous(), items, right=True) - 1
    padded = values.new_zeros(len(counts), longest, *values.shape[1:])
    places = rows * longest + items - offsets[rows]
    if values.is_mps:  # which lacks index_copy_, the faster of the two
        padded.flatten(0, 1)[places] = values
    else:
        padded.flatten(0, 1).index_copy_(0, places, values)
    return padded, torch.arange(longest, device=values.device) < counts[:, None]


def pad_events(batch: dict[str, Any], context: object = None) -> dict[str, Any]:
    """A packed DRIVE-UGC batch in the padded layout. As a `transform`, it makes the padding on the device."""
    batch = dict(batch)
    for key, unit in (("posts", "post"), ("regions", "image")):
        if f"{unit}_offsets" in batch:
            offsets, padding = batch.pop(f"{unit}_offsets"), batch.pop(f"{unit}_padding", None)
            longest = None if padding is None or offsets.is_cpu else padding.shape[1]
            batch[key], batch[f"{unit}_mask"] = pad_packed(batch.pop(key), offsets, longest)
    return batch
