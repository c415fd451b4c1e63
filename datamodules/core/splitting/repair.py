"""Moves the fewest groups that leave no split or fold empty, in any stratum that has enough groups to fill them.

A place is a side or a fold. Each group has a rank, which comes from its hash. Two rules keep growing data from turning
a trained group into a held-out one:

- An empty held-out side takes a spare group of the other held-out side before it takes one from train. So the number
  of groups that leave train can only fall as a stratum grows.
- Those that leave train are the first by rank. A group that is among the first few of a larger stratum was among the
  first few of the smaller one, and so was held out before.
"""

from collections.abc import Iterable

import numpy as np

from datamodules.core.index import Membership
from datamodules.core.source import offsets_of

MAX_CHAIN = 2
"""How many further moves in a row may make up for a move that empties a place of another stratum."""
MAX_TRIES = 8
"""How many groups are tried at each step of such a chain."""


def fill_empty_places(
    places: np.ndarray, ranks: np.ndarray, membership: Membership, needs: np.ndarray, train: int | None
) -> np.ndarray:
    """Returns the new place of each group.

    Args:
        places: The place of each group.
        ranks: A number for each group. Lower ones move first.
        membership: The strata of each group.
        needs: For each stratum and place, whether the stratum should have a group there.
        train: The place that is trained on, or None for folds, which are all alike.
    """
    cells = membership.strata * needs.shape[1] + places[membership.groups]
    counts = np.bincount(cells, minlength=needs.size).reshape(needs.shape)
    sizes = counts.sum(1)
    needs = needs & (sizes >= needs.sum(1))[:, None]
    lacking = np.flatnonzero((needs & (counts == 0)).any(1))
    if not len(lacking):
        return places
    repair = _Repair(places, ranks, membership, needs, counts, train)
    for stratum in lacking[np.argsort(sizes[lacking], kind="stable")].tolist():
        repair.fill_stratum(stratum)
    return np.array(repair.places, places.dtype)


class _Repair:
    """The places while groups are being moved. It works on lists, as each step touches only a few numbers."""

    def __init__(
        self,
        places: np.ndarray,
        ranks: np.ndarray,
        membership: Membership,
        needs: np.ndarray,
        counts: np.ndarray,
        train: int | None,
    ) -> None:
        self.original: list[int] = places.tolist()
        self.places = list(self.original)
        self.needs: list[list[bool]] = needs.tolist()
        self.counts: list[list[int]] = counts.tolist()
        self.train = train
        self._members = membership.groups[np.lexsort((ranks[membership.groups], membership.strata))]
        self._member_starts = offsets_of(counts.sum(1))
        self._strata: list[int] = membership.strata.tolist()
        self._strata_starts = offsets_of(np.bincount(membership.groups, minlength=len(places))).tolist()

    def members(self, stratum: int) -> list[int]:
        """The stratum's groups, by rank."""
        return self._members[self._member_starts[stratum] : self._member_starts[stratum + 1]].tolist()

    def strata(self, group: int) -> list[int]:
        return self._strata[self._strata_starts[group] : self._strata_starts[group + 1]]

    def move(self, group: int, place: int) -> None:
        for stratum in self.strata(group):
            self.counts[stratum][self.places[group]] -= 1
            self.counts[stratum][place] += 1
        self.places[group] = place

    def relying_on(self, group: int) -> list[int]:
        """The strata that need the group where it is, because they have no other there."""
        place = self.places[group]
        return [s for s in self.strata(group) if self.needs[s][place] and self.counts[s][place] == 1]

    def fill_stratum(self, stratum: int) -> None:
        needed = [place for place, need in enumerate(self.needs[stratum]) if need]
        for place in reversed(needed):  # Test chooses before val, so that it keeps its group as the data grows.
            self.fill(stratum, place, MAX_CHAIN, [])
        if self.train is not None:
            self.hold_out_first(stratum, [place for place in needed if place != self.train])

    def hold_out_first(self, stratum: int, held_out: list[int]) -> None:
        """Holds out the groups that the stratum would give up by itself, even if another's moves have filled it.

        The other stratum may grow and stop needing its moves. These groups would then be held out after training.
        """
        members = self.members(stratum)
        trained = [group for group in members if self.original[group] == self.train]
        shortfall = len(held_out) - (len(members) - len(trained))
        for group in trained[: max(shortfall, 0)]:
            if self.places[group] == self.train and not self.relying_on(group):
                self.move(group, held_out[0])

    def fill(self, stratum: int, place: int, chain: int, moves: list[tuple[int, int]]) -> bool:
        """Gives the stratum a group in `place`, at no other stratum's cost. Returns whether that was possible.

        `moves` lists the groups that this attempt has moved, each with the place that it came from.
        """
        if self.counts[stratum][place]:
            return True
        moved = {group for group, _ in moves}
        candidates = [group for group in self.members(stratum) if group not in moved]
        candidates.sort(key=lambda group: self.places[group] == self.train)
        for group in candidates:
            if not self.relying_on(group):
                moves.append((group, self.places[group]))
                self.move(group, place)
                return True
        for group in candidates[: MAX_TRIES if chain else 0]:
            start, left, emptied = len(moves), self.places[group], self.relying_on(group)
            moves.append((group, left))
            self.move(group, place)
            if all(self.fill(other, left, chain - 1, moves) for other in emptied):
                return True
            self.undo(reversed(moves[start:]))
            del moves[start:]
        return False

    def undo(self, moves: Iterable[tuple[int, int]]) -> None:
        for group, place in moves:
            self.move(group, place)
