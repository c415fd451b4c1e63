"""The base DataModule: joins a source, its split and its loaders to Lightning."""

import inspect
import weakref
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import numpy as np
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.parsing import collect_init_args

from datamodules.core.errors import DataError, flag, log, one_of, whole
from datamodules.core.lightning.arguments import Labels, SampleWeights
from datamodules.core.lightning.hparams import NamedHook, plain
from datamodules.core.lightning.resume import FORMAT, ResumeCallback, position_from_state, position_state
from datamodules.core.loading.dataset import SplitDataset
from datamodules.core.loading.loader import Loader, TrainLoader
from datamodules.core.loading.schedule import Cursor
from datamodules.core.sides import SPLITS
from datamodules.core.source import Batch, Hook, Source
from datamodules.core.splitting import report
from datamodules.core.splitting.remembered import RememberedSplit
from datamodules.core.splitting.result import Split, split_source
from datamodules.core.splitting.rules import SplitRules
from datamodules.core.splitting.split_file import SplitFile
from datamodules.core.storage.cache import Cache, byte_count, default_folder
from datamodules.core.storage.paths import Input, PathArgument, PathLike, absolute, check_path, find_files, find_inputs
from datamodules.tensors import buffers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STATE_VERSION = 1

SourceType = TypeVar("SourceType", bound=Source)

log.addFilter(lambda record: getattr(rank_zero_only, "rank", 0) == 0)


@dataclass
class _Split:
    assignment: Split
    memory: RememberedSplit
    fitted: dict[str, Any]


class DataModule(LightningDataModule, Generic[SourceType]):
    """Splits, exact resume and DDP for any `Source`. A subclass defines `open`."""

    suffixes: Sequence[str] = ()
    """The files that `find` looks for in a folder."""
    unsaved: Sequence[str] = ()
    """Constructor arguments that are data, and so stay out of checkpoints."""

    def __init__(
        self,
        path: PathArgument,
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
            batch_size: Rows per process.
            seed: Decides order and augmentation, never the split.
            fractions: The shares of the groups for train, val and test.
            split_seed: Decides the split.
            folds: The k of a grouped k-fold over train and val.
            fold: Which fold is val, from 0.
            split_file: JSON, written if absent. Groups that it lists keep their side; new ones are added.
            on_overlap: What to do with a group in two given splits. `drop` drops it from the earlier one.
            num_workers: Reading threads: 0 for none, automatic if unset. It never changes a value.
            drop_last: Whether training leaves out a last batch that is short.
            transform: Your hook, `(batch, context) -> batch`, which runs after the built-in one.
            transform_on: Where the hooks run. `auto` is the device if there is an accelerator.
            cache_dir: Where decoded frames and tokens are kept. The platform's cache folder if unset.
        """
        super().__init__()
        self.path = check_path(path)
        self.batch_size = whole("batch_size", batch_size, 1)
        self.seed = whole("seed", seed, 0)
        self.rules = SplitRules(fractions, split_seed, folds, fold, on_overlap, split_method)
        self.split_file = None if split_file is None else SplitFile(Path(absolute(split_file, "split_file")))
        self.num_workers = None if num_workers is None else whole("num_workers", num_workers, 0)
        self.drop_last = flag("drop_last", drop_last)
        self.transform: Hook | None = NamedHook(transform) if isinstance(transform, str) else transform
        if transform is not None and not callable(self.transform):
            raise ValueError(f"transform must be a function (batch, context) -> batch, not {transform!r}.")
        self.transform_on = one_of("transform_on", transform_on, ("auto", "loader", "device"))
        self.cache_dir = None if cache_dir is None else absolute(cache_dir, "cache_dir")
        self.cache_limit = None if cache_limit is None else byte_count("cache_limit", cache_limit)
        self.strata = strata
        self.cursor = Cursor()
        self._stored: dict[str, Any] | None = None
        self._forget_data()

        arguments: dict[str, Any] = {}
        for frame in collect_init_args(inspect.currentframe(), [], (DataModule,)):  # type: ignore[arg-type]
            arguments |= frame
        if isinstance(arguments["path"], str | Path):
            arguments["path"] = absolute(arguments["path"])
        elif arguments["path"] is path:
            arguments["path"] = self.path
        arguments |= {"split_file": self.split_file and self.split_file.file, "cache_dir": self.cache_dir}
        self.hparams.update({key: plain(value) for key, value in arguments.items() if key not in self.unsaved})

    def _forget_data(self) -> None:
        self._opened: tuple[list[Input], SourceType] | None = None
        self._split: _Split | None = None
        self.open_passes: weakref.WeakSet[Generator[Batch, None, None]] = weakref.WeakSet()

    # What a subclass defines

    def open(self, inputs: list[Input]) -> SourceType:
        """Validates the inputs and returns their rows, numbered in the order of the inputs."""
        raise NotImplementedError

    def find(self, path: Path) -> list[Path]:
        """The inputs at or below one existing path."""
        return find_files(path, self.suffixes) if self.suffixes else [path]

    def inputs(self) -> list[Input]:
        return find_inputs(self.path, self.find, self.cache)

    def draw(self, figure: "Figure", batch: Batch) -> None:
        """Draws a finished batch, which is on the CPU."""
        raise NotImplementedError(f"{type(self).__name__} does not define draw(figure, batch).")

    # The data and its split, made on first use

    @property
    def cache(self) -> Cache:
        paths = self.path if isinstance(self.path, list) else [p for paths in self.path.values() for p in paths]
        return Cache(Path(self.cache_dir or default_folder()), ", ".join(paths), self.cache_limit)

    def _ready(self) -> _Split:
        if self._opened is None:
            inputs = self.inputs()
            self._opened = inputs, self.open(inputs)
        if self._split is None:
            inputs, source = self._opened
            stored = self._stored
            remembered = RememberedSplit.from_state(stored["split"]) if stored else None
            assignment = split_source(source, inputs, self.rules, remembered, self.split_file, self.strata)
            memory = assignment.remembered
            fitted = source.fit(assignment.rows("train"), stored["fitted"] if stored else None)
            self._split = _Split(assignment, memory, fitted)
        return self._split

    @property
    def assignment(self) -> Split:
        return self._ready().assignment

    @property
    def source(self) -> SourceType:
        return self.assignment.source  # type: ignore[return-value]

    def indices(self, split: str) -> np.ndarray:
        """The row numbers of a split, ascending."""
        return self.assignment.rows(one_of("split", split, SPLITS)).astype(np.int64)

    def groups(self, split: str) -> np.ndarray:
        """The distinct group keys of a split, ascending."""
        return self.assignment.groups(one_of("split", split, SPLITS))

    def dataset(self, split: str) -> SplitDataset:
        """A split as a map-style `Dataset`."""
        self._ready()
        return SplitDataset(self, one_of("split", split, SPLITS))

    def plot(self, batch: Batch) -> "Figure":
        """A picture of what the model is given."""
        from datamodules.core.plotting import plot

        return plot(self.draw, batch)

    def summary(self) -> dict[str, Any]:
        """Rows and groups per split, the leak check, the split's fingerprint and the source's own facts."""
        return report.summarise(self.assignment, self.source)

    def __repr__(self) -> str:
        title = f"{type(self).__name__}({self.cache.owner})"
        return f"{title}, not set up" if self._split is None else f"{title}\n{report.as_text(self.summary())}"

    __str__ = __repr__

    # Lightning

    @property
    def running_trainer(self) -> Trainer | None:
        """The Trainer, while it runs this DataModule. Lightning leaves `trainer` set afterwards."""
        trainer: Any = self.trainer
        running = trainer is not None and trainer.state.status == "running" and trainer.datamodule is self
        return trainer if running else None

    def setup(self, stage: str | None = None) -> None:
        """Validates and splits the data, once."""
        self._ready()
        if (trainer := self.running_trainer) is not None:
            split = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}.get(stage or "")
            if split is not None and not len(self.assignment.rows(split)):
                raise DataError(f"{self.cache.owner}: the {split} split has no rows. Check path and fractions.")
            ResumeCallback.attach(self, trainer)

    def teardown(self, stage: str | None = None) -> None:
        """Stops the reading threads of any pass that was left unfinished."""
        for batches in list(self.open_passes):
            batches.close()
        buffers.release()

    def train_dataloader(self) -> TrainLoader:
        return TrainLoader(self, "train")

    def loader(self, split: str) -> Loader:
        """The loader of val, test or predict."""
        return Loader(self, split)

    def val_dataloader(self) -> Loader:
        return self.loader("val")

    def test_dataloader(self) -> Loader:
        return self.loader("test")

    def predict_dataloader(self) -> Loader:
        return self.loader("predict")

    def state_dict(self) -> dict[str, Any]:
        """The training position, the side of every group, and what the source fitted. Equal on all ranks."""
        split = self._ready()
        return {
            "format": FORMAT,
            "version": STATE_VERSION,
            "seed": self.seed,
            "position": position_state(self.cursor.position),
            "split": dict(split.memory.state),
            "fitted": split.fitted,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("version") != STATE_VERSION:
            raise DataError(
                f"The checkpoint's DataModule state has version {state_dict.get('version')!r}, and this "
                f"release reads version {STATE_VERSION}. Upgrade datamodules."
            )
        self.cursor.seek(position_from_state(state_dict["position"]))
        if self.cursor.position.done and (seed := state_dict["seed"]) != self.seed:
            log.warning("The checkpoint stopped in mid-epoch with seed=%d, so that epoch is not exact.", seed)
        self._stored, self._split = state_dict, None
        if self._opened is not None:
            self._ready()

    def __getstate__(self) -> dict[str, Any]:
        """Paths, arguments and the position travel. The receiver opens the data itself."""
        state = self.__dict__ | {"trainer": None, "cursor": Cursor(self.cursor.position)}
        return {key: value for key, value in state.items() if key not in ("_opened", "_split", "open_passes")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget_data()
