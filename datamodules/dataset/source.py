"""A user's dataset as a source, with the global generators seeded for each item."""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from datamodules.core.context import Context
from datamodules.core.errors import DataError, log
from datamodules.core.generators import GeneratorStates, borrowed_generators, seed_generators
from datamodules.core.loading.dataset import SplitDataset
from datamodules.core.source import Batch, Source, offsets_of
from datamodules.dataset.collate import collate_on_reused_memory
from datamodules.dataset.copies import own_copy
from datamodules.dataset.empty import without_rows
from datamodules.dataset.parts import Part
from datamodules.dataset.probes import PROBED_ROWS, follows_global_generators, has_own_generator

Collate = Callable[[list[Any]], Any]
ItemTransform = Callable[[Any], Any]

BY_ROW = "row"
EVALUATION_READS = 4  # a flip gives the same result for half of all pairs of reads


class Settings(NamedTuple):
    """How items become a batch."""

    collate: Collate
    train_transform: ItemTransform | None
    eval_transform: ItemTransform | None
    as_dict: bool


class DatasetSource(Source):
    """The rows of one dataset, or of the given splits one after another."""

    def __init__(self, parts: Sequence[Part], groups: Any, settings: Settings) -> None:
        self.parts = parts
        self._adopt(settings)
        self._starts = offsets_of([len(part) for part in parts])
        self.origins = np.repeat(np.arange(len(parts)), np.diff(self._starts)) if len(parts) > 1 else None
        self._datasets: dict[int, int] = {}
        self.groups = np.concatenate([part.row_keys(self._datasets) for part in parts]) if groups is None else groups
        self.group_name = BY_ROW if groups is None else Source.group_name
        self._random_parts: set[int] = set()
        self._probed: set[str] = set()
        self._warned = False

    def _adopt(self, settings: Settings) -> None:
        self.settings = settings
        self.collate, self.train_transform, self.eval_transform, self.as_dict = settings
        plain = self.collate is default_collate and self.train_transform is None and self.eval_transform is None
        self.cheap_reads = plain and all(part.reads_whole_batches for part in self.parts)

    def with_settings(self, settings: Settings) -> "DatasetSource":
        """The same rows with other settings. Workers restart for a new source, and a pass under way keeps its own."""
        source = copy.copy(self)
        source._adopt(settings)
        return source

    def shares_keys_with(self, other: Source) -> bool:
        if self.group_name != BY_ROW or not isinstance(other, DatasetSource):
            return super().shares_keys_with(other)
        return other.group_name == BY_ROW and all(map(operator.eq, self._datasets, other._datasets))

    def read(self, rows: np.ndarray, context: Context) -> Batch:
        collated = self._collated(rows, context) if len(rows) else self._without_rows(context)
        if not self.as_dict:
            return {"collated": (collated,)}  # in a tuple, so that nothing on the way converts it
        if not isinstance(collated, Mapping):
            values = collated if isinstance(collated, list | tuple) and not hasattr(collated, "to") else [collated]
            names = ("input", "target", *(f"item_{place}" for place in range(2, len(values))))
            return dict(zip(names, values, strict=False))
        return {"dataset_index" if key == "index" else key: value for key, value in collated.items()}

    def finish(self, batch: Batch, context: Context) -> Batch:
        return batch if self.as_dict else batch["collated"][0]

    def _transform(self, context: Context) -> ItemTransform | None:
        return self.train_transform if context.training else self.eval_transform

    def _collated(self, rows: np.ndarray, context: Context) -> Any:
        number = 0 if self.origins is None else self.origins[rows[0]]
        one_part = self.origins is None or (self.origins[rows] == number).all()
        plain = self.collate is default_collate and self._transform(context) is None
        if plain and one_part and self.parts[number].reads_whole_batches:
            return self.parts[number].batch(rows - self._starts[number])
        with borrowed_generators():
            items = self.items(rows, context)
            if self.collate is default_collate:
                return collate_on_reused_memory(items)
            seed_generators(b"collate " + _item_keys(context)[0])
            return self.collate(items)

    def _without_rows(self, context: Context) -> Any:
        any_row = Context("predict", 0, context.seed, np.zeros(1, np.int64))
        with borrowed_generators():
            once, twice = (self.collate([self.items(any_row.rows, any_row)[0] for _ in range(n)]) for n in (1, 2))
        return without_rows(once, twice)

    def items(self, rows: np.ndarray, context: Context) -> Any:
        """The transformed items. This changes the global generators, which the caller puts back."""
        numbers = [0] * len(rows) if self.origins is None else self.origins[rows].tolist()
        runs, done = [], 0
        for number, run in groupby(numbers):
            places = slice(done, done + len(list(run)))
            done = places.stop
            runs.append(self._items_of(number, (rows[places] - self._starts[number]).tolist(), places, context))
        return runs[0] if len(runs) == 1 else [item for run in runs for item in run]

    def _items_of(self, number: int, rows: list[int], places: slice, context: Context) -> Any:
        """Seeding costs more than a cheap item, so a dataset is read in one go for as long as it draws nothing."""
        part, transform, read = self.parts[number], self._transform(context), None
        if number not in self._random_parts:
            before = GeneratorStates.capture()
            read = part.items(rows)
            if not all(before.agrees_with(GeneratorStates.capture())):
                self._random_parts.add(number)
                read = None
        if read is not None and transform is None:
            return read
        items = []
        for place, (row, key) in enumerate(zip(rows, _item_keys(context)[places], strict=True)):
            if read is None and context.split in ("val", "test"):
                self._refuse_if_random(number, row, context.split)
            seed_generators(key)
            item = part.items([row])[0] if read is None else read[place]
            if transform is not None and (item := transform(own_copy(item))) is None:
                raise TypeError("train_transform and eval_transform must return the item, but one returned None.")
            items.append(item)
        return items

    def probe(self, split: str, rows: np.ndarray) -> None:
        """Reads a few rows of a split twice, once for all, to find a dataset that is random where it must not be."""
        if split in self._probed or split == "predict":
            return
        for row in rows[:: max(1, len(rows) // PROBED_ROWS)][:PROBED_ROWS].tolist():
            number = 0 if self.origins is None else int(self.origins[row])
            if not self.parts[number].reads_whole_batches:
                self._probe_row(number, row - int(self._starts[number]), split)
        self._probed.add(split)

    def _probe_row(self, number: int, row: int, split: str) -> None:
        part = self.parts[number]
        if split != "train":
            self._refuse_if_random(number, row, split)
            if has_own_generator(lambda: part.items([row])[0], EVALUATION_READS):
                raise self._random_error(part, row, split)
        elif not self._warned and has_own_generator(lambda: part.items([row])[0]):
            self._warned = True
            log.warning(
                "%s draws from a generator of its own, so a resumed run will differ. Seed that from a global "
                "generator in each __getitem__.",
                type(part.dataset).__name__,
            )

    def _refuse_if_random(self, number: int, row: int, split: str) -> None:
        part = self.parts[number]
        if follows_global_generators(lambda: part.items([row])):
            raise self._random_error(part, row, split)

    @staticmethod
    def _random_error(part: Part, row: int, split: str) -> DataError:
        return DataError(
            f"{type(part.dataset).__name__}: draws random numbers for row {row:,}, so {split} would be augmented. "
            "Pass the dataset without its random transforms, and pass those as train_transform (and the fixed ones "
            'as eval_transform). Or give each split its own dataset: {"train": ..., "val": ...}.'
        )


def _item_keys(context: Context) -> list[bytes]:
    """What each item's random numbers depend on: the seed, the epoch, the row and the draw."""
    draws = [0] * len(context.rows) if context.draws is None else context.draws.tolist()
    pairs = zip(context.rows.tolist(), draws, strict=True)
    return [b"item %d %d %d %d" % (context.seed, context.epoch, row, draw) for row, draw in pairs]


class Items(SplitDataset):
    """A split as a `Dataset` of the user's own transformed items, which have been neither collated nor hooked."""

    def __getitems__(self, items: Sequence[int]) -> Any:
        maker, rows = self._contents()
        assert isinstance(maker.source, DatasetSource)
        chosen = rows[list(items)].astype(np.int64)
        with borrowed_generators():
            epoch = self.epoch if maker.split == "train" else 0
            return maker.source.items(chosen, Context(maker.split, epoch, maker.seed, chosen))
