"""From uint8 frames to float images, in as few passes through memory as possible.

Frames come as a sequence of blocks, each `(n, C, h, w)`, so that a large frame can be converted straight
from where it is stored. On the CPU a block may be an array, which is several times cheaper to make than a tensor.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, interpolate

from datamodules.tensors.buffers import empty_array, empty_floats
from datamodules.tensors.devices import CPU, upload

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BLOCK_VALUES = 1 << 18  # so many floats are still in the processor's cache when the next operation comes to them
BYTES = (np.dtype(np.uint8), torch.uint8)

Terms = list[list[float]]
Block = Tensor | np.ndarray
Call = Callable[[], object]


def device_of(blocks: Sequence[Block]) -> torch.device:
    return blocks[0].device if isinstance(blocks[0], Tensor) else CPU


def as_arrays(blocks: Sequence[Block]) -> list[np.ndarray]:
    """Blocks on the CPU as contiguous arrays."""
    return [block.contiguous().numpy() if isinstance(block, Tensor) else block for block in blocks]


def blocks_and_targets(blocks: Sequence[Block], out: Tensor) -> Iterator[tuple[Tensor, Tensor, slice]]:
    """Each block, cut smaller on the CPU, with its part of `out` and the numbers of its frames."""
    step = max(1, BLOCK_VALUES // out.shape[1:].numel() if out.device.type == "cpu" else len(out))
    start = 0
    for block in (x if isinstance(x, Tensor) else torch.from_numpy(x) for x in blocks):
        for piece in block.split(step) if len(block) > step else [block]:
            frames = slice(start, start := start + len(piece))
            yield piece, out[frames], frames


@lru_cache(64)
def reciprocal(divisor: float) -> tuple[float, float]:
    """`1 / divisor` as a float32 and its remainder. Multiplying by the two together rounds as dividing does."""
    scale = float(np.float32(1 / divisor))
    return scale, 1 / divisor - scale


def scaling(out: np.ndarray, integers: np.ndarray, scale: float, shift: float = 0, remainder: float = 0) -> Call:
    """A call that writes `integers * (scale + remainder) + shift` into the float32 matrix `out`, in one pass.

    Torch and NumPy both convert first and multiply afterwards, which takes over half as long again. `remainder` is
    what float32 cannot hold of the scale.
    """
    import cv2

    return partial(cv2.addWeighted, integers, scale, integers, remainder, shift, out, cv2.CV_32F)


def run_calls(calls: list[Call]) -> None:
    """With its calls laid out beforehand, a thread needs the interpreter only for a moment between them."""
    for call in calls:
        call()


def normalize_images(
    images: Tensor | Sequence[Block],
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
    device, channels = device_of(images), images[0].shape[1]
    size = tuple(size or images[0].shape[2:])
    shape = sum(map(len, images)), channels, *size
    terms = None if mean is None and std is None else _scales_and_shifts(channels, tuple(mean or ()), tuple(std or ()))
    if device == CPU and all(block.dtype in BYTES and block.shape[2:] == size for block in images):
        array = empty_array(shape, np.float32)
        _convert_bytes(as_arrays(images), array, terms)
        return torch.from_numpy(array)
    out = empty_floats(shape, device)
    for block, target, _ in blocks_and_targets(images, out):
        if block.shape == target.shape:
            _convert(block, target, terms)
        elif len(block):
            floats = torch.empty(block.shape, dtype=torch.float32, device=device)
            _convert(block, floats, terms)
            target.copy_(_resize(floats, *size))
    return out


@lru_cache(32)
def _scales_and_shifts(channels: int, mean: tuple[float, ...], std: tuple[float, ...]) -> Terms:
    """For each channel, what to multiply a stored value by, and what to add then. One pair may serve all channels."""
    means, deviations = (np.broadcast_to(x, channels) for x in (mean or 0, std or 1))
    return np.stack([1 / (255 * deviations), -means / deviations], 1).astype(np.float32).tolist()


def _convert(block: Tensor, out: Tensor, terms: Terms | None) -> None:
    """Fills the contiguous `out` with the block, each channel scaled and shifted by `terms`, or divided by 255."""
    if out.is_cpu and block.dtype == torch.uint8:
        _convert_bytes(as_arrays([block]), out.numpy(), terms)
    elif terms is None:
        out.copy_(block).div_(255)
    else:
        scales, shifts = upload(terms, out.device, torch.float32).T[..., None, None]
        torch.addcmul(shifts, out.copy_(block), scales, out=out)


def _convert_bytes(blocks: list[np.ndarray], out: np.ndarray, terms: Terms | None) -> None:
    channels, pixels = out.shape[1], out.shape[2] * out.shape[3]
    planes, end = out.reshape(len(out) * channels, pixels), 0
    scale, remainder = reciprocal(255)
    scalings = []
    for stored in (block.reshape(-1, pixels) for block in blocks if block.size):
        target = planes[end : (end := end + len(stored))]
        if terms is None:
            scalings.append(scaling(target, stored, scale, 0, remainder))
        else:
            scalings += [scaling(target[n::channels], stored[n::channels], *pair) for n, pair in enumerate(terms)]
    run_calls(scalings)


def _resize(images: Tensor, height: int, width: int) -> Tensor:
    if images.is_cpu:
        return _resize_rows(_resize_rows(images.mT, width).mT, height)
    return interpolate(images, (height, width), mode="bilinear")


def _resize_rows(images: Tensor, height: int) -> Tensor:
    """Each new row as a weighted pair of old ones. On the CPU this is four times faster than `interpolate`."""
    *leading, rows, width = images.shape
    pairs, weights = _row_pairs(images.shape[:-2].numel(), rows, height)
    table = images.contiguous().view(-1, width)
    return embedding_bag(pairs, table, mode="sum", per_sample_weights=weights).view(*leading, height, width)


@lru_cache(64)
def _row_pairs(planes: int, old: int, new: int) -> tuple[Tensor, Tensor]:
    at = ((torch.arange(new, dtype=torch.float64, device="cpu") + 0.5) * (old / new) - 0.5).clamp(0, old - 1)
    pairs = torch.stack([at.floor(), at.ceil()], 1).long() + old * torch.arange(planes, device="cpu")[:, None, None]
    weights = torch.stack([1 - at.frac(), at.frac()], 1).float().repeat(planes, 1)
    return pairs.view(-1, 2), weights
