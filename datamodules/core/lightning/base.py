"""What every DataModule does for Lightning, whether it has one source or mixes several."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_only

from datamodules.core.errors import DataError, log
from datamodules.core.lightning import ranks
from datamodules.core.lightning.handback import Handback
from datamodules.core.lightning.hparams import built_in_arguments, plain
from datamodules.core.lightning.internals import calls
from datamodules.core.lightning.internals.checkpoints import read_checkpoint
from datamodules.core.lightning.loaders import Passes
from datamodules.core.lightning.save_point import FORMAT, own_state
from datamodules.core.loading.position import START, Position
from datamodules.core.splitting import report
from datamodules.tensors import buffers

STATE_VERSION = 1
STAGE_SPLITS = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}

log.addFilter(lambda record: getattr(rank_zero_only, "rank", 0) == 0)


class WrongLightning(RuntimeError):
    """The DataModule was given to a Trainer of the `pytorch_lightning` package."""

    def __init__(self) -> None:
        super().__init__(
            "This is a DataModule of the `lightning` package, which a Trainer from `pytorch_lightning` cannot run. "
            "Write `import lightning.pytorch as pl` in place of `import pytorch_lightning as pl`."
        )


class BaseDataModule(LightningDataModule):
    """The training position, the state in a checkpoint, and set-up under a Trainer."""

    state_format = FORMAT
    seed: int
    changeable: Sequence[str] = ()
    """The built-in arguments that may be set as attributes after set-up."""

    def __init__(self) -> None:
        super().__init__()
        self._passes, self._handback = Passes(), Handback()
        self._handed_back: int | None = None
        self._ranks_agree = self._loaded_state = False

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses a new value for an argument that set-up has used, since it would have no effect."""
        kind: type = type(self)
        fixed = name in built_in_arguments(kind) and name not in self.changeable
        used = fixed and getattr(self, "is_set_up", False)  # which a constructor cannot tell yet
        if used and (name not in vars(self) or plain(value) != plain(vars(self)[name])):
            raise AttributeError(f"This {kind.__name__} is set up, so {name} cannot change. Pass {name}= to a new one.")
        super().__setattr__(name, value)

    # What a subclass defines

    @property
    def data_name(self) -> str:
        """How messages name this data."""
        raise NotImplementedError

    @property
    def is_set_up(self) -> bool:
        """@private"""
        raise NotImplementedError

    def open_and_split(self, stage: str | None = None) -> None:
        """Validates and splits the data, unless that has been done.

        @private
        """
        raise NotImplementedError

    def downloads(self) -> list[Callable[[], object]]:
        """The functions that bring remote data to this node.

        @private
        """
        raise NotImplementedError

    def count_rows(self, split: str) -> int:
        """@private"""
        raise NotImplementedError

    def rank_fingerprint(self) -> ranks.Fingerprint:
        """Facts about the data, its split and its order that must be the same on every rank.

        @private
        """
        raise NotImplementedError

    def data_state(self) -> dict[str, Any]:
        """The part of a checkpoint that is about the data: its split, and what was fitted on it.

        @private
        """
        raise NotImplementedError

    def load_data_state(self, state: dict[str, Any]) -> None:
        """@private"""
        raise NotImplementedError

    def summary(self) -> dict[str, Any]:
        """Rows and groups per split, the leak check, the split's fingerprint and the source's own facts."""
        raise NotImplementedError

    def __repr__(self) -> str:
        title = f"{type(self).__name__}({self.data_name})"
        return f"{title}\n{report.as_text(self.summary())}" if self.is_set_up else f"{title}, not set up"

    __str__ = __repr__

    # Lightning

    @property
    def trainer(self) -> Trainer | None:
        return self.__dict__["trainer"]

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        if any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__):
            raise WrongLightning
        self.__dict__["trainer"] = trainer

    def __iter__(self) -> Iterator[Any]:
        """A Trainer from `pytorch_lightning` takes a DataModule that it does not know for a loader."""
        if any(frame.f_globals.get("__name__", "").startswith("pytorch_lightning.") for frame in calls.stack()):
            raise WrongLightning
        raise TypeError(f"{type(self).__name__} is not iterable. Iterate over its train_dataloader().")

    @property
    def prepare_data(self) -> Callable[[], None]:
        """Copies remote data. A Trainer does that once a node, while the other ranks wait with no timeout.

        For that wait it makes a Gloo group, which fails on some clusters. So local data leaves the hook undefined.
        """
        return self._download if self.downloads() else super().prepare_data

    def _download(self) -> None:
        try:
            for download in self.downloads():
                download()
        except DataError:
            if not ranks.is_distributed():  # otherwise `setup` meets it again, and tells every rank
                raise

    def setup(self, stage: str | None = None) -> None:
        """Validates and splits the data, once. Under a Trainer, the ranks also compare what they have found."""
        trainer: Any = self.trainer
        if trainer is None or trainer.state.status != "running" or trainer.datamodule is not self:
            self.open_and_split(stage)
            return
        self._passes.run_by(trainer)
        if stage == "fit":
            self._passes.cursor.seek(START)
        if ranks.is_distributed():
            ranks.agree(self.data_name, lambda: self._opened_fingerprint(stage))
            self._ranks_agree = True
        self.open_and_split(stage)
        if (split := STAGE_SPLITS.get(stage or "")) is not None and not self.count_rows(split):
            raise DataError(f"{self.data_name}: the {split} split has no rows. Check path and fractions.")
        self._hand_back()

    def _opened_fingerprint(self, stage: str | None) -> ranks.Fingerprint:
        self.open_and_split(stage)
        return self.rank_fingerprint()

    def compare_ranks(self) -> None:
        """Raises if another rank has other data. A pass begins with this, where no Trainer's set-up has done it.

        @private
        """
        if not self._ranks_agree and ranks.is_distributed():
            ranks.agree_with_those_present(self.data_name, self.rank_fingerprint())
            self._ranks_agree = True

    def _hand_back(self) -> None:
        trainer = self._passes.trainer
        fitting = trainer is not None and trainer.state.fn == "fit"
        if trainer is not None and fitting and trainer.local_rank == 0 and calls.ranks_end_with_the_stage(trainer):
            self._handback.write(self.data_state())
            self._handed_back = self._handback.version()

    def take_handback(self) -> None:
        """Adopts the split of a `fit` whose ranks were other processes, if there has been one since the last call.

        @private
        """
        if (version := self._handback.version()) not in (None, self._handed_back):
            self._handed_back = version
            self.load_data_state(self._handback.read())

    def teardown(self, stage: str | None = None) -> None:
        """Stops all reading threads and worker processes."""
        self._passes.close()
        buffers.release()

    def on_exception(self, exception: BaseException) -> None:
        self._passes.close()

    def state_dict(self) -> dict[str, Any]:
        """The training position, the side of every group, and what the source fitted. Equal on all ranks."""
        position = self._passes.cursor.position.state_dict()
        return {"format": FORMAT, "version": STATE_VERSION, "seed": self.seed, "position": position} | self.data_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continues from a stored position, and puts each group that the state knows on its stored side."""
        if state_dict.get("version") != STATE_VERSION:
            raise DataError(
                f"The checkpoint's DataModule state has version {state_dict.get('version')!r}, and this "
                f"release reads version {STATE_VERSION}. Upgrade datamodules."
            )
        position = Position.from_state_dict(state_dict["position"])
        if position.done and (seed := state_dict["seed"]) != self.seed:
            log.warning("The checkpoint stopped in mid-epoch with seed=%d, so that epoch is not exact.", seed)
        self._passes.cursor.seek(position)
        self._loaded_state, self._handed_back = True, self._handback.version()
        self.load_data_state(state_dict)
        self._hand_back()

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """A DataModule with a checkpoint's arguments, split and position. `kwargs` replace arguments.

        The checkpoint may be that of a parent class, or of this class under an earlier name.
        """
        module: Any = super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, weights_only, **kwargs)
        if not module._loaded_state:
            state = own_state(read_checkpoint(checkpoint_path, weights_only), cls.__qualname__)
            if state is not None:
                module.load_state_dict(state)
        return module

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"trainer": None, "_ranks_agree": False}
