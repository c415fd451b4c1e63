"""Cuts a different box out of each clip and view, and resizes all of them at once."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import channel_shuffle, embedding_bag

from datamodules.tensors.buffers import empty_floats

Size = tuple[int, int]

BAND = 16
"""On the CPU, this many lines of every picture are made at a time, so that the steps between stay in the cache."""

INVALID_WEIGHT = 2.0**-24
"""What a masked pixel counts for in an average, where a valid one counts for 1."""

TUNED_DEVICES = ("cpu", "cuda")
"""The devices that are known to have `embedding_bag`. Others get plainer operations."""

WEIGHT_STEP = 2.0**-20
"""Weights are multiples of this. They then add up to exactly 1, so that white never becomes 1.0000001."""


@dataclass(frozen=True)
class Span:
    """Where the boxes lie along one axis: `start` and `length` (B, V), in whole pixels of a side of `side` pixels.

    A picture with another number of pixels along this axis is cut at the same shares of its side.
    """

    start: Tensor
    length: Tensor
    side: int

    def on(self, side: int) -> tuple[Tensor, Tensor]:
        """The start and the length in pixels of a picture that has `side` of them."""
        return self.start * (side / self.side), self.length * (side / self.side)

    def nearest(self, side: int, count: int) -> Tensor:
        """For each of `count` new pixels, the old pixel under its centre, (B, V, count)."""
        halves = torch.arange(1, 2 * count, 2, device=self.start.device)
        centres = 2 * count * self.start[..., None] + halves * self.length[..., None]
        return centres * side // (2 * count * self.side)  # whole numbers, so that every device breaks ties alike

    def taps(self, side: int, count: int) -> tuple[Tensor, Tensor]:
        """For each of `count` new pixels, the old pixels that it averages and their weights, (B, V, count, taps).

        The filter is a triangle that widens as the picture shrinks, as in antialiased bilinear resizing.
        """
        start, length = (x[..., None, None] for x in self.on(side))
        device, step = start.device, length / count
        reach, most_taps = step.clamp(min=1), math.ceil(2 * max(1, side / count))
        centres = start + step * (torch.arange(count, device=device)[:, None] + 0.5) - 0.5
        first = torch.maximum((centres - reach).floor() + 1, start.floor())
        last = torch.minimum((centres + reach).floor(), (start + length).ceil() - 1).clamp(max=side - 1)
        pixels = first + torch.arange(most_taps, device=device)
        weights = (1 - (pixels - centres).abs() / reach).clamp(min=0) * (pixels <= last)
        weights = (weights / weights.sum(-1, keepdim=True) / WEIGHT_STEP).floor() * WEIGHT_STEP
        weights[..., 0] += 1 - weights.sum(-1)
        return torch.minimum(pixels, last).long(), weights


def resample_nearest(clips: Tensor, rows: Span, columns: Span, size: Size) -> Tensor:
    """The boxes of `clips` (B, T, V, C, H, W) at `size`. Every value is one of the old ones, never a blend."""
    *leading, height, width = clips.shape
    pixels = rows.nearest(height, size[0])[..., None] * width + columns.nearest(width, size[1])[..., None, :]
    wanted = pixels.flatten(-2)[:, None, :, None].expand(*leading, -1)
    return clips.flatten(-2).gather(-1, wanted).unflatten(-1, size)


def resample_smoothly(clips: Tensor, rows: Span, columns: Span, size: Size) -> Tensor:
    """The boxes of `clips` (B, T, V, C, H, W) at `size`, bilinear and antialiased, as float32.

    A new line is a weighted sum of old lines, which `embedding_bag` computes quickly. Columns are transposed
    into lines, and are then treated likewise.
    """
    *leading, channels, height, width = clips.shape
    frames, device = math.prod(leading), clips.device
    out = empty_floats((frames, channels, *size), device)
    if frames:
        lines, line_weights = _in_table(*rows.taps(height, size[0]), clips.shape[:4], height)
        places, place_weights = _in_table(*columns.taps(width, size[1]), (*leading, 1), width)
        table = clips.float().contiguous().view(-1, width)
        band = BAND if device.type == "cpu" else size[0]
        for top in range(0, size[0], band):
            part = slice(top, top + band)
            shortened = _weighted_sums(table, lines[:, part], line_weights[:, part])
            turned = _transposed(shortened.view(frames, -1, width))
            narrowed = _weighted_sums(turned.view(frames * width, -1), places, place_weights)
            out[:, :, part] = narrowed.view(frames, size[1], channels, -1).permute(0, 2, 3, 1)
    return out.view(*leading, channels, *size)


def resample_with_mask(clips: Tensor, mask: Tensor, rows: Span, columns: Span, size: Size) -> Tensor:
    """Like `resample_smoothly`, but invalid pixels count only where no valid one is in reach.

    Otherwise the black of padding would seep into pixels that the new mask calls valid.
    """
    channels = clips.shape[3]
    both = empty_floats((*clips.shape[:3], channels + 1, *clips.shape[4:]), clips.device)
    weighted, weights = both.split(channels, 3)
    weights.copy_(mask.view(torch.uint8)).clamp_(min=INVALID_WEIGHT)  # bytes convert several times faster
    torch.mul(clips, weights, out=weighted)
    sums, totals = resample_smoothly(both, rows, columns, size).split(channels, 3)
    return torch.div(sums, totals, out=empty_floats(sums.shape, sums.device))


def _in_table(pixels: Tensor, weights: Tensor, planes: tuple[int, ...], side: int) -> tuple[Tensor, Tensor]:
    """Taps for each of the `planes` (B, T, V, C), numbered through a table that has `side` lines of each plane."""
    firsts = side * torch.arange(math.prod(planes), device=pixels.device).view(*planes, 1, 1)
    lines = firsts + pixels[:, None, :, None]
    return lines.flatten(0, 3), weights[:, None, :, None].expand_as(lines).flatten(0, 3)


def _weighted_sums(table: Tensor, lines: Tensor, weights: Tensor) -> Tensor:
    """For each list of line numbers (..., taps), the weighted sum of those lines of `table`."""
    lines, weights = lines.flatten(0, -2), weights.flatten(0, -2)
    if table.device.type in TUNED_DEVICES:
        return embedding_bag(lines, table, mode="sum", per_sample_weights=weights)
    return (table[lines] * weights[..., None]).sum(1)


def _transposed(matrices: Tensor) -> Tensor:
    """`matrices.mT`, contiguous.

    Shuffling channels that lie last in memory is a transposition, and on the CPU a quicker one than `contiguous`.
    """
    if not matrices.is_cpu:
        return matrices.mT.contiguous()
    count, rows, columns = matrices.shape
    as_channels = matrices.view(count, 1, 1, rows * columns).permute(0, 3, 1, 2)
    return channel_shuffle(as_channels, rows).view(count, columns, rows)
