"""From uint8 frames to float images, a cache-sized block at a time.

Frames come as a sequence of blocks, each `(n, C, h, w)`, so that a large frame can be converted straight
from where it is stored. Converting a whole batch per operation would pass through main memory each time.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from datamodules.tensors.buffers import empty_floats

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BLOCK_VALUES = 1 << 18


def blocks_and_targets(blocks: Sequence[Tensor], out: Tensor) -> Iterator[tuple[Tensor, Tensor, slice]]:
    """Each block, cut smaller on the CPU, with its part of `out` and the numbers of its frames."""
    step = max(1, BLOCK_VALUES // out.shape[1:].numel() if out.device.type == "cpu" else len(out))
    start = 0
    for block in blocks:
        for piece in block.split(step) if len(block) > step else [block]:
            frames = slice(start, start := start + len(piece))
            yield piece, out[frames], frames


def normalize_images(
    images: Tensor | Sequence[Tensor],
    size: Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Tensor:
    """`(images / 255 - mean) / std` as float32, resized bilinearly to `size` (H, W).

    `images` is uint8 `(..., C, h, w)`, or a sequence of blocks, which gives `(frames, C, H, W)`.
    """
    if isinstance(images, Tensor):
        flat = normalize_images([images.reshape(images.shape[:-3].numel(), *images.shape[-3:])], size, mean, std)
        return flat.view(*images.shape[:-3], *flat.shape[1:])
    channels, device = images[0].shape[1], images[0].device
    out = empty_floats((sum(map(len, images)), channels, *(size or images[0].shape[2:])), device)
    for block, target, _ in blocks_and_targets(images, out):
        same_size = block.shape == target.shape
        floats = target.copy_(block) if same_size else block.float()
        if mean is None and std is None:
            floats.div_(255)
        else:
            shift, scale = _affine(tuple(mean or [0] * channels), tuple(std or [1] * channels), block.shape[-1], device)
            torch.addcmul(shift, floats, scale, out=floats)
        if not same_size and len(block):
            target.copy_(_resize_rows(_resize_rows(floats.mT, out.shape[-1]).mT, out.shape[-2]))
    return out


@lru_cache(32)
def _affine(mean: tuple[float, ...], std: tuple[float, ...], width: int, device: torch.device) -> Tensor:
    """Shift and scale, each spelled out along a row: torch vectorises only one broadcast operand."""
    terms = [[-m / s for m, s in zip(mean, std, strict=True)], [1 / (255 * s) for s in std]]
    return torch.tensor(terms, dtype=torch.float32, device=device)[..., None, None].repeat(1, 1, 1, width)


def _resize_rows(images: Tensor, height: int) -> Tensor:
    """Each new row as a weighted pair of old ones. On the CPU this is four times faster than `interpolate`."""
    *leading, rows, width = images.shape
    pairs, weights = _row_pairs(images.shape[:-2].numel(), rows, height, images.device)
    table = images.contiguous().view(-1, width)
    return embedding_bag(pairs, table, mode="sum", per_sample_weights=weights).view(*leading, height, width)


@lru_cache(64)
def _row_pairs(planes: int, old: int, new: int, device: torch.device) -> tuple[Tensor, Tensor]:
    at = ((torch.arange(new, dtype=torch.float64, device="cpu") + 0.5) * (old / new) - 0.5).clamp(0, old - 1)
    pairs = torch.stack([at.floor(), at.ceil()], 1).long() + old * torch.arange(planes, device="cpu")[:, None, None]
    weights = torch.stack([1 - at.frac(), at.frac()], 1).float().repeat(planes, 1)
    return pairs.view(-1, 2).to(device), weights.to(device)
