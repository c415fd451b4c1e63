"""Times the split of generated group keys: `python -m benchmarks.splits [GROUPS]`.

The yardstick is `np.unique` of the same keys, which any grouped split has to do.
"""

import logging
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from datamodules.core.source import Source
from datamodules.core.splitting.result import split_source
from datamodules.core.splitting.rules import SplitRules


def seconds(work: Callable[[], object]) -> float:
    """The least of three runs."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def set_up(keys: np.ndarray, strata: Any, method: str) -> None:
    """What a rank does at set-up: check the index, split it, list the training rows and take the fingerprint."""
    source = Source()
    source.groups = keys
    split = split_source(source, [], SplitRules((0.8, 0.1, 0.1), 0, None, None, "error", method), strata=strata)
    split.rows("train")
    split.row_fingerprint()


def main(count: int) -> None:
    logging.getLogger("datamodules").setLevel(logging.ERROR)
    numbers = np.random.default_rng(0).permutation(count)
    names = np.array([f"patient-{number}" for number in numbers])
    cases = {
        "Integer keys": (numbers, None, "hash"),
        "Text keys": (names, None, "hash"),
        "Integer keys, two strata": (numbers, numbers % 2, "hash"),
        "Integer keys, strata of ten groups": (numbers, numbers // 10, "hash"),
        "Integer keys, by permutation": (numbers, None, "permutation"),
    }
    print(f"| {count:,} generated groups | Seconds | Times `np.unique` |\n|---|---|---|")
    for name, (keys, strata, method) in cases.items():
        ours = seconds(partial(set_up, keys, strata, method))
        print(f"| {name} | {ours:.2f} | {ours / seconds(partial(np.unique, keys, return_inverse=True)):.1f} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
