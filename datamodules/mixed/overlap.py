"""Groups that one member of a mix trains on and another holds out."""

from collections.abc import Collection, Iterator, Mapping
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from datamodules.core.errors import Problems, log, printable
from datamodules.core.lightning.module import DataModule


class Overlap(NamedTuple):
    trains: str
    holds_out: str
    split: str
    groups: np.ndarray


def overlaps(members: Mapping[str, DataModule[Any]]) -> Iterator[Overlap]:
    for (trains, one), (holds_out, other) in permutations(members.items(), 2):
        if not one.source.shares_keys_with(other.source):
            continue
        trained = one.assignment.identities("train")
        for split in ("val", "test"):
            held_out = other.assignment.identities(split)
            if trained.dtype.kind == held_out.dtype.kind and len(shared := np.intersect1d(trained, held_out)):
                yield Overlap(trains, holds_out, split, shared)


def resolve_overlaps(members: Mapping[str, DataModule[Any]], on_overlap: str, trained_before: Collection[str]) -> None:
    """Raises, or drops shared groups from train.

    `trained_before` names the members of a checkpoint. What those have trained on cannot be untrained, so a
    member that is new to the mix loses it from val and test instead.
    """
    if on_overlap == "keep":
        return
    with Problems() as problems:
        for trains, holds_out, split, groups in list(overlaps(members)):
            fact = f"{trains!r} trains on {len(groups):,} group(s) that are in {split} of {holds_out!r}"
            if on_overlap == "error":
                source = members[trains].source
                examples = ", ".join(source.label(key) for key in groups[:3].tolist())
                problems.add(
                    f"{fact}, such as {source.group_name} {examples}. Give the members the same split_seed and "
                    "fractions, or pass on_overlap='drop' to leave them out of train, or 'keep' if the keys are "
                    "equal by chance."
                )
                continue
            too_late = trains in trained_before and holds_out not in trained_before
            loser, side = (holds_out, split) if too_late else (trains, "train")
            members[loser].leave_out(side, groups)
            log.warning("%s", printable(f"{fact}; they are left out of {side} of {loser!r}."))
