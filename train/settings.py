"""Gathers a run's settings. They come from the checkpoint, then configs, then options, and later ones win."""

import argparse
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datamodules.core.errors import DataError, reading
from datamodules.core.storage.cache import digest
from train.checkpoints import newest_hpc, newest_last, stored_settings
from train.shipped import find_config, read_config
from train.terminal import RUNS, with_values_joined

CHOICES = ("--model", "--data", "--seed_everything")
"""The options that tell one experiment from another, so that `last` resumes the right one."""


@dataclass(frozen=True)
class Settings:
    arguments: list[str]
    """The command line for `LightningCLI`."""
    config_digests: list[str]
    """The configs that this run and those before it were given."""
    choices: list[str]
    """The options among `CHOICES` that this run and those before it were given."""
    from_checkpoint: bool


def gather_settings(stage: str, words: list[str]) -> Settings:
    """Turns the words after the stage into settings.

    A config that the checkpoint was trained with is part of its settings already. It is not applied again, so that it
    cannot undo the options that were given with it.
    """
    early = argparse.ArgumentParser("datamodules", add_help=False, allow_abbrev=False)
    early.add_argument("-c", "--config", action="append", default=[])
    early.add_argument("--ckpt_path")
    known, options = early.parse_known_args(words)
    files = [file for file in map(find_config, known.config) if read_config(file)]
    digests = [_digest_of(file) for file in files]
    joined = with_values_joined(options)
    choices = _in_force([option for option in joined if option.startswith(CHOICES)])

    checkpoint = "" if known.ckpt_path in (None, "null") else known.ckpt_path
    if checkpoint == "last" and not any(map(_names_a_folder, joined)):
        # Evaluation often changes the data's options, so there only the classes must match.
        required = [choice for choice in choices if stage == "fit" or choice.startswith(("--model=", "--data="))]
        checkpoint = newest_last(_root_folder(files, joined), digests, required) or checkpoint
    elif checkpoint == "hpc":
        checkpoint = newest_hpc(_root_folder(files, joined)) or checkpoint
    left_to_lightning = checkpoint in ("", "last", "hpc", "best") or checkpoint.split(":")[0] == "registry"
    stored = {} if left_to_lightning else stored_settings(checkpoint)

    configs = [json.dumps(_inherited(stored["config"], stage, checkpoint), ensure_ascii=False)] if stored else []
    applied = stored.get("config_digests", [])
    configs += [str(file) for file, content in zip(files, digests, strict=True) if content not in applied]
    if checkpoint and not configs and not any(choice.startswith("--model") for choice in choices):
        if left_to_lightning:
            raise DataError(f"{checkpoint}: no such checkpoint lies under {_root_folder(files, joined)}.")
        raise DataError(f"{checkpoint}: holds no settings that this command can read. Pass --config too.")
    resume = [f"--ckpt_path={checkpoint or 'null'}"] if known.ckpt_path else []
    return Settings(
        arguments=[stage, *(f"--config={config}" for config in configs), *map(_with_text_kept, joined), *resume],
        config_digests=list(dict.fromkeys([*applied, *digests])),
        choices=_in_force([*stored.get("choices", []), *choices]),
        from_checkpoint=bool(stored),
    )


def _digest_of(config: Path) -> str:
    with reading(config, "a config"):
        return digest(config.read_text(encoding="utf-8-sig"))


def _in_force(options: list[str]) -> list[str]:
    """The last value of each option, and every value of those that add to a list, as `--data.path+=X` does."""
    names = [option.partition("=")[0] for option in options]
    return list(
        {option if name.endswith("+") else name: option for name, option in zip(names, options, strict=True)}.values()
    )


def _names_a_folder(option: str) -> bool:
    """Whether an option may say where checkpoints lie, so that Lightning knows better which one is the last."""
    return ("dirpath" in option or "trainer.logger" in option) and option.lower() != "--trainer.logger=false"


def as_setting(path: Any) -> Any:
    """A DataModule's `path` in a form that the parser keeps. It would read a name with ": " in it as a YAML mapping."""
    return [path] if isinstance(path, str) and ": " in path else path


def _with_text_kept(option: str) -> str:
    """The parser would read a question such as "Mood: good or bad?" as a YAML mapping, unless it comes in a config."""
    name, _, value = option.partition("=")
    if name in ("--data.question", "--data.init_args.question") and ":" in value:
        return f"--config={json.dumps({'data': {'init_args': {'question': value}}}, ensure_ascii=False)}"
    is_path = name in ("--data.path", "--data.init_args.path")
    if is_path and ": " in value and os.path.exists(value):  # noqa: PTH110 (Path.exists raises for a long value)
        return f"{name}={json.dumps(as_setting(value), ensure_ascii=False)}"
    return option


def _inherited(config: dict[str, Any], stage: str, checkpoint: str) -> dict[str, Any]:
    """Evaluation does not inherit devices or limits. It needs the strategy only to read a sharded checkpoint."""
    if stage == "fit":
        return config
    kept = ["default_root_dir", "precision", *(["strategy"] if Path(checkpoint).is_dir() else [])]
    trainer = {key: value for key, value in config["trainer"].items() if key in kept}
    return {"model": config["model"], "data": config.get("data"), "trainer": trainer}


def _root_folder(configs: list[Path], options: list[str]) -> Path:
    """`trainer.default_root_dir`, which is needed to find a checkpoint before the settings can be parsed in full."""
    root = None
    for content in map(read_config, configs):
        if isinstance(content.get("trainer"), dict):
            root = content["trainer"].get("default_root_dir", root)
    for name, _, value in (option.partition("=") for option in options):
        root = value if name == "--trainer.default_root_dir" else root
    return Path(root or RUNS).expanduser()
