"""fit, validate, test and predict: a `LightningCLI` whose checkpoints carry their settings."""

import argparse
import json
import pickle
import sys
import warnings
from typing import Any

import torch
import yaml
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger

from datamodules.core.errors import DataError, log, reading
from datamodules.core.storage.cache import digest
from train.command import RUNS, STAGES, as_message
from train.predictions import PredictionWriter
from train.shipped import find_config

SETTINGS = "datamodules_cli"
PATH_ARGUMENTS = {"path", "split_file", "cache_dir", "tokenizer", "overrides"}


class SaveSettings(Callback):
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[SETTINGS] = self.settings


class Phase(Callback):
    """Between the data's set-up and the first loop, Lightning builds what the options ask for."""

    applying_options = False

    def setup(self, *_: Any, **__: Any) -> None:
        self.applying_options = True

    def on_train_start(self, *_: Any, **__: Any) -> None:
        self.applying_options = False

    on_sanity_check_end = setup
    on_validation_start = on_test_start = on_predict_start = on_train_start


class CLI(LightningCLI):
    def __init__(self, arguments: list[str], config_digests: list[str], has_settings: bool) -> None:
        self.config_digests, self.has_settings, self.phase = config_digests, has_settings, Phase()
        super().__init__(
            args=arguments,
            seed_everything_default=0,
            trainer_defaults={"default_root_dir": str(RUNS), "log_every_n_steps": 10},
            save_config_kwargs={"overwrite": True},
            parser_kwargs={"prog": "datamodules"}
            | {stage: {"usage": f"datamodules {stage} [options]"} for stage in STAGES},
        )

    def _parse_ckpt_path(self) -> None:
        """Lightning would put the checkpoint's model arguments over the user's options."""
        if not self.has_settings:
            super()._parse_ckpt_path()

    def _run_subcommand(self, subcommand: str) -> None:
        try:
            super()._run_subcommand(subcommand)
        except (ValueError, RuntimeError, MisconfigurationException) as error:
            if not self.phase.applying_options:
                raise
            sys.exit(f"error: {error}")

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
        callbacks += [SaveSettings(self._settings()), self.phase, PredictionWriter()]
        if given["enable_checkpointing"] is not False and not any(isinstance(x, ModelCheckpoint) for x in callbacks):
            callbacks.append(ModelCheckpoint(filename="last", enable_version_counter=False))
        if given["logger"] in (None, True):
            name = type(self.datamodule or self.model).__name__.removesuffix("DataModule").lower()
            kwargs["logger"] = CSVLogger(given["default_root_dir"] or RUNS, name)
        return super().instantiate_trainer(**kwargs, callbacks=callbacks)

    def _settings(self) -> dict[str, Any]:
        config = yaml.safe_load(self._parser(self.subcommand).dump(self.config[str(self.subcommand)]))
        config.pop("ckpt_path", None)
        arguments = (config.get("data") or {}).get("init_args", {})
        for key in arguments.keys() & PATH_ARGUMENTS:  # absolute, so that any folder will do
            arguments[key] = self.datamodule.hparams.get(key, arguments[key])
        return {"config": config, "config_digests": self.config_digests}

    def after_fit(self) -> None:
        if self.trainer.is_global_zero and (file := getattr(self.trainer.checkpoint_callback, "best_model_path", "")):
            print(f"Checkpoint: {file}")


def _stored_settings(checkpoint: str | None, stage: str) -> dict[str, Any]:
    """The settings of the run that wrote a checkpoint. Evaluation does not inherit its devices or limits."""
    if checkpoint is None or "://" in checkpoint or (checkpoint, stage) == ("last", "fit"):
        return {}
    with reading(checkpoint, "a checkpoint of plain tensors", RuntimeError, pickle.UnpicklingError):
        content = torch.load(checkpoint, "cpu", weights_only=True, mmap=True)
    if stored := content.get(SETTINGS, {}):  # a model can fill in arguments from its data, as it is set up
        arguments, final = stored["config"]["model"].get("init_args", {}), content.get("hyper_parameters", {})
        arguments |= {key: final[key] for key in arguments.keys() & final.keys()}
    if stored and stage != "fit":
        config = stored["config"]
        trainer = {key: value for key, value in config["trainer"].items() if key in ("default_root_dir", "precision")}
        stored["config"] = {"model": config["model"], "data": config.get("data"), "trainer": trainer}
    return stored


def run(arguments: list[str]) -> CLI:
    """Settings come from the checkpoint, then configs, then options. Later ones win.

    A config that the checkpoint was trained with is part of its settings already. It is not applied again,
    so that it cannot undo the options that were given with it.
    """
    early = argparse.ArgumentParser("datamodules", add_help=False, allow_abbrev=False)
    early.add_argument("-c", "--config", action="append", default=[])
    known, options = early.parse_known_args(arguments[1:])
    early.add_argument("--ckpt_path")
    checkpoint = early.parse_known_args(options)[0].ckpt_path
    stored = _stored_settings(checkpoint, arguments[0])
    configs, digests = ([json.dumps(stored["config"])] if stored else [], list(stored.get("config_digests", [])))
    for file in map(find_config, known.config):
        with reading(file, "a config"):
            content = digest(file.read_text(encoding="utf-8"))
        if content not in stored.get("config_digests", []):
            configs.append(str(file))
            digests.append(content)
    if checkpoint and not configs and not any(option.startswith("--model") for option in options):
        raise DataError(f"{checkpoint}: was not written by this command, so it holds no settings. Pass --config too.")
    for noise in (
        "LightningCLI's args parameter",
        ".*LeafSpec",
        "The number of training batches",
        "The dirpath has changed",
    ):
        warnings.filterwarnings("ignore", noise)
    return CLI([arguments[0], *(f"--config={config}" for config in configs), *options], digests, bool(stored))
