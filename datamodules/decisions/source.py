"""The rows of decision tables, tokenized once into the cache."""

import gc
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from datamodules.core.context import Context
from datamodules.core.errors import log, printable
from datamodules.core.source import Batch, Source, spread
from datamodules.core.storage.cache import Arrays, Cache
from datamodules.decisions.build import LAYOUT, SHOWN_CHARACTERS, Builder
from datamodules.decisions.checks import TableChecks
from datamodules.decisions.encoder import Encoder
from datamodules.decisions.layout import BLOCK
from datamodules.decisions.questions import QTYPES
from datamodules.decisions.rows import NOTHING, Draw, EncodedRows
from datamodules.decisions.tables.base import Table
from datamodules.decisions.tables.memory import InMemory

CACHE_BYTES_A_BYTE = 3  # an estimate
TOKENS_AT_ONCE = 1 << 16
NO_GROUP = "(none)"  # the key of rows that lack the field of `group_by`, as only those to predict may


@dataclass(frozen=True)
class Settings:
    group_by: str | None
    require_teacher: bool
    bucket_by_length: bool
    shuffle_options: bool


@contextmanager
def _no_cycle_collection() -> Iterator[None]:
    """Records hold no cycles, yet so many of them set off full collections that those took a third of a build."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class DecisionsSource(Source):
    """A row is one question about one state. It needs no hook: the compact batch is what the model gets."""

    cheap_reads = True

    def __init__(
        self, tables: Sequence[Table], splits: Sequence[str | None], encoder: Encoder, settings: Settings, cache: Cache
    ) -> None:
        self.tables, self.encoder, self.settings = tables, encoder, settings
        arrays = self._cached_arrays(cache)
        self.rows = EncodedRows(arrays, encoder.max_length)
        self.checks = TableChecks(self.rows, tables, splits, settings.require_teacher, settings.group_by)
        self.origins = arrays["input"]
        if settings.group_by is None:
            self.groups, self.group_name = arrays["group"], "state"
            if not np.array_equal(arrays["former_group"], self.groups):
                self.former_groups = arrays["former_group"]
        else:
            _, first, group_of_row = np.unique(arrays["group"], return_index=True, return_inverse=True)
            names = np.array([self.rows.text(number) or NO_GROUP for number in arrays["shown"][first].tolist()], str)
            self.groups, self.group_name = names[group_of_row], f"field {settings.group_by}"
        if settings.bucket_by_length:
            blocks = -(-arrays["length"] // BLOCK)
            self.lengths = blocks.astype(np.min_scalar_type(blocks.max()))
        self.rows_per_read = max(1, int(TOKENS_AT_ONCE / arrays["length"].mean()))
        if cut := int(arrays["truncated"].sum()):
            log.warning(
                "%s of %s rows were truncated to fit max_length=%d and head_length=%d; the first is %s.",
                *(f"{cut:,}", f"{len(self.rows):,}", encoder.max_length, encoder.head_length),
                printable(self.checks.where(int(arrays["truncated"].argmax()))),
            )

    def _cached_arrays(self, cache: Cache) -> Arrays:
        tables, group_by = self.tables, self.settings.group_by
        files = [table.path for table in tables if not isinstance(table, InMemory)]
        contents = [[number, table.digest] for number, table in enumerate(tables) if isinstance(table, InMemory)]
        # As text, because a digest ignores the order of a dict, and that of `options` matters.
        choices = [self.encoder.fingerprint, json.dumps(self.encoder.settings), group_by, contents]
        size = CACHE_BYTES_A_BYTE * sum(table.size for table in tables)
        with _no_cycle_collection():
            return cache.arrays("decisions", files, Builder(tables, self.encoder, group_by), choices, size, LAYOUT)

    def location(self, row: int) -> tuple[str, int]:
        return str(self.tables[self.rows.arrays["input"][row]].path), int(self.rows.arrays["line"][row])

    def label(self, key: Any) -> str:
        if self.settings.group_by is not None or not len(rows := np.flatnonzero(self.groups == key)):
            return repr(key)
        text = self.rows.text(self.rows.arrays["shown"][rows[0]])
        return repr(text + "..." * (len(text) == SHOWN_CHARACTERS))

    def fit(self, rows: np.ndarray, stored: dict[str, Any] | None) -> dict[str, Any]:
        fitted = {"tokenizer": self.encoder.fingerprint, "rendering": self.encoder.parser.rendering}
        for name in fitted:
            if stored and stored[name] != fitted[name]:
                log.warning("The %s is not the one that the checkpoint was trained with, so ids differ.", name)
        return fitted

    def supervised(self, rows: np.ndarray) -> np.ndarray:
        """Which rows have a label or a teacher."""
        return (self.rows.arrays["label"][rows] >= 0) | (self.rows.arrays["first_teacher"][rows] != NOTHING)

    def read(self, rows: np.ndarray, context: Context) -> Batch:
        (batch,) = self.rows.batches(rows, [len(rows)], self._option_draws(context))
        del batch["index"]
        return batch

    def read_steps(self, context: Context, sizes: list[int]) -> Iterator[Batch]:
        return self.rows.batches(context.rows, sizes, self._option_draws(context))

    def _option_draws(self, context: Context) -> Draw | None:
        if not self.settings.shuffle_options:
            return None
        if context.training:
            return partial(context.random_array, stream="options")
        return lambda slots: np.zeros((len(context.rows), slots))

    def scan(self) -> None:
        self.checks.before_training()

    def describe(self, rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        arrays = self.rows.arrays
        facts: dict[str, Any] = {
            "max_length": self.encoder.max_length,
            "tokens_per_row": spread(arrays["length"]),
            "options_per_row": spread(arrays["options"]),
            "truncated_rows": int(arrays["truncated"].sum()),
            "unlabelled_rows": int((arrays["label"] < 0).sum()),
            "soft_labelled_rows": int((arrays["first_soft"] != NOTHING).sum()),
            "rows_with_teacher": int((arrays["first_teacher"] != NOTHING).sum()),
        }
        for qtype, name in enumerate(QTYPES):
            if len(labels := arrays["label"][(arrays["qtype"] == qtype) & (arrays["label"] >= 0)]):
                facts[f"{name}_labels"] = {str(label): int(count) for label, count in enumerate(np.bincount(labels))}
        return facts
