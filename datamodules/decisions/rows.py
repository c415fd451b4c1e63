"""Tokenized rows in flat arrays: padded batches of them, and what each row's answer is called."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from datamodules.core.source import Batch, offsets_of
from datamodules.core.storage.cache import Arrays
from datamodules.decisions.layout import BLOCK
from datamodules.decisions.questions import QTYPES
from datamodules.decisions.shuffle import shuffle_options
from datamodules.tensors.buffers import empty_array

NO_LABEL = -100  # what torch's cross-entropy ignores
NO_LOGIT = -1e4
NOTHING = -1  # where a row's soft label or teacher logits start, if it has none

Draw = Callable[[int], np.ndarray]
_BLOCK_MASKS = np.tri(BLOCK + 1, BLOCK, -1, np.int64)  # row n starts with n ones


class EncodedRows:
    """Reads the arrays that `Builder` makes. It holds nothing for a row itself, so mapped arrays stay on disk.

    Tokens are stored in blocks of `BLOCK`, with each row padded to whole blocks, and the last block is all padding.
    """

    def __init__(self, arrays: Arrays, max_length: int) -> None:
        self.arrays, self.notes, self.max_length = arrays, json.loads(arrays["notes"].tobytes()), max_length
        self.has_soft = bool(arrays["first_soft"].max() != NOTHING)
        self.has_teacher = bool(arrays["first_teacher"].max() != NOTHING)
        most = self.notes["most_options"]
        self._markers, self._numbers = (sliding_window_view(arrays[name], most) for name in ("markers", "numbers"))

    def __len__(self) -> int:
        return len(self.arrays["length"])

    def batches(self, rows: np.ndarray, sizes: list[int], draw: Draw | None = None) -> Iterator[Batch]:
        """Consecutive batches of these sizes, as new tensors, each padded to its own longest row.

        All of them are gathered at once, because a small batch costs less to copy than the calls that copy it.
        With `draw`, which gives numbers of shape (rows, options), options are put in the order of those numbers.
        """
        arrays, edges = self.arrays, offsets_of(sizes)
        lengths, counts = arrays["length"][rows], arrays["options"][rows]
        blocks = -(-_greatest_of_each(lengths, edges, empty=1) // BLOCK)
        slots = _greatest_of_each(counts, edges, empty=2)
        ids, attention, row_edges = self._tokens(rows, lengths, np.repeat(blocks, sizes))
        columns = self._by_option(rows, counts, widest := int(slots.max()))
        if draw is not None:
            shuffle_options(columns, ids, row_edges[:-1], arrays["options_end"][rows], draw(widest))
        index, tensor = rows.astype(np.int64), torch.from_numpy
        spans = zip(pairwise(edges.tolist()), pairwise(row_edges[edges].tolist()), strict=True)
        shapes = zip((blocks * BLOCK).tolist(), slots.tolist(), strict=True)
        for ((start, end), (first, last)), (width, count) in zip(spans, shapes, strict=True):
            batch = {
                "index": tensor(index[start:end]),
                "input_ids": tensor(ids[first:last].reshape(-1, width)),
                "attention_mask": tensor(attention[first:last].reshape(-1, width)),
            }
            if width > self.max_length:
                for key in ("input_ids", "attention_mask"):
                    batch[key] = batch[key][:, : self.max_length].contiguous()
            for key, column in columns.items():
                too_wide = count < widest and column.ndim == 2
                batch[key] = tensor(column[start:end, :count].copy() if too_wide else column[start:end])
            yield batch

    def _tokens(self, rows: np.ndarray, lengths: np.ndarray, blocks: np.ndarray) -> tuple[np.ndarray, ...]:
        """The ids and the attention mask of rows padded to so many `blocks`, end to end, and where each row starts."""
        stored, edges = self.arrays["tokens"], offsets_of(blocks)
        places = np.arange(edges[-1])
        tokens_left = np.repeat(lengths + edges[:-1] * BLOCK, blocks) - places * BLOCK
        sources = np.repeat(self.arrays["first_block"][rows] - edges[:-1], blocks) + places
        sources[tokens_left <= 0] = len(stored) - 1
        ids, attention = (empty_array((len(places), BLOCK), np.int64) for _ in range(2))
        ids[:] = stored.take(sources, 0)
        _BLOCK_MASKS.take(tokens_left, 0, attention, mode="clip")
        return ids.reshape(-1), attention.reshape(-1), edges * BLOCK

    def _by_option(self, rows: np.ndarray, counts: np.ndarray, slots: int) -> Arrays:
        """All of a batch but its tokens, with `slots` options a row."""
        arrays, marked = self.arrays, np.arange(slots) < counts[:, None]
        columns = {
            "marker_pos": np.multiply(self._markers[arrays["first_option"][rows], :slots], marked, dtype=np.int64),
            "marker_mask": marked,
            "qtype": arrays["qtype"][rows],
            "labels": arrays["label"][rows],
            "truncated": arrays["truncated"][rows],
        }
        if self.has_soft:
            first, hard = arrays["first_soft"][rows], columns["labels"][:, None] == np.arange(slots)
            columns["soft_labels"] = np.where((first != NOTHING)[:, None], self._numbers[first, :slots] * marked, hard)
        if self.has_teacher:
            first = arrays["first_teacher"][rows]
            taught = columns["has_teacher"] = first != NOTHING
            columns["teacher_logits"] = np.where(marked & taught[:, None], self._numbers[first, :slots], NO_LOGIT)
        return columns

    def text(self, number: int) -> str:
        """One of the texts that the arrays `name`, `kept`, `shown` and `keys` refer to."""
        ends = self.arrays["text_ends"]
        return self.arrays["text"][ends[number - 1] if number else 0 : ends[number]].tobytes().decode()

    def answer(self, row: int, probabilities: Sequence[float]) -> dict[str, Any]:
        """A row's kept fields, question and answer, given the probability of each slot. Padding slots are ignored."""
        arrays = self.arrays
        first, count = arrays["first_option"][row], arrays["options"][row]
        keys = [self.text(number) for number in arrays["keys"][first : first + count].tolist()]
        by_key = dict(zip(keys, map(float, probabilities[:count]), strict=True))
        return json.loads(self.text(arrays["kept"][row]) or "{}") | {
            "question": self.text(arrays["name"][row]),
            "type": QTYPES[arrays["qtype"][row]],
            "answer": max(keys, key=by_key.__getitem__),
            "probabilities": by_key,
            "truncated": bool(arrays["truncated"][row]),
        }


def _greatest_of_each(values: np.ndarray, edges: np.ndarray, empty: int) -> np.ndarray:
    """The greatest value between each two edges, or `empty` where there is none."""
    return np.where(edges[:-1] < edges[1:], np.maximum.reduceat(np.append(values, 0), edges[:-1]), empty)
