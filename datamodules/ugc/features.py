"""Posts or images, of which each event has its own number, copied once from their mappings into a batch."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.core.source import expand_runs, offsets_of, slices_of
from datamodules.core.storage.mapped import Mapped
from datamodules.core.storage.side_by_side import SideBySide

ROOM_IN_ROWS = 128  # outputs take turns on blocks that hold so many average rows, and so stay in the CPU's cache


class Items(NamedTuple):
    """The items that a batch needs, before they are copied.

    Attributes:
        places: Where in the table the items of consecutive batches lie, end to end. Those batches share this array.
        files: The files that they lie in.
        start: Where this batch's part of `places` starts.
        stop: Where it stops.
        shape: The shape of the batch's tensor.
    """

    places: np.ndarray
    files: list[Mapped]
    start: int
    stop: int
    shape: tuple[int, ...]


class RaggedFeature:
    """The items of one kind, for every row. A batch's items and its padding are copied in one call.

    Args:
        splits: For each split of the release, its items and the offset at which each event's items start.
        item_shape: The shape of one item.
        events: For each split, the events that are rows.
        limit: The most items to load of an event.
    """

    def __init__(
        self,
        splits: Sequence[tuple[Mapped, np.ndarray]],
        item_shape: tuple[int, ...],
        events: Sequence[np.ndarray],
        limit: int | None,
    ) -> None:
        self._files = [file for file, _ in splits]
        self._table = SideBySide(self._files, item_shape)
        firsts = [offsets[rows] for (_, offsets), rows in zip(splits, events, strict=True)]
        counts = [np.diff(offsets)[rows] for (_, offsets), rows in zip(splits, events, strict=True)]
        self._origins = np.repeat(np.arange(len(events)), [len(rows) for rows in events])
        self._first_places = np.concatenate(firsts).astype(np.int64) + self._table.starts[self._origins]
        self.counts = np.concatenate(counts).astype(np.int64).clip(0, limit)
        mean_bytes = self.counts.sum() / max(1, len(self.counts)) * math.prod(item_shape) * self._table.dtype.itemsize
        self._room = int(ROOM_IN_ROWS * mean_bytes)

    def packed(self, rows: np.ndarray, sizes: list[int]) -> Iterator[tuple[Items, Tensor, Tensor]]:
        """For each batch: its items end to end, their offsets, and the places that padding them would add."""
        counts, files = self.counts[rows], self._files_of(rows)
        places, offsets = expand_runs(self._first_places[rows], counts), offsets_of(counts)
        for batch, real in zip(slices_of(sizes), _real_places(counts, sizes), strict=True):
            own = offsets[batch.start : batch.stop + 1]
            start, stop = own.item(0), own.item(-1)
            items = Items(places, files, start, stop, (stop - start, *self._table.row_shape))
            yield items, torch.from_numpy(own - start), torch.from_numpy(~real)

    def padded(self, rows: np.ndarray, sizes: list[int]) -> Iterator[tuple[Items, Tensor]]:
        """For each batch: the items of each row, followed by zeros, and which are real."""
        counts, files = self.counts[rows], self._files_of(rows)
        masks = _real_places(counts, sizes)
        real = np.concatenate(masks, axis=None)
        places = np.full(len(real), self._table.zeros)
        places[real] = expand_runs(self._first_places[rows], counts)
        for mask, own in zip(masks, slices_of([mask.size for mask in masks]), strict=True):
            items = Items(places, files, own.start, own.stop, mask.shape + self._table.row_shape)
            yield items, torch.from_numpy(mask.copy())

    def load(self, batches: list[Items]) -> list[Tensor]:
        """Copies the items of consecutive batches, which one call of `packed` or `padded` gave."""
        places, files, first, _, _ = batches[0]
        for file in files:
            file.check_size()
        out = self._table.take(places[first : batches[-1].stop], self._room)
        return [torch.from_numpy(out[x.start - first : x.stop - first].reshape(x.shape)) for x in batches]

    def _files_of(self, rows: np.ndarray) -> list[Mapped]:
        return [self._files[origin] for origin in np.flatnonzero(np.bincount(self._origins[rows])).tolist()]


def _real_places(counts: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    """For each batch: which places of each row, up to the longest row's length, hold an item."""
    listed = counts.tolist()
    real = np.arange(max(listed, default=0)) < counts[:, None]
    return [real[batch, : max(listed[batch], default=0)] for batch in slices_of(sizes)]
