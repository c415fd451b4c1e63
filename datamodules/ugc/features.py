"""Posts or images, of which each event has its own number, copied once from their mappings into a batch."""

import math
from collections.abc import Sequence

import numpy as np

from datamodules.core.source import offsets_of
from datamodules.core.storage.mapped import Mapped
from datamodules.tensors.buffers import empty_array

SMALL_ITEM_VALUES = 1 << 13  # smaller items cost less to copy twice, in two calls, than once in a call for each row


class RaggedFeature:
    """The items of one kind, for every row.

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

    def packed(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The items of the rows end to end, their offsets, and the places that padding them would add."""
        counts = self.counts[rows]
        offsets = offsets_of(counts)
        return self._joined(rows, offsets[-1]), offsets, np.arange(counts.max(initial=0)) >= counts[:, None]

    def padded(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The items of each row, followed by zeros, and which are real."""
        counts = self.counts[rows]
        mask = np.arange(counts.max(initial=0)) < counts[:, None]
        out = empty_array((*mask.shape, *self._item_shape), self._dtype)
        if math.prod(self._item_shape) < SMALL_ITEM_VALUES:
            out[mask] = self._joined(rows, counts.sum())
        else:
            spans, arrays = self._locate(rows)
            for row, (origin, start, count) in enumerate(spans):
                out[row, :count] = arrays[origin][start : start + count]
        out.view(np.uint8)[~mask] = 0  # as bytes, this is a memset
        return out, mask

    def _joined(self, rows: np.ndarray, total: int) -> np.ndarray:
        """In one call where it can be, because after each call this thread has to win the interpreter back."""
        (spans, arrays), out = self._locate(rows), empty_array((total, *self._item_shape), self._dtype)
        first = next(iter(arrays.values()), out)
        if len(arrays) <= 1 and first.dtype == out.dtype and first.flags.c_contiguous:
            items = [item for _, start, count in spans for item in range(start, start + count)]
            return first.take(np.array(items, np.intp), 0, out, "clip")  # "clip" needs no buffer
        return np.concatenate([arrays[origin][start : start + count] for origin, start, count in spans], out=out)

    def _locate(self, rows: np.ndarray) -> tuple[list[list[int]], dict[int, np.ndarray]]:
        """The split, first item and count of each row, and the mapped items of those splits."""
        spans = self._spans[rows].tolist()
        origins = {origin for origin, _, _ in spans}
        return spans, {origin: self._files[origin].array.reshape(-1, *self._item_shape) for origin in origins}
