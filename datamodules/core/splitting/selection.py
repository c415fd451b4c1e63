"""Choosing part of the data after the split, for `Source.select`, so that the choice moves no group."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from datamodules.core.sides import NOWHERE

Entry = tuple[Any, Any, int]
"""A stratum, a group and its side."""


def keep_at_most(
    limit: int | None, groups: Any, sides: np.ndarray, strata: Any = None, among: np.ndarray | None = None
) -> np.ndarray:
    """For each run, whether it belongs to the first `limit` groups, in the order of the runs.

    Every side that has a group keeps one. It takes the place of a later group of another side, and only a limit that
    is too low for that is exceeded. A stratum keeps all its sides too, if the limit allows. For `Source.select`,
    repeat the result by `run_lengths`.

    Args:
        limit: How many groups to keep, in each stratum if there are `strata`. None keeps all.
        groups: The group key of each run.
        sides: The side of each run.
        strata: A label for each run.
        among: For each run, whether it may be kept at all, such as whether its task was asked for.
    """
    allowed = np.ones(len(sides), bool) if among is None else np.array(among, bool)
    if limit is None:
        return allowed
    labels = [None] * len(sides) if strata is None else np.asarray(strata).tolist()
    entries = list(zip(labels, np.asarray(groups).tolist(), sides.tolist(), strict=True))
    candidates = list(dict.fromkeys(entries[run] for run in np.flatnonzero(allowed & (sides != NOWHERE))))
    by_stratum = defaultdict(list)
    for entry in candidates:
        by_stratum[entry[0]].append(entry)

    kept: list[Entry] = []
    for members in by_stratum.values():
        first = members[:limit]
        kept += _with_every_side(first, members) if limit >= len({side for _, _, side in members}) else first
    chosen = set(_with_every_side(kept, candidates))
    return allowed & np.array([entry in chosen for entry in entries], bool)


def _with_every_side(kept: list[Entry], candidates: list[Entry]) -> list[Entry]:
    """Adds a candidate of each side that `kept` lacks, where possible in place of a spare entry of its stratum."""
    kept = list(kept)
    for side in sorted({entry[2] for entry in candidates} - {entry[2] for entry in kept}):
        counts = Counter(entry[2] for entry in kept)
        last_spare = {entry[0]: entry for entry in kept if counts[entry[2]] > 1}
        offers = [entry for entry in candidates if entry[2] == side]
        offer = next((entry for entry in offers if entry[0] in last_spare), offers[0])
        if offer[0] in last_spare:
            kept.remove(last_spare[offer[0]])
        kept.append(offer)
    return kept
