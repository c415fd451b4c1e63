"""Drop7 records as rows, grouped by the seed of their game."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from datamodules.core.context import Context
from datamodules.core.errors import Problems
from datamodules.core.source import Batch, Source, offsets_of, spread
from datamodules.core.storage.mapped import read_only_tensor
from datamodules.core.storage.paths import Input
from datamodules.drop7.planes import BLOCK_ROWS, RECORD, decode_records, draw_planes
from datamodules.drop7.records import open_states
from datamodules.tensors.buffers import empty_array


class Drop7Source(Source):
    group_name = "gameSeed"
    rows_at_once = (16 * BLOCK_ROWS, BLOCK_ROWS)
    cheap_reads = True

    def __init__(self, inputs: Sequence[Input], mirror: bool, keep_explored: bool) -> None:
        self.mirror, self.files = mirror, []
        with Problems() as problems:
            for item in inputs:
                with problems.collect():
                    self.files.append(open_states(item.path))
        self.groups = np.concatenate([file.seeds for file in self.files])
        self.run_lengths = np.concatenate([file.run_lengths for file in self.files])
        self.origins = np.repeat(np.arange(len(inputs)), [len(file.seeds) for file in self.files])
        self._starts = offsets_of([len(file.records) for file in self.files])
        self._first_file = read_only_tensor(self.files[0].bytes.array)  # torch gathers on several cores
        if not keep_explored:
            self.usable = np.concatenate([file.records["explored"] == 0 for file in self.files])

    def read(self, rows: np.ndarray, context: Context) -> Batch:
        records = empty_array((len(rows), RECORD.itemsize), np.uint8)
        if len(self.files) == 1:
            self.files[0].bytes.check()
            torch.index_select(self._first_file, 0, torch.from_numpy(rows), out=torch.from_numpy(records))
            return {"records": records}
        order = np.argsort(rows)
        ascending = rows[order]
        edges = np.searchsorted(ascending, self._starts)
        for number in np.flatnonzero(np.diff(edges)).tolist():
            part = slice(edges[number], edges[number + 1])
            records[order[part]] = self.files[number].bytes.array.take(ascending[part] - self._starts[number], 0)
        return {"records": records}

    def prepare(self, batch: Batch, context: Context) -> Batch:
        mirrored = context.random(stream="mirror") < 0.5 if self.mirror and context.training else None
        return {"index": batch["index"], **decode_records(batch["records"], mirrored)}

    def finish(self, batch: Batch, context: Context) -> Batch:
        return {"index": batch["index"], "planes": draw_planes(batch.pop("blank"), batch.pop("marks")), **batch}

    def describe(self, rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        firsts = np.concatenate([file.records[offsets_of(file.run_lengths)[:-1]] for file in self.files])
        return {
            "files": len(self.files),
            "games": len(firsts),
            "censored_games": int(firsts["censoredGame"].sum()),
            "moves_per_game": spread(firsts["movesToDeath"].astype(int) + firsts["moveIndex"]),
            "explored_rows": sum(int(file.records["explored"].sum()) for file in self.files),
        }
