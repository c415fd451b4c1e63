"""The base DataModule: joins a source, its split and its loaders."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import numpy as np
import torch

from datamodules.core.errors import DataError, flag, one_of, printable, whole
from datamodules.core.index import RowIndex, index_rows
from datamodules.core.lightning.arguments import Labels, SampleWeights, describe_arguments
from datamodules.core.lightning.base import BaseDataModule
from datamodules.core.lightning.hparams import NamedHook, constructor_arguments, one_value_a_row, plain, storable
from datamodules.core.lightning.loaders import SplitLoader, TrainLoader
from datamodules.core.lightning.ranks import Fingerprint, Placement
from datamodules.core.loading.batches import BatchMaker
from datamodules.core.loading.dataset import SplitDataset
from datamodules.core.loading.executors import Executor, Inline, Threads
from datamodules.core.loading.loader import Loader
from datamodules.core.loading.orders import Bucketed, Order, Shuffled, Weighted
from datamodules.core.loading.schedule import Schedule
from datamodules.core.loading.weights import balanced_weights, check_weights, given_weights
from datamodules.core.pace import Pace
from datamodules.core.sides import SPLITS
from datamodules.core.source import Batch, Hook, Source
from datamodules.core.splitting import report
from datamodules.core.splitting.remembered import RememberedSplit
from datamodules.core.splitting.result import Split, split_index
from datamodules.core.splitting.rules import SplitRules, TooFewGroups
from datamodules.core.splitting.split_file import SplitFile
from datamodules.core.storage.cache import Cache, byte_count, default_folder
from datamodules.core.storage.code import IfRead, code_digest
from datamodules.core.storage.digests import digest
from datamodules.core.storage.paths import (
    Input,
    PathArgument,
    PathLike,
    absolute,
    check_path,
    find_files,
    find_inputs,
    is_url,
)
from datamodules.core.storage.remote import copy_urls
from datamodules.core.threads import automatic_threads
from datamodules.tensors.devices import CPU

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COMPARED_FILES, COMPARED_BYTES = 16, 1 << 16

RULE_FIELDS = {name: name for name in ("fractions", "folds", "fold", "on_overlap")}
RULE_FIELDS |= {"split_seed": "seed", "split_method": "method"}

SourceType = TypeVar("SourceType", bound=Source)


@dataclass(frozen=True)
class SplitData:
    """A split, and what follows from its training rows."""

    split: Split
    fitted: dict[str, Any]
    weights: np.ndarray | None
    too_few_groups: TooFewGroups | None
    """Why the data is good for predicting alone, if it is."""


def _first_bytes(file: Path) -> np.ndarray:
    return np.fromfile(file, np.uint8, min(COMPARED_BYTES, file.stat().st_size))


@cache
def _base_attributes() -> set[str]:
    return set(vars(DataModule(None)))


class DataModule(BaseDataModule, Generic[SourceType]):
    """Splits, exact resume and DDP for any `Source`. A subclass defines `open`."""

    suffixes: Sequence[str] = ()
    """The files that `find` looks for in a folder."""
    unsaved: Sequence[str] = ()
    """Constructor arguments that are data, and so stay out of checkpoints."""
    changeable: Sequence[str] = (
        "batch_size",
        "eval_batch_size",
        "seed",
        "sample_weights",
        "num_workers",
        "drop_last",
        "transform",
        "transform_on",
    )

    def __init__(
        self,
        path: PathArgument | None,
        *,
        batch_size: int = 32,
        eval_batch_size: int | None = None,
        seed: int = 0,
        fractions: Sequence[float] = (0.8, 0.1, 0.1),
        split_method: Literal["hash", "permutation"] = "hash",
        split_seed: int = 0x5911_7000,
        folds: int | None = None,
        fold: int | None = None,
        split_file: PathLike | None = None,
        on_overlap: Literal["error", "drop", "keep"] = "error",
        strata: Labels | None = None,
        sample_weights: SampleWeights | None = None,
        num_workers: int | None = None,
        drop_last: bool = False,
        transform: Hook | None = None,
        transform_on: Literal["auto", "loader", "device"] = "auto",
        cache_dir: PathLike | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        """Checks the arguments. No data is read before `setup()`.

        Args:
            path: A file, folder or glob, or a list of them, to be split. Or given splits: a dict with any
                of train, val, test and predict. With no val beside a train, val is cut from train.
                A path may be a URL that fsspec knows. A subclass whose data is not in files passes None.
            batch_size: Rows per process.
            eval_batch_size: Rows per process for val, test and predict. `batch_size` if unset.
            seed: Decides order and augmentation, never the split.
            fractions: The shares of the groups for train, val and test.
            split_method: `hash` places each group by its key alone, so that other data never moves it.
                `permutation` gives exact shares, and is stable only with a checkpoint or a split file.
            split_seed: Decides the split.
            folds: The k of a grouped k-fold over train and val.
            fold: Which fold is val, from 0.
            split_file: JSON, written if absent. Groups that it lists keep their side; new ones are added.
            on_overlap: What to do with a group in two given splits. `drop` drops it from the earlier one.
            strata: A label for each row, in place of the source's own. Each is in every split that it can be.
            sample_weights: Training draws rows in proportion to these, one a row. `balanced` draws each stratum
                equally often. An epoch keeps its length.
            num_workers: Reading threads: 0 for none, automatic if unset. It never changes a value.
            drop_last: Whether training leaves out a last batch that is short.
            transform: Your hook, `(batch, context) -> batch`, which runs after the built-in one.
            transform_on: Where the hooks run. `auto` is the device if there is an accelerator.
            cache_dir: Where decoded frames and tokens are kept. The platform's cache folder if unset.
            cache_limit: The most that the cache may hold: bytes, or text such as `"50GB"`. A safe share of the
                disk if unset.
        """
        super().__init__()
        self.path = [] if path is None else check_path(path)
        self.batch_size = whole("batch_size", batch_size, 1)
        self.eval_batch_size = None if eval_batch_size is None else whole("eval_batch_size", eval_batch_size, 1)
        self.seed = whole("seed", seed, 0)
        self.rules = SplitRules(fractions, split_seed, folds, fold, on_overlap, split_method)
        self.split_file = None if split_file is None else SplitFile(Path(absolute(split_file, "split_file")))
        self.strata = one_value_a_row("strata", strata)
        self._sample_weights = check_weights(one_value_a_row("sample_weights", sample_weights))
        self.num_workers = None if num_workers is None else whole("num_workers", num_workers, 0)
        self.drop_last = flag("drop_last", drop_last)
        self.transform: Hook | None = NamedHook(transform) if isinstance(transform, str) else transform
        if transform is not None and not callable(self.transform):
            raise ValueError(f"transform must be a function (batch, context) -> batch, not {transform!r}.")
        self.transform_on = one_of("transform_on", transform_on, ("auto", "loader", "device"))
        self.cache_dir = None if cache_dir is None else absolute(cache_dir, "cache_dir")
        self.cache_limit = None if cache_limit is None else byte_count("cache_limit", cache_limit)
        self._stored: dict[str, Any] | None = None
        self._index: RowIndex | None = None
        self._paces: dict[str, Pace] = {}
        self._data: SplitData | None = None
        self._predicting = False
        self._save_arguments(path)

    def __setattr__(self, name: str, value: Any) -> None:
        """The constructor makes rules of the split's arguments, so even before set-up a new value has no effect."""
        rules, field = vars(self).get("rules"), RULE_FIELDS.get(name)
        if rules is not None and field is not None and plain(value) != plain(getattr(rules, field)):
            raise AttributeError(f"The {name} of a {type(self).__name__} cannot change. Pass {name}= to a new one.")
        super().__setattr__(name, value)

    def _save_arguments(self, path: PathArgument | None) -> None:
        """Notes the constructor's arguments for checkpoints, with paths that hold in any folder."""
        arguments = {key: value for key, value in constructor_arguments(self).items() if key not in self.unsaved}
        if isinstance(arguments.get("path"), str | Path):
            arguments["path"] = absolute(arguments["path"])
        elif "path" in arguments and path is not None and arguments["path"] is path:
            arguments["path"] = self.path
        arguments |= {"split_file": self.split_file and self.split_file.file, "cache_dir": self.cache_dir}
        arguments |= {key: storable(arguments[key]) for key in ("strata", "sample_weights") if key in arguments}
        self.hparams.update({key: plain(value) for key, value in arguments.items()})

    # What a subclass defines

    def open(self, inputs: list[Input]) -> SourceType:
        """Validates the inputs and returns their rows, numbered in the order of the inputs."""
        raise NotImplementedError

    def find(self, path: Path) -> list[Path]:
        """The inputs at or below one existing path."""
        return find_files(path, self.suffixes) if self.suffixes else [path]

    def inputs(self) -> list[Input]:
        """Everything that `path` names, each with the split that it was given for."""
        return find_inputs(self.path, self.find, self.cache)

    def draw(self, figure: "Figure", batch: Batch) -> None:
        """Draws a finished batch, which is on the CPU."""
        raise NotImplementedError(f"{type(self).__name__} does not define draw(figure, batch).")

    def training_order(self) -> Order:
        """The order of the training rows, before any weights."""
        lengths = self.assignment.lengths
        return Shuffled() if lengths is None else Bucketed(lengths)

    def make_executor(self, split: str, place: Placement) -> Executor:
        """Where the batches of a split are made."""
        threads = self.num_workers
        hook_on_threads = self.transform is not None and self.transform_on == "loader"
        if threads is None:
            threads = automatic_threads(place.local_ranks)
            if self.source.cheap_reads and not hook_on_threads:
                threads = 1 if self.source.finish_on_demand and threads > 1 else 0
        if not threads:
            return Inline()
        caller_may_load = self.source.rows_per_load and not hook_on_threads and place.device in (None, CPU)
        return Threads(threads, self._paces.setdefault(split, Pace()) if caller_may_load else None)

    # The data and its split, made on first use

    @property
    def _paths(self) -> list[str]:
        return self.path if isinstance(self.path, list) else [p for paths in self.path.values() for p in paths]

    @property
    def data_name(self) -> str:
        return printable(", ".join(self._paths)) or type(self).__name__

    def downloads(self) -> list[Callable[[], object]]:
        return [self._copy_urls] if any(map(is_url, self._paths)) else []

    def _copy_urls(self) -> None:
        if self._index is None:  # files that are in use stay as they are
            copy_urls(list(filter(is_url, self._paths)), self.cache)

    @property
    def cache(self) -> Cache:
        """Where a source keeps work that is done once. For your own source, its code and options are in each key."""
        ours = type(self).open.__module__.startswith("datamodules.")  # and so names its settings itself
        code = "" if ours else partial(code_digest, self)
        return Cache(Path(self.cache_dir or default_folder()), self.data_name, self.cache_limit, code)

    def __cache_key__(self) -> tuple[Any, ...]:
        """What may change what a subclass caches: the arguments and attributes that it adds, and ours that it reads."""
        common = inspect.signature(DataModule.__init__).parameters
        arguments = {key: value for key, value in self.hparams.items() if key not in common}
        added = {key: value for key, value in vars(self).items() if key not in _base_attributes()}
        return arguments, added, IfRead({key: vars(self)[key] for key in ("seed", "batch_size", "transform")})

    @property
    def is_set_up(self) -> bool:
        return self._data is not None

    def open_and_split(self, stage: str | None = None) -> None:
        self._predicting = stage == "predict"
        self.take_handback()
        if (error := self._ready().too_few_groups) is not None and not self._predicting:
            raise error

    def _ready(self) -> SplitData:
        if self._data is None:
            self.take_handback()
        if self._index is None:
            inputs = self.inputs()
            self._index = index_rows(self.open(inputs), inputs, self.strata)
        if self._data is None:
            self._data = self._split_data(self._index)
        return self._data

    def _split_data(self, index: RowIndex) -> SplitData:
        remembered = RememberedSplit.from_state(self._stored["split"]) if self._stored else None
        try:
            return self._fit(split_index(index, self.rules, remembered, self.split_file), None)
        except TooFewGroups as error:
            if not self._predicting:
                raise
            return self._fit(split_index(index, self.rules, remembered, self.split_file, allow_empty=True), error)

    def _fit(self, split: Split, too_few_groups: TooFewGroups | None) -> SplitData:
        fitted = split.source.fit(split.rows("train"), self._stored["fitted"] if self._stored else None)
        return SplitData(split, fitted, self._training_weights(split, self.sample_weights), too_few_groups)

    def _training_weights(self, split: Split, weights: np.ndarray | str | None) -> np.ndarray | None:
        if weights is None:
            return None
        rows = split.rows("train")
        if isinstance(weights, str):
            return balanced_weights(self.data_name, split.strata_of(rows))
        return given_weights(self.data_name, weights, split.index.row_count, rows)

    @property
    def sample_weights(self) -> Any:
        """What training draws rows in proportion to. A new value holds from the next pass."""
        return self._sample_weights

    @sample_weights.setter
    def sample_weights(self, weights: SampleWeights | None) -> None:
        checked = check_weights(weights)
        if self._data is not None:
            self._data = replace(self._data, weights=self._training_weights(self._data.split, checked))
        self._sample_weights = checked

    def leave_out(self, split: str, identities: np.ndarray) -> None:
        """Drops some groups from a split, until the data is split again.

        @private
        """
        data = self._ready()
        self._data = self._fit(data.split.without(split, identities), data.too_few_groups)

    @property
    def assignment(self) -> Split:
        """The side of every row and group."""
        return self._ready().split

    @property
    def source(self) -> SourceType:
        """The opened data."""
        return self.assignment.source  # type: ignore[return-value]

    @property
    def fitted(self) -> dict[str, Any]:
        """What the source fitted on its training rows. Those from a checkpoint are known without the data."""
        return self._stored["fitted"] if self._stored and self._index is None else self._ready().fitted

    def indices(self, split: str) -> np.ndarray:
        """The row numbers of a split, ascending."""
        return self.assignment.rows(one_of("split", split, SPLITS)).astype(np.int64)

    def groups(self, split: str) -> np.ndarray:
        """The distinct group keys of a split, ascending."""
        return self.assignment.groups(one_of("split", split, SPLITS))

    def splits_of(self, rows: Any) -> list[str]:
        """The name of the split that each of some rows is in, such as those of a batch's `index`."""
        return self.assignment.splits_of(torch.as_tensor(rows, dtype=torch.int64).cpu().numpy())

    def count_rows(self, split: str) -> int:
        return len(self.assignment.rows(split))

    def dataset(self, split: str) -> SplitDataset:
        """A split as a map-style `Dataset`."""
        self._ready()
        return SplitDataset(partial(self._dataset_contents, one_of("split", split, SPLITS)))

    def _dataset_contents(self, split: str) -> tuple[BatchMaker, np.ndarray]:
        return BatchMaker(self.source.by_row(), self.transform, split, self.seed), self.assignment.rows(split)

    def plot(self, batch: Batch) -> "Figure":
        """A picture of what the model is given."""
        from datamodules.core.plotting import plot

        return plot(self.draw, batch)

    def summary(self) -> dict[str, Any]:
        return report.summarise(self.assignment, self.source)

    def rank_fingerprint(self) -> Fingerprint:
        data = self._ready()
        files = [item.path for item in data.split.index.inputs if self.path and item.path.is_file()]
        return {
            "rows": data.split.index.row_count,
            "bytes": sum(file.stat().st_size for file in files),
            "content": digest([_first_bytes(file) for file in files[:: 1 + len(files) // COMPARED_FILES]]),
            "groups and sides": data.split.row_fingerprint(),
            "sample_weights": None if data.weights is None else digest(data.weights),
            "seed": self.seed,
            "batch_size": self.batch_size,
            "eval_batch_size": self.eval_batch_size,
            "drop_last": self.drop_last,
        }

    # Loaders

    def batch_size_of(self, split: str) -> int:
        """@private"""
        return self.batch_size if split == "train" else self.eval_batch_size or self.batch_size

    def build_loader(self, split: str, batch_size: int, place: Placement) -> Loader:
        """The batches of a split for one rank, as the data and the arguments are now.

        @private
        """
        data, training = self._ready(), split == "train"
        if data.too_few_groups is not None and split != "predict":
            raise data.too_few_groups
        order = self.training_order() if training else Order()
        if training and data.weights is not None:
            order = Weighted(data.weights, order)
        rows, drop_last = data.split.rows(split), training and self.drop_last
        schedule = Schedule(rows, batch_size, order, self.seed, place.rank, place.world, training, drop_last)
        if len(rows) and not schedule.steps():
            raise DataError(
                f"{self.data_name}: {len(rows):,} training row(s) cannot fill one step on {place.world} rank(s) "
                f"with batch_size={batch_size} and drop_last={drop_last}."
            )
        stays = place.moved_by_model and self.transform_on != "device"
        maker = BatchMaker(self.source, self.transform, split, self.seed)
        device = CPU if stays or place.device is None else place.device
        return Loader(maker, schedule, self.make_executor(split, place), device, self.transform_on)

    def train_dataloader(self) -> TrainLoader:
        build, dataset = partial(self.build_loader, "train", self.batch_size), partial(self.dataset, "train")
        return TrainLoader(build, self._passes, self.batch_size, self.compare_ranks, dataset)

    def loader(self, split: str) -> SplitLoader:
        """The loader of val, test or predict."""
        batch_size = self.batch_size_of(split)
        build, dataset = partial(self.build_loader, split, batch_size), partial(self.dataset, split)
        return SplitLoader(build, self._passes, batch_size, self.compare_ranks, dataset)

    def val_dataloader(self) -> SplitLoader:
        return self.loader("val")

    def test_dataloader(self) -> SplitLoader:
        return self.loader("test")

    def predict_dataloader(self) -> SplitLoader:
        self._predicting = True
        return self.loader("predict")

    # Stored state

    def data_state(self) -> dict[str, Any]:
        data = self._ready()
        return {"split": dict(data.split.remembered.state), "fitted": data.fitted}

    def load_data_state(self, state: dict[str, Any]) -> None:
        if "split" not in state:
            raise DataError(f"{self.data_name}: the checkpoint is that of a MixedDataModule. Load it into one.")
        self._stored, self._data = {"split": state["split"], "fitted": state["fitted"]}, None
        if self._index is not None:
            self._ready()

    def __getstate__(self) -> dict[str, Any]:
        """Paths, arguments, the split and the position travel. The receiver opens the data itself."""
        stored = self.data_state() if self.is_set_up else self._stored
        return super().__getstate__() | {"_index": None, "_data": None, "_stored": stored}


describe_arguments(DataModule.__init__)
