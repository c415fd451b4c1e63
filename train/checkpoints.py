"""The command's checkpoints: writing them safely, finding the one that is meant, and the settings that they carry."""

import os
import pickle
import re
from pathlib import Path
from typing import Any

import fsspec
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from datamodules.core.errors import DataError, reading
from datamodules.core.storage.cache import digest

SETTINGS = "datamodules_cli"
SHARDED_SETTINGS = "meta.pt"
"""The file in which FSDP and ModelParallelStrategy keep all of a checkpoint but its weights and optimizer."""


class SaveSettings(Callback):
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[SETTINGS] = self.settings


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a local checkpoint beside its place and then renames it, so that a killed run leaves the old one whole.

    Lightning writes to the temporary folder and moves the file. From another file system, that is a slow copy over
    the old checkpoint.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        file = Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        # The draft's name must not contain the file's, because Lightning finds checkpoints by parts of their names.
        draft = file.with_name(f".{digest(file.name, os.getpid())}.draft")
        try:
            with draft.open("wb") as stream:
                torch.save(checkpoint, stream)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


def stored_settings(checkpoint: str) -> dict[str, Any]:
    """The settings of the run that wrote a checkpoint, which may be a sharded folder or a URL. Empty if it has none."""
    with reading(checkpoint, "a checkpoint of plain tensors", RuntimeError, ImportError, pickle.UnpicklingError):
        system, path = fsspec.url_to_fs(checkpoint) if "://" in checkpoint else (fsspec.filesystem("file"), checkpoint)
        if system.isdir(path):
            path = f"{path.rstrip('/')}/{SHARDED_SETTINGS}"
            if not system.exists(path):
                return {}  # Another strategy's layout, such as DeepSpeed's, which only that strategy can read.
        if "://" in checkpoint:
            with system.open(path, "rb") as stream:
                content = torch.load(stream, "cpu", weights_only=True)
        else:
            content = torch.load(Path(path).expanduser(), "cpu", weights_only=True, mmap=True)
    if not isinstance(content, dict):
        raise DataError(f"{checkpoint}: holds a {type(content).__name__}, so it is not a Lightning checkpoint.")
    stored = content.get(SETTINGS, {})
    if stored:  # A model can fill in arguments from its data, as it is set up.
        arguments, final = stored["config"]["model"].get("init_args", {}), content.get("hyper_parameters", {})
        arguments |= {key: final[key] for key in arguments.keys() & final.keys()}
    return stored


def newest_last(root: Path, config_digests: list[str], choices: list[str]) -> str | None:
    """The newest `last.ckpt` of the runs under `root` that were started with all these configs and options.

    Each run has a folder of its own, so Lightning, which looks in the new run's folder, would find none.
    """
    runs = [root, *root.glob("*/*")]  # With no logger, the root itself is the run's folder.
    files = [file for run in runs for file in run.glob("checkpoints/last*.ckpt") if file.exists()]
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns, reverse=True):
        stored = stored_settings(str(file))
        same_configs = set(config_digests) <= set(stored.get("config_digests", ()))
        if stored and same_configs and set(choices) <= set(stored.get("choices", ())):
            return str(file)
    return None


def newest_hpc(root: Path) -> str | None:
    """The highest-numbered of the checkpoints that Lightning writes on a SLURM signal."""
    matches = [match for file in root.glob("hpc_ckpt_*") if (match := re.fullmatch(r"hpc_ckpt_(\d+)\.ckpt", file.name))]
    return str(root / max(matches, key=lambda match: int(match[1]))[0]) if matches else None
