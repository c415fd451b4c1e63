"""fit, validate, test and predict: a `LightningCLI` whose checkpoints carry their settings."""

import argparse
import sys
import warnings
from typing import Any, NoReturn

import yaml
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from datamodules import MixedDataModule
from datamodules.core.errors import DataError, log
from train.checkpoints import AtomicCheckpointIO, SaveSettings
from train.predictions import PredictionWriter
from train.settings import Settings, as_setting, gather_settings
from train.terminal import RUNS, STAGES, as_message, as_plain_lines, explained, show

PATH_ARGUMENTS = {"path", "split_file", "cache_dir", "tokenizer", "overrides"}
NOISE = ("LightningCLI's args parameter", ".*LeafSpec", "The number of training batches", "The dirpath has changed")
"""Lightning's warnings that say nothing to a user of this command."""


class Phase(Callback):
    """Between the data's set-up and the first loop, Lightning builds what the options ask for."""

    is_set_up = False
    applying_options = False

    def setup(self, *_: Any, **__: Any) -> None:
        self.is_set_up = self.applying_options = True

    def on_train_start(self, *_: Any, **__: Any) -> None:
        self.applying_options = False

    on_sanity_check_end = setup
    on_validation_start = on_test_start = on_predict_start = on_train_start


class RequireCheckpoint(Callback):
    """Lightning only warns when it finds no last checkpoint, and then scores untrained weights."""

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is None:
            raise DataError(f"last: no run with these settings has a last.ckpt under {trainer.default_root_dir}.")

    on_validation_start = on_predict_start = on_test_start


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        super().error(explained(message), ex)


class CLI(LightningCLI):
    def __init__(self, settings: Settings) -> None:
        self.settings, self.phase = settings, Phase()
        super().__init__(
            args=settings.arguments,
            parser_class=Parser,
            seed_everything_default=0,
            trainer_defaults={"default_root_dir": str(RUNS), "log_every_n_steps": 10},
            save_config_kwargs={"overwrite": True},
            parser_kwargs={"prog": "datamodules"}
            | {stage: {"usage": f"datamodules {stage} [options]"} for stage in STAGES},
        )

    def _parse_ckpt_path(self) -> None:
        """Lightning would put the checkpoint's model arguments over the user's options."""
        if not self.settings.from_checkpoint:
            super()._parse_ckpt_path()

    def _run_subcommand(self, subcommand: str) -> None:
        try:
            super()._run_subcommand(subcommand)
        except (ValueError, RuntimeError, MisconfigurationException) as error:
            is_about_ckpt_path = "ckpt_path=" in str(error)  # Lightning found no "hpc" or "best".
            model_lacks_a_step = isinstance(error, MisconfigurationException) and not self.phase.is_set_up
            if not (self.phase.applying_options or is_about_ckpt_path or model_lacks_a_step):
                raise
            sys.exit(f"error: {as_plain_lines(error)}")

    def instantiate_classes(self) -> None:
        if self.subcommand != "fit" and self._get(self.config, "ckpt_path") is None:
            log.warning("There is no --ckpt_path, so %s runs on untrained weights.", self.subcommand)
        with as_message(ValueError, MisconfigurationException, argparse.ArgumentError):
            super().instantiate_classes()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """Logs, settings, `last.ckpt` and predictions all go to `runs/SOURCE/version_N`."""
        given = self._get(self.config_init, "trainer")
        callbacks = (
            given["callbacks"] if isinstance(given["callbacks"], list) else [*filter(None, [given["callbacks"]])]
        )
        has_own_writer = any(isinstance(callback, BasePredictionWriter) for callback in callbacks)
        callbacks += [SaveSettings(self._settings_to_store()), self.phase, PredictionWriter(not has_own_writer)]
        if self.subcommand != "fit" and self._get(self.config, "ckpt_path") == "last":
            callbacks.append(RequireCheckpoint())
        saver = ModelCheckpoint(filename="last", enable_version_counter=False)
        if given["enable_checkpointing"] is not False and not any(isinstance(x, ModelCheckpoint) for x in callbacks):
            callbacks.append(saver)
        if given["logger"] in (None, True):
            name = type(self.datamodule or self.model).__name__.removesuffix("DataModule").lower()
            kwargs["logger"] = CSVLogger(given["default_root_dir"] or RUNS, name)
        trainer = super().instantiate_trainer(**kwargs, callbacks=callbacks)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        if isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy | DeepSpeedStrategy):
            # These write a folder in place. So each gets a new name, the old one goes afterwards, and last is a link.
            saver.filename, saver.save_last = None, "link"
        return trainer

    def _settings_to_store(self) -> dict[str, Any]:
        config = yaml.safe_load(self._parser(self.subcommand).dump(self.config[str(self.subcommand)]))
        config.pop("ckpt_path", None)
        _make_paths_absolute(config.get("data") or {}, self.datamodule)
        return {"config": config, "config_digests": self.settings.config_digests, "choices": self.settings.choices}

    def after_fit(self) -> None:
        if self.trainer.is_global_zero and (file := getattr(self.trainer.checkpoint_callback, "best_model_path", "")):
            show(f"Checkpoint: {file}")


def _make_paths_absolute(data: dict[str, Any], module: Any) -> None:
    """Puts the paths that a DataModule has resolved into its section of a config, so that any folder will do."""
    arguments = data.get("init_args", {})
    for key in arguments.keys() & PATH_ARGUMENTS:
        arguments[key] = module.hparams.get(key, arguments[key])
    if "path" in arguments:
        arguments["path"] = as_setting(arguments["path"])
    if isinstance(module, MixedDataModule):
        for name, member in arguments.get("members", {}).items():
            _make_paths_absolute(member, module.members[name])


def run(arguments: list[str]) -> CLI:
    """Runs the stage that the first of `arguments` names."""
    for noise in NOISE:
        warnings.filterwarnings("ignore", noise)
    return CLI(gather_settings(arguments[0], arguments[1:]))
