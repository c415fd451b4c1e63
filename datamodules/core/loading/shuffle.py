"""A shuffle of many rows that is worked out a slice at a time, so that an epoch starts at once."""

import math

import numpy as np

ROUNDS = 2


class LazyShuffle:
    """`rows` in a random order, less the first `skip`. Slicing gives an array.

    A place is a cell in a near-square grid. Each round shifts every grid row, and then every grid column, by a
    random amount of its own (a Feistel network). A place that lands past the last row is sent round again.
    """

    def __init__(self, rows: np.ndarray, rng: np.random.Generator, skip: int = 0) -> None:
        self.rows, self.skip = rows, skip
        self.bits = math.isqrt(len(rows)).bit_length()
        self.width, self.height = 1 << self.bits, -(-len(rows) >> self.bits)
        self.across = rng.integers(self.width, size=(ROUNDS, self.height))
        self.down = rng.integers(self.height, size=(ROUNDS, self.width))

    def _scramble(self, places: np.ndarray) -> np.ndarray:
        y, x = places >> self.bits, places & self.width - 1
        for across, down in zip(self.across, self.down, strict=True):
            x ^= across[y]
            y -= down[x]
            y += y >> 63 & self.height  # modulo, without a division
        return y << self.bits | x

    def __getitem__(self, part: slice) -> np.ndarray:
        wanted = range(self.skip, len(self.rows))[part]
        places = self._scramble(np.arange(wanted.start, wanted.stop, wanted.step))
        while len(outside := np.flatnonzero(places >= len(self.rows))):
            places[outside] = self._scramble(places[outside])
        return self.rows.take(places)
