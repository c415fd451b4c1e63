"""Posts or images, of which each event has its own number, copied once from their mappings into a batch."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from datamodules.core.source import expand_runs, offsets_of, slices_of
from datamodules.core.storage.mapped import Mapped
from datamodules.tensors.buffers import empty_array

SMALL_ITEM_VALUES = 1 << 13  # smaller items cost less to copy twice, in two calls, than once in a call for each row


class RaggedFeature:
    """The items of one kind, for every row.

    The items of several small batches are copied in one call, because after each call a thread has to win the
    interpreter back.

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
        self._files, self._item_shape = [file for file, _ in splits], item_shape
        self._dtype = np.result_type(*(file.array for file in self._files)).newbyteorder("=")
        spans = [
            np.stack([np.full(len(rows), origin), offsets[rows], np.diff(offsets)[rows].clip(0, limit)], 1)
            for origin, ((_, offsets), rows) in enumerate(zip(splits, events, strict=True))
        ]
        self._spans = np.concatenate(spans)  # for each row: its split, its first item there, and how many are loaded
        self.counts = self._spans[:, 2].copy()

    def packed(self, rows: np.ndarray, batches: list[slice]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each batch: its items end to end, their offsets, and the places that padding them would add."""
        counts, items = self.counts[rows], self._joined(self._spans[rows])
        offsets = offsets_of(counts)
        for batch in batches:
            own = offsets[batch.start : batch.stop + 1]
            yield items[own[0] : own[-1]], own - own[0], ~_mask(counts[batch])

    def padded(self, rows: np.ndarray, batches: list[slice]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each batch: the items of each row, followed by zeros, and which are real."""
        counts, spans = self.counts[rows], self._spans[rows]
        masks = [_mask(counts[batch]) for batch in batches]
        real = np.concatenate(masks, axis=None)
        out = self._empty(len(real))
        if math.prod(self._item_shape) < SMALL_ITEM_VALUES:
            out[real] = self._joined(spans)
        else:
            arrays, place = self._arrays(spans), 0
            for batch, mask in zip(batches, masks, strict=True):
                for origin, start, count in spans[batch].tolist():
                    out[place : place + count] = arrays[origin][start : start + count]
                    place += mask.shape[1]
        out.view(np.uint8)[~real] = 0  # as bytes, this is a memset
        for mask, places in zip(masks, slices_of([mask.size for mask in masks]), strict=True):
            yield out[places].reshape(*mask.shape, *self._item_shape), mask

    def _joined(self, spans: np.ndarray) -> np.ndarray:
        arrays, items = self._arrays(spans), expand_runs(spans[:, 1], spans[:, 2])
        out = self._empty(len(items))
        first = next(iter(arrays.values()), out)
        if len(arrays) <= 1 and first.dtype == out.dtype and first.flags.c_contiguous:
            return first.take(items, 0, out, "clip")  # "clip" needs no buffer
        return np.concatenate(
            [arrays[origin][start : start + count] for origin, start, count in spans.tolist()], out=out
        )

    def _empty(self, items: int) -> np.ndarray:
        return empty_array((items, *self._item_shape), self._dtype)

    def _arrays(self, spans: np.ndarray) -> dict[int, np.ndarray]:
        """The mapped items of the splits that these rows are in."""
        return {
            origin: self._files[origin].array.reshape(-1, *self._item_shape) for origin in set(spans[:, 0].tolist())
        }


def _mask(counts: np.ndarray) -> np.ndarray:
    """For each row, which places up to the longest row's length hold an item."""
    return np.arange(max(counts.tolist(), default=0)) < counts[:, None]
