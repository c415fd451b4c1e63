"""A shuffle that keeps neighbouring rows near each other in time, so that they can be decoded together."""

from dataclasses import dataclass

import numpy as np

from datamodules.core.loading.orders import Order
from datamodules.core.source import expand_runs


@dataclass(frozen=True)
class Blocks(Order):
    """Shuffles blocks of `length` neighbouring rows, and deals each block over that many consecutive batches.

    The shuffled blocks are laid end to end and cut into one lane for each place in a global batch. Every batch takes
    the next row of every lane. So a batch holds as many blocks as rows, and since a place belongs to one rank, that
    rank alone reads the block.

    Blocks are counted from each of `starts`, the first rows of the recordings, so that none spans two. A row that
    sample weights repeat comes once in each of several copies of its block, which are shuffled like any others.
    """

    starts: np.ndarray
    length: int

    def regroup(self, rows: np.ndarray, global_size: int, rng: np.random.Generator) -> np.ndarray:
        rows = np.sort(rows)
        within = rows - self.starts[np.searchsorted(self.starts, rows, "right") - 1]
        blocks, copies = rows - within % self.length, np.arange(len(rows)) - np.searchsorted(rows, rows)
        by_copy = np.argsort(copies, kind="stable")
        rows, blocks, copies = rows[by_copy], blocks[by_copy], copies[by_copy]
        firsts = np.flatnonzero((np.diff(blocks, prepend=-1) != 0) | (np.diff(copies, prepend=0) != 0))
        sizes, shuffle = np.diff(firsts, append=len(rows)), rng.permutation(len(firsts))
        laid = rows[expand_runs(firsts[shuffle], sizes[shuffle])]
        arranged = np.empty_like(rows)
        for place, lane in enumerate(np.array_split(laid, global_size)):
            # Every other lane runs backwards, so that the two parts of a block that was cut come at the same time.
            arranged[place::global_size] = lane[::-1] if place % 2 else lane
        return arranged
