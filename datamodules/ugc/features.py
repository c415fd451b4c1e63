"""Posts or images, of which each event has its own number, copied once from their mappings into a batch."""

from collections.abc import Sequence

import numpy as np

from datamodules.core.source import offsets_of
from datamodules.core.storage.mapped import Mapped
from datamodules.tensors.buffers import empty_array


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
        out = empty_array((offsets[-1], *self._item_shape), self._dtype)
        if len(rows):
            np.concatenate(self.items(rows), out=out)
        return out, offsets, np.arange(counts.max(initial=0)) >= counts[:, None]

    def padded(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The items of each row, followed by zeros, and which are real."""
        counts = self.counts[rows]
        mask = np.arange(counts.max(initial=0)) < counts[:, None]
        out = empty_array((*mask.shape, *self._item_shape), self._dtype)
        for row, items in enumerate(self.items(rows)):
            out[row, : len(items)] = items
        out.view(np.uint8)[~mask] = 0  # as bytes, this is a memset
        return out, mask

    def items(self, rows: np.ndarray) -> list[np.ndarray]:
        """The items of each row, where they lie in the mapping."""
        spans = self._spans[rows].tolist()
        origins = {origin for origin, _, _ in spans}
        arrays = {origin: self._files[origin].array.reshape(-1, *self._item_shape) for origin in origins}
        return [arrays[origin][start : start + count] for origin, start, count in spans]
