"""`split_method="hash"`: a group's side and fold follow from its own identity and the seed, whatever else is there.

The results are pinned by a test. A change here would move trained groups into test for everyone.
"""

from collections.abc import Sequence

import numpy as np
import xxhash

from datamodules.core.sides import TEST, TRAIN, VAL


def draw(hashes: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """A uniform number in [0, 1) for each hash. Draws with another seed or purpose are independent."""
    salt = np.uint64(xxhash.xxh3_64_intdigest(f"{purpose} {seed}".encode()))
    bits = hashes * np.uint64(0x9E3779B97F4A7C15) + salt  # SplitMix64
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> 31
    return (bits >> 11) * 2.0**-53


def hashed_sides(hashes: np.ndarray, fractions: Sequence[float], seed: int) -> np.ndarray:
    """The side of each group.

    One draw decides test, and another divides the rest between train and val. So test depends on its own share
    alone, and a group that is val in a plain path is also val when val is cut from a given train split.
    """
    train, val, test = (float(share) for share in fractions)
    if train + val == 0:
        return np.full(len(hashes), TEST, np.uint8)
    sides = np.full(len(hashes), TRAIN, np.uint8)
    sides[draw(hashes, seed, "val") < val / (train + val)] = VAL
    sides[draw(hashes, seed, "test") < test] = TEST
    return sides


def hashed_folds(hashes: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """The fold of each group."""
    return (draw(hashes, seed, "fold") * folds).astype(np.int64)
