"""The side of every row: a fresh or given split, corrected by what a file or a checkpoint remembers."""

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np
import xxhash

from datamodules.core.errors import DataError, Problems, log
from datamodules.core.sides import NOWHERE, PREDICT, SIDES, SPLITS, TEST, TRAIN, VAL
from datamodules.core.source import Source
from datamodules.core.splitting.remembered import RememberedSplit
from datamodules.core.splitting.rules import SplitRules, TooFewGroups, fold_groups, split_groups
from datamodules.core.storage.paths import Input


class Assignment:
    """A side for each run of a source's rows.

    It starts as the given splits, or else as a fresh split. `obey` and `fold` then change it, and must
    come before the first question about rows.
    """

    def __init__(self, source: Source, inputs: Sequence[Input], rules: SplitRules) -> None:
        self.source, self.inputs, self.rules = source, inputs, rules
        groups = np.asarray(source.groups)
        if groups.ndim != 1 or not len(groups):
            raise DataError(f"{self._where()}holds no rows.")
        groups = groups.astype(np.int64 if groups.dtype.kind in "iub" else str, copy=False)
        self.keys, self._group = np.unique(groups, return_inverse=True)
        self._rows: dict[str, np.ndarray] = {}
        given = {item.split for item in inputs} - {None}
        self._sides = np.full(len(groups), TRAIN, np.uint8)
        self._dealt = np.zeros(len(groups), bool)  # runs whose side is ours to choose
        if not given:
            self._deal(lambda count, strata: split_groups(count, rules.fractions, rules.seed, strata))
            return
        if source.origins is None and len(inputs) > 1:
            raise TypeError(f"{type(source).__name__} must set `origins` to take given splits.")
        side_of_input = np.array([SPLITS.index(str(item.split)) for item in inputs], np.uint8)
        self._sides[:] = side_of_input[0 if source.origins is None else source.origins]
        self._resolve_overlap()
        train, val, _ = rules.fractions
        if "train" in given and "val" not in given and val > 0 and rules.folds is None:
            shares = (train / (train + val), val / (train + val), 0)
            self._deal(lambda count, strata: split_groups(count, shares, rules.seed, strata))

    def _where(self) -> str:
        more = f" and {len(self.inputs) - 1:,} more" if len(self.inputs) > 1 else ""
        return f"{self.inputs[0].path}{more}: " if self.inputs else ""

    def _present(self, runs: np.ndarray) -> np.ndarray:
        """For each group, whether any of the chosen runs belongs to it."""
        present = np.zeros(len(self.keys), bool)
        present[self._group[runs]] = True
        return present

    def _deal(self, deal: Callable[[int, np.ndarray | None], np.ndarray]) -> None:
        """Lets `deal` choose new sides for the groups that are now in train or val."""
        runs = self._sides <= VAL
        groups = self._present(runs)
        strata = None
        if self.source.strata is not None:
            strata = np.empty(len(self.keys), self.source.strata.dtype)
            strata[self._group] = self.source.strata
            strata = strata[groups]
        sides = np.empty(len(self.keys), np.uint8)
        try:
            sides[groups] = deal(int(groups.sum()), strata)
        except TooFewGroups as error:
            raise TooFewGroups(f"{self._where()}split by {self.source.group_name}, {error}") from None
        self._sides[runs] = sides[self._group[runs]]
        self._dealt |= runs

    def _name(self, groups: np.ndarray, sides: Sequence[int]) -> str:
        """Examples of the chosen groups, and the inputs in which the first of them lies."""
        numbers = np.flatnonzero(groups)
        examples = ", ".join(repr(key) for key in self.keys[numbers[:3]].tolist())
        runs = (self._group == numbers[0]) & np.isin(self._sides, sides)
        origins = [0] if self.source.origins is None else np.unique(self.source.origins[runs])[:4]
        files = " and ".join(str(self.inputs[origin].path) for origin in origins)
        return f"such as {self.source.group_name} {examples} (the first is in {files})"

    def overlaps(self) -> dict[tuple[int, int], np.ndarray]:
        """For each pair of sides, which groups are on both."""
        present = [self._present(self._sides == side) for side in (TRAIN, VAL, TEST)]
        return {(a, b): present[a] & present[b] for a, b in combinations(range(3), 2)}

    def _resolve_overlap(self) -> None:
        with Problems() as problems:
            for (earlier, later), shared in self.overlaps().items():
                if not shared.any() or self.rules.on_overlap == "keep":
                    continue
                fact = f"{SIDES[earlier]} and {SIDES[later]} share {shared.sum():,} group(s)"
                if self.rules.on_overlap == "error":
                    problems.add(
                        f"{fact}, {self._name(shared, (earlier, later))}. Pass on_overlap='drop' to leave "
                        f"them out of {SIDES[earlier]}, or 'keep' to accept the leak."
                    )
                else:
                    self._sides[shared[self._group] & (self._sides == earlier)] = NOWHERE
                    log.warning("%s; they are left out of %s.", fact, SIDES[earlier])

    def fold(self) -> None:
        """Deals train and val again as one fold of a grouped k-fold, if the rules ask for it."""
        folds, fold = self.rules.folds, self.rules.fold
        if folds is not None and fold is not None and (self._sides <= VAL).any():
            self._deal(lambda count, strata: fold_groups(count, folds, fold, self.rules.seed, strata))

    def obey(self, memory: RememberedSplit | None) -> RememberedSplit:
        """Puts known groups back on their side. Returns what to remember from now on."""
        if memory is not None and not memory.fits(self.source.group_name, self.keys):
            if self.rules.on_overlap != "keep" and (self._sides < PREDICT).any():
                raise DataError(
                    f"{memory.origin} groups rows by {memory.group_name} and this run by "
                    f"{self.source.group_name}, or their keys differ in type, so a leak cannot be ruled "
                    "out. Group them the same way, or pass on_overlap='keep' to forget the stored split."
                )
            memory = None
        if memory is not None:
            self._restore(memory)
        sides = np.full(len(self.keys), NOWHERE, np.uint8)
        np.minimum.at(sides, self._group, self._sides)
        placed = sides < PREDICT
        return RememberedSplit(self.source.group_name, self.keys[placed], sides[placed]).joined(memory)

    def _recall(self, memory: RememberedSplit) -> np.ndarray:
        """The remembered side of each group, under its present name or an earlier one."""
        known = memory.sides_of(self.keys)
        if (known == NOWHERE).any() and (before := self.source.identify(memory.keys)) is not None:
            order = np.lexsort((memory.sides, before))
            renamed = RememberedSplit(memory.group_name, before[order], memory.sides[order])
            known = np.where(known == NOWHERE, renamed.sides_of(np.asarray(self.source.identify(self.keys))), known)
        return known

    def _restore(self, memory: RememberedSplit) -> None:
        known = self._recall(memory)
        was = known[self._group]
        given_as_train = (self._sides == TRAIN) & (self.rules.on_overlap != "keep")
        back = (self._dealt | given_as_train) & (was != NOWHERE) & (was != self._sides)
        self._sides[back] = was[back]
        leaks = (was == TRAIN) & np.isin(self._sides, (VAL, TEST)) & (self.rules.on_overlap != "keep")
        leaked = self._present(leaks)
        if leaks.any() and self.rules.on_overlap == "error":
            sides = " and ".join(SIDES[side] for side in np.unique(self._sides[leaks]))
            raise DataError(
                f"{sides}: {leaked.sum():,} group(s) were in train according to {memory.origin}, "
                f"{self._name(leaked, (VAL, TEST))}. Pass on_overlap='drop' to leave them out, or 'keep' "
                "to accept the leak."
            )
        self._sides[leaks] = NOWHERE
        changes = {
            "new": int(((known == NOWHERE) & self._present(self._sides < PREDICT)).sum()),
            "no longer in the data": max(0, len(memory.keys) - int((known != NOWHERE).sum())),
            "kept on their stored side against a fresh split": int(self._present(back).sum()),
            "left out of val and test because they were trained on": int(leaked.sum()),
        }
        if any(changes.values()):
            counts = ", ".join(f"{count:,} {what}" for what, count in changes.items() if count)
            log.warning("Groups compared with the split in %s: %s.", memory.origin, counts)

    def _runs(self, split: str) -> np.ndarray:
        """Which runs are in `split`. Without rows of its own, predict is test."""
        side = SPLITS.index(split)
        return self._sides == (TEST if side == PREDICT and PREDICT not in self._sides else side)

    def rows(self, split: str) -> np.ndarray:
        """The split's row numbers, ascending, in the narrowest of int32 and int64. Not to be changed."""
        if split not in self._rows:
            chosen = self._runs(split)
            if self.source.run_lengths is not None:
                chosen = np.repeat(chosen, self.source.run_lengths)
            if self.source.usable is not None:
                chosen &= self.source.usable
            self._rows[split] = np.arange(len(chosen), dtype=np.int32 if len(chosen) < 2**31 else np.int64)[chosen]
        return self._rows[split]

    def groups(self, split: str) -> np.ndarray:
        """The split's distinct group keys, ascending."""
        return self.keys[self._present(self._runs(split))]

    def fingerprint(self) -> str:
        """Equal for two people exactly when they have the same groups on the same sides."""
        return xxhash.xxh3_64_hexdigest(ascii([self.groups(side).tolist() for side in SIDES]).encode())
