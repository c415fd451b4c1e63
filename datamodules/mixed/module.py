"""The mixed DataModule."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, cast

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from datamodules.core.errors import DataError, log, one_of, printable, whole
from datamodules.core.lightning.base import BaseDataModule
from datamodules.core.lightning.hparams import plain
from datamodules.core.lightning.loaders import SplitLoader, TrainLoader
from datamodules.core.lightning.module import DataModule
from datamodules.core.lightning.ranks import Fingerprint, Placement
from datamodules.core.loading.mixture import Mixture, Named
from datamodules.core.loading.position import START
from datamodules.core.source import Batch
from datamodules.core.storage.digests import digest
from datamodules.mixed.overlap import overlaps, resolve_overlaps

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MixedDataModule(BaseDataModule):
    """Trains on several DataModules at once, a whole batch from one of them at each step.

    A batch has its member's size, keys and hook, and the member's name under `source`. Val, test and predict
    give a list with one loader for each member.
    """

    seed = 0
    """The pattern of turns is fixed. Each member shuffles by its own seed."""
    changeable = ("members", "weights", "steps_per_epoch")

    def __init__(
        self,
        members: dict[str, LightningDataModule],
        weights: dict[str, float] | None = None,
        steps_per_epoch: int | None = None,
        *,
        on_overlap: Literal["error", "drop", "keep"] = "error",
    ) -> None:
        """Checks the arguments. No data is read before `setup()`.

        Args:
            members: DataModules of this library, of any kind, by name.
            weights: The share of the steps that each member gets. In proportion to their batches if unset.
                A member of weight 0 is only evaluated.
            steps_per_epoch: The length of an epoch. The sum of the members' batches if unset.
            on_overlap: What to do with a group that one member trains on and another holds out. `drop` drops
                it from train.
        """
        super().__init__()
        if not isinstance(members, Mapping) or not members:
            raise ValueError(f'members must be a dict of DataModules by name, such as {{"a": ...}}, not {members!r}.')
        for name, member in members.items():
            if not isinstance(name, str) or not isinstance(member, DataModule):
                raise ValueError(f"members[{name!r}] must be a DataModule with one source, under a name as text.")
        self.members = cast("dict[str, DataModule[Any]]", dict(members))
        self.weights = None if weights is None else _checked_weights(weights, self.members)
        self.steps_per_epoch = None if steps_per_epoch is None else whole("steps_per_epoch", steps_per_epoch, 1)
        self.on_overlap = one_of("on_overlap", on_overlap, ("error", "drop", "keep"))
        self.hparams.update(
            plain({"weights": self.weights, "steps_per_epoch": steps_per_epoch, "on_overlap": on_overlap})
        )
        self._checked: list[Any] = []
        self._trained_before: list[str] = []
        self._global_batches: dict[str, int] = {}

    @property
    def data_name(self) -> str:
        return printable(", ".join(self.members))

    @property
    def is_set_up(self) -> bool:
        return bool(self._checked)

    def downloads(self) -> list[Callable[[], object]]:
        return [member.prepare_data for member in self.members.values() if is_overridden("prepare_data", member)]

    def open_and_split(self, stage: str | None = None) -> None:
        self.take_handback()
        for member in self.members.values():
            member.open_and_split(stage)
        self._ready()

    def _ready(self) -> dict[str, DataModule[Any]]:
        """The members, once their present splits have been compared."""
        if not self._checked:
            self.take_handback()
        splits = [member.assignment for member in self.members.values()]
        if [id(split) for split in splits] != [id(split) for split in self._checked]:
            resolve_overlaps(self.members, self.on_overlap, self._trained_before)
            self._checked = [member.assignment for member in self.members.values()]
        return self.members

    def count_rows(self, split: str) -> int:
        return sum(member.count_rows(split) for member in self._ready().values())

    def summary(self) -> dict[str, Any]:
        """The totals over all members, with each member's own summary under `members`."""
        each = {name: member.summary() for name, member in self._ready().items()}
        splits: dict[str, dict[str, int]] = {}
        shared: dict[str, int] = {}
        for summary in each.values():
            for split, size in summary["splits"].items():
                splits[split] = {key: splits.get(split, {}).get(key, 0) + size[key] for key in size}
            shared |= {pair: shared.get(pair, 0) + count for pair, count in summary["shared_groups"].items()}
        for overlap in overlaps(self.members):
            shared[f"train/{overlap.split}"] += len(overlap.groups)
        weights = self.weights or {name: -(-x.count_rows("train") // x.batch_size) for name, x in self.members.items()}
        return {
            "grouped_by": ", ".join(dict.fromkeys(summary["grouped_by"] for summary in each.values())),
            "splits": splits,
            "shared_groups": shared,
            "fingerprint": digest({name: summary["fingerprint"] for name, summary in each.items()})[:16],
            "facts": {"share_of_steps": {name: weights[name] / (sum(weights.values()) or 1) for name in each}},
            "members": each,
        }

    def plot(self, batch: Batch) -> "Figure":
        """A picture of a batch, by the member that it came from."""
        return self.members[batch["source"]].plot(batch)

    def rank_fingerprint(self) -> Fingerprint:
        facts = {"members": list(self.members), "weights": self.weights, "steps_per_epoch": self.steps_per_epoch}
        for name, member in self._ready().items():
            facts |= {f"{key} of {name}": value for key, value in member.rank_fingerprint().items()}
        return facts

    # Loaders

    def _member_batches(self, name: str, split: str, place: Placement) -> Named:
        member = self._ready()[name]
        return Named(name, member.build_loader(split, member.batch_size_of(split), place))

    def _mixture(self, place: Placement) -> Mixture:
        drawn = [name for name in self.members if self.weights is None or self.weights[name] > 0]
        members = [self._member_batches(name, "train", replace(place, keep_workers=True)) for name in drawn]
        if self.weights is not None and (empty := [member.name for member in members if not member.steps()]):
            raise DataError(f"{empty[0]!r} has no training rows. Give it a weight of 0 to only evaluate on it.")
        members = [member for member in members if member.steps()]
        self._note_global_batches({member.name: member.global_size for member in members})
        return Mixture(members, self.weights, self.steps_per_epoch if members else None, place.keep_workers)

    def _note_global_batches(self, sizes: dict[str, int]) -> None:
        """The position counts steps, so a member whose steps take other rows than before loses its place."""
        changed = [name for name, size in sizes.items() if self._global_batches.get(name, size) != size]
        if changed and self._passes.cursor.position != START:
            log.warning(
                "The global batch of %s has changed. A mix continues from its step, so some rows may come again or "
                "be skipped. To continue exactly, keep batch_size x ranks as it was.",
                printable(", ".join(changed)),
            )
        self._global_batches = sizes

    def train_dataloader(self) -> TrainLoader:
        batch_size = max(member.batch_size for member in self.members.values())
        return TrainLoader(self._mixture, self._passes, batch_size, self.compare_ranks)

    def loaders(self, split: str) -> list[SplitLoader]:
        """One loader of val, test or predict for each member, in their order."""
        return [
            SplitLoader(
                partial(self._member_batches, name, split),
                self._passes,
                member.batch_size_of(split),
                self.compare_ranks,
                partial(member.dataset, split),
            )
            for name, member in self.members.items()
        ]

    def val_dataloader(self) -> list[SplitLoader]:
        return self.loaders("val")

    def test_dataloader(self) -> list[SplitLoader]:
        return self.loaders("test")

    def predict_dataloader(self) -> list[SplitLoader]:
        return self.loaders("predict")

    # Stored state

    def state_dict(self) -> dict[str, Any]:
        """The position, each member's split, and the global batch that each was trained with."""
        return super().state_dict() | {"global_batches": dict(self._global_batches)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._global_batches = state_dict.get("global_batches", {})

    def data_state(self) -> dict[str, Any]:
        return {"members": {name: member.data_state() for name, member in self._ready().items()}}

    def load_data_state(self, state: dict[str, Any]) -> None:
        if "members" not in state:
            raise DataError(
                f"{self.data_name}: the checkpoint is that of a single DataModule, not of a mix. Load its state into "
                "that member with load_state_dict, and the weights with the model's load_from_checkpoint."
            )
        stored = state["members"]
        if (gone := stored.keys() - self.members.keys()) and (new := self.members.keys() - stored.keys()):
            problem = f"the checkpoint has a split for {sorted(gone)} and none for {sorted(new)}"
            if self.on_overlap != "keep":
                raise DataError(
                    f"{self.data_name}: {problem}. If a member was renamed, give it its old name, so that it keeps "
                    "its split. Or pass on_overlap='keep'."
                )
            log.warning("%s", printable(f"In this mix, {problem}."))
        self._trained_before = list(stored)
        for name in stored.keys() & self.members.keys():
            self.members[name].load_data_state(stored[name])
        if self.is_set_up:
            self._ready()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_checked": []}


def _checked_weights(weights: Any, members: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(weights, Mapping) or weights.keys() != members.keys():
        raise ValueError(f"weights must be a dict with one number for each of {', '.join(members)}, not {weights!r}.")
    if not all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in weights.values()) or not any(weights.values()):
        raise ValueError(f"weights must be finite numbers of at least 0, and not all 0, not {weights!r}.")
    return {name: float(weights[name]) for name in members}
