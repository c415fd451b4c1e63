"""The limit where loading is one memory copy: every core copies rows out of a mapping, and does nothing else.

What to copy is worked out beforehand, and the outputs are made once. No batch is handed to anyone.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from benchmarks.store import Store, is_picture
from datamodules.core.source import expand_runs
from datamodules.core.storage.mapped import read_only_tensor
from datamodules.core.threads import cores, map_ahead
from datamodules.ugc.release import REGION_WIDTH, REGIONS

PLANNED_BATCHES = 128

Plan = list[list[Callable[[], Any]]]
"""For each batch, the calls that copy it."""


def plan_pictures(store: Store, batch_size: int, steps: Iterator[np.ndarray]) -> Plan:
    """Each decoded frame is cast to float32, with no arithmetic. Two outputs take turns, as a loop's batches do."""
    stored = [read_only_tensor(array) for key, array in store.arrays.items() if is_picture(key)]
    outputs = cycle([[torch.ones(batch_size, *frames.shape[1:]) for frames in stored] for _ in range(2)])
    return [
        [
            partial(out[place].copy_, frames[row])
            for frames, out in zip(stored, targets, strict=True)
            for place, row in enumerate(rows.tolist())
        ]
        for rows, targets in zip(steps, outputs, strict=False)
    ]


def plan_events(module: Any, steps: Iterator[np.ndarray]) -> Plan:
    """The posts and images of each batch of events, from the release's own files. Padding is one memset."""
    split = module.source.splits[0]
    paired = np.flatnonzero(np.diff(split.image_offsets))
    events = [paired[rows] for rows in steps]
    plan: Plan = [[] for _ in events]
    images = split.regions.array.reshape(-1, REGIONS, REGION_WIDTH)
    for items, offsets in ((split.posts.array, split.post_offsets), (images, split.image_offsets)):
        counts = [np.diff(offsets)[chosen] for chosen in events]
        totals = [n.sum() if module.options.packed else len(n) * n.max() for n in counts]
        outputs = cycle(np.ones((2, max(totals), *items.shape[1:]), items.dtype))
        for calls, chosen, n, total, out in zip(plan, events, counts, totals, outputs, strict=False):
            calls.append(partial(items.take, expand_runs(offsets[chosen], n), 0, out[: n.sum()], "clip"))
            calls.append(partial(out[n.sum() : total].view(np.uint8).fill, 0))
    return plan


def bare_copy_rate(module: Any, store: Store, batch_size: int, duration: float) -> float | None:
    """Rows a second over all cores. None for a workload that is more than a copy."""
    has_pictures = any(map(is_picture, store.arrays))
    if not has_pictures and "regions" not in store.arrays:
        return None
    full = (rows for rows in store.plan(batch_size) if len(rows) == min(batch_size, len(store)))
    plans = [
        plan_pictures(store, batch_size, steps) if has_pictures else plan_events(module, steps)
        for steps in (islice(full, PLANNED_BATCHES) for _ in range(cores()))
    ]

    def run(plan: Plan) -> float:
        batches = cycle(plan)
        for _ in range(2):  # the first is a warm-up
            count, start = 0, time.perf_counter()
            while time.perf_counter() - start < duration:
                for call in next(batches):
                    call()
                count += 1
        return count * min(batch_size, len(store)) / (time.perf_counter() - start)

    return sum(map_ahead(run, plans, cores()))
