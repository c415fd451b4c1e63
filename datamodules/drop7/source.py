"""Drop7 records as rows, grouped by the seed of their game."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datamodules.core.context import Context
from datamodules.core.errors import Problems
from datamodules.core.source import Batch, Source, offsets_of, spread, with_first
from datamodules.core.storage.cache import Cache
from datamodules.core.storage.joined import JoinedRows
from datamodules.core.storage.paths import Input
from datamodules.drop7.index import index_games
from datamodules.drop7.planes import decode_records, draw_planes
from datamodules.drop7.records import as_records, map_states


class Drop7Source(Source):
    """The compact batch is the records themselves, 49 times smaller than the planes that the hook makes of them."""

    group_name = "gameSeed"
    run_lengths: np.ndarray
    rows_per_read, rows_per_finish = 65536, 2048
    finish_on_demand = ("board", "disc_plane", "clock")
    cheap_reads = True

    def __init__(self, inputs: Sequence[Input], mirror: bool, keep_explored: bool, cache: Cache) -> None:
        self.mirror, files = mirror, []
        with Problems() as problems:
            for item in inputs:
                with problems.collect():
                    files.append(map_states(item.path))
            if files:
                games = index_games(files, not keep_explored, cache)
        self._rows = JoinedRows(files)
        self.groups, self.run_lengths = games.seeds, games.run_lengths
        self.origins = np.repeat(np.arange(len(files)), games.runs_per_file)
        self.usable = None if keep_explored else games.unexplored

    def check_files(self) -> None:
        self._rows.check()

    def read(self, rows: np.ndarray, context: Context) -> Batch:
        return {"records": self._rows.take(rows)}

    def prepare(self, batch: Batch, context: Context) -> Batch:
        mirrored = context.random(stream="mirror") < 0.5 if self.mirror and context.training else None
        return {"index": batch["index"], **decode_records(batch["records"], mirrored)}

    def finish(self, batch: Batch, context: Context) -> Batch:
        planes = draw_planes(batch.pop("board"), batch.pop("disc_plane"), batch.pop("clock"))
        return with_first(batch, {"planes": planes})

    def describe(self, rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        files, firsts = self._rows.files, as_records(self._rows.take(offsets_of(self.run_lengths)[:-1]))
        return {
            "files": len(files),
            "games": len(firsts),
            "censored_games": int(firsts["censoredGame"].sum()),
            "moves_per_game": spread(firsts["movesToDeath"].astype(int) + firsts["moveIndex"]),
            "explored_rows": sum(int(as_records(file.array)["explored"].sum()) for file in files),
        }
