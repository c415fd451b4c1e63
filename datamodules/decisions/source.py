"""Tokenized rows, gathered from flat arrays into padded batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from datamodules.core.context import Context
from datamodules.core.errors import Problems, log
from datamodules.core.source import Batch, Source, offsets_of, spread
from datamodules.core.storage.cache import Cache
from datamodules.core.storage.paths import Input
from datamodules.decisions.build import LAYOUT, ROW, Builder
from datamodules.decisions.encoder import Encoder
from datamodules.decisions.questions import MAX_OPTIONS, QTYPES
from datamodules.decisions.shuffle import shuffle_options

NO_LABEL = -100  # what torch's cross-entropy ignores
NO_LOGIT = -1e4
MULTIPLE = 8  # batches are padded to this, for tensor cores


@dataclass(frozen=True)
class Options:
    rendering: str
    group_by: str | None
    require_teacher: bool
    bucket_by_length: bool
    shuffle_options: bool


def _prefix_masks(width: int, dtype: type) -> np.ndarray:
    """A table whose row `n` starts with `n` ones, as a view of one short array."""
    return sliding_window_view((np.arange(2 * width) < width).astype(dtype), width)[::-1]


class DecisionsSource(Source):
    cheap_reads = True

    def __init__(self, inputs: Sequence[Input], encoder: Encoder, options: Options, cache: Cache) -> None:
        self.inputs, self.encoder, self.options = inputs, encoder, options
        files = [item.path for item in inputs]
        build = Builder(files, encoder, options.rendering, options.group_by)
        settings = [encoder.fingerprint, encoder.max_length, encoder.head_length, encoder.strict]
        settings += [options.rendering, options.group_by]
        size = 3 * sum(file.stat().st_size for file in files if file.exists())
        arrays = cache.arrays("decisions", files, build, settings, size, LAYOUT)
        self._columns = dict(zip(ROW, arrays["rows"].T, strict=True))
        self.origins, self.groups, self.group_name = self._columns["file"], arrays["groups"], "state"
        if options.group_by is not None:
            self.groups, self.group_name = arrays["names"][self.groups], f"field {options.group_by}"
        self._check_files()
        self._length, self._count = (self._columns[name].astype(np.int64) for name in ("length", "options"))
        self._first_token, self._first_option = offsets_of(self._length), offsets_of(self._count)
        self._qtype, self._truncated = self._columns["qtype"].astype(np.int64), self._columns["truncated"] > 0
        self._labels = np.where(self._columns["label"] < 0, NO_LABEL, self._columns["label"]).astype(np.int64)
        self._any = {name: bool(self._columns[f"has_{name}"].any()) for name in ("soft", "teacher")}
        self._tokens = sliding_window_view(arrays["tokens"], encoder.max_length)
        self._by_option = {
            name: sliding_window_view(arrays[name], MAX_OPTIONS) for name in ("markers", "soft", "teacher")
        }
        self._attended, self._marked = (_prefix_masks(encoder.max_length, np.int64), _prefix_masks(MAX_OPTIONS, bool))
        if options.bucket_by_length:
            eighths = -(-self._length // MULTIPLE)
            self.lengths = eighths.astype(np.min_scalar_type(eighths.max()))
        if cut := int(self._truncated.sum()):
            log.warning(
                "%s of %s rows were truncated to fit max_length=%d and head_length=%d; the first is %s.",
                *(f"{cut:,}", f"{len(self._length):,}", encoder.max_length, encoder.head_length),
                self._where(int(self._truncated.argmax())),
            )

    def location(self, row: int) -> tuple[str, int]:
        return str(self.inputs[self._columns["file"][row]].path), int(self._columns["line"][row])

    def _where(self, row: int) -> str:
        return "{}: line {}".format(*self.location(row))

    def _check_files(self) -> None:
        """What depends on a file as a whole, or on the split that it was given for."""
        edges = np.searchsorted(self._columns["file"], np.arange(len(self.inputs) + 1))
        with Problems() as problems:
            for item, start, end in zip(self.inputs, edges, edges[1:], strict=False):
                taught = self._columns["has_teacher"][start:end] > 0
                if start == end:
                    problems.add(f"{item.path}: holds no rows.")
                if item.split == "predict" or start == end:
                    continue
                if not taught.all() and (
                    taught.any() or (self.options.require_teacher and item.split in (None, "train"))
                ):
                    cause = (
                        f"line {self.location(start + taught.argmax())[1]} has"
                        if taught.any()
                        else "require_teacher needs"
                    )
                    problems.add(f'{self._where(start + taught.argmin())}: has no "teacher_logits", which {cause}.')
                if self.options.group_by is not None and (missing := self.groups[start:end] == "").any():
                    problems.add(
                        f"{self._where(start + missing.argmax())}: has no {self.options.group_by!r} to group by."
                    )

    def fit(self, rows: np.ndarray, stored: dict[str, Any] | None) -> dict[str, Any]:
        fitted = {"tokenizer": self.encoder.fingerprint, "rendering": self.options.rendering}
        for name in fitted:
            if stored and stored[name] != fitted[name]:
                log.warning("The %s is not the one that the checkpoint was trained with, so ids differ.", name)
        return fitted

    def supervised(self, rows: np.ndarray) -> np.ndarray:
        """Which rows have a label or a teacher."""
        return (self._labels[rows] >= 0) | (self._columns["has_teacher"][rows] > 0)

    def read(self, rows: np.ndarray, context: Context) -> Batch:
        lengths, counts, first = self._length[rows], self._count[rows], self._first_option[rows]
        width = -(-max(lengths.tolist(), default=1) // MULTIPLE) * MULTIPLE  # slicing caps it at max_length
        slots = max(counts.tolist(), default=2)
        attention, marked = self._attended[lengths, :width], self._marked[counts, :slots]
        ids = self._tokens[self._first_token[rows], :width].astype(np.int64)
        np.copyto(ids, self.encoder.pad, where=attention == 0)
        batch = {
            "input_ids": ids,
            "attention_mask": attention,
            "marker_pos": np.multiply(self._by_option["markers"][first, :slots], marked, dtype=np.int64),
            "marker_mask": marked,
            "qtype": self._qtype[rows],
            "labels": self._labels[rows],
            "truncated": self._truncated[rows],
        }
        if self._any["soft"]:
            soft, hard = (self._by_option["soft"][first, :slots] * marked, batch["labels"][:, None] == np.arange(slots))
            batch["soft_labels"] = np.where(self._columns["has_soft"][rows, None], soft, hard)
        if self._any["teacher"]:
            taught = batch["has_teacher"] = self._columns["has_teacher"][rows] > 0
            batch["teacher_logits"] = np.where(
                marked & taught[:, None], self._by_option["teacher"][first, :slots], NO_LOGIT
            )
        if self.options.shuffle_options:
            batch["option_order"] = np.tile(np.arange(slots), (len(rows), 1))
            if context.training:
                shuffle_options(
                    batch, self._columns["options_end"][rows], context.random_array(slots, stream="options")
                )
        return batch

    def describe(self, rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        facts: dict[str, Any] = {
            "max_length": self.encoder.max_length,
            "tokens_per_row": spread(self._length),
            "options_per_row": spread(self._count),
            "truncated_rows": int(self._truncated.sum()),
            "unlabelled_rows": int((self._labels < 0).sum()),
            "soft_labelled_rows": int(self._columns["has_soft"].sum()),
            "rows_with_teacher": int(self._columns["has_teacher"].sum()),
        }
        for qtype, name in enumerate(QTYPES):
            if len(labels := self._labels[(self._qtype == qtype) & (self._labels >= 0)]):
                facts[f"{name}_labels"] = {str(label): int(count) for label, count in enumerate(np.bincount(labels))}
        return facts
