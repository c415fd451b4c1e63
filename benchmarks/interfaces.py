"""Each way of using a source, and everything besides steady loading that a user waits for, at two sizes of data."""

import io
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

from benchmarks.data import WORKLOADS
from benchmarks.measure import forever, isolated, private_megabytes, rows_per_second, seconds, short, table
from datamodules.testing import quiet_trainer

STARTS = {
    "`import datamodules`": ["-c", "import datamodules"],
    "`datamodules --help`": ["-m", "train", "--help"],
    "`import lightning` alone": ["-c", "import lightning"],
    "importing every DataModule": ["-c", "from datamodules import *"],
}


class Idle(LightningModule):
    """A model that does nothing, so that only the loader and the Trainer are timed. It stops after `duration`."""

    def __init__(self, duration: float) -> None:
        super().__init__()
        self.duration, self.automatic_optimization = duration, False
        self.steps: list[tuple[float, int]] = []

    def training_step(self, batch: Any) -> None:
        self.steps.append((time.perf_counter(), len(batch["index"])))
        self.trainer.should_stop = self.steps[-1][0] - self.steps[0][0] > self.duration and len(self.steps) > 3

    def configure_optimizers(self) -> None:
        return None

    def rows_per_second(self) -> float:
        """Over the second half of the run."""
        times, rows = zip(*self.steps[len(self.steps) // 2 :], strict=True)
        return sum(rows[1:]) / (times[-1] - times[0])


def _files(*folders: Path) -> list[Path]:
    return [file for folder in folders for file in folder.rglob("*") if file.is_file()]


def _evict(*folders: Path) -> None:
    """Drops files from the page cache, which needs no privilege. Pages that are still mapped stay."""
    for file in _files(*folders):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_through(folder: Path) -> None:
    for file in _files(folder):
        with file.open("rb") as stream:
            while stream.read(1 << 22):
                pass


def _epoch(loader: Any) -> float:
    return seconds(lambda: all(loader))


def run_source(name: str, folder: str, cache: str, duration: float) -> dict[str, float]:
    """Starts with an empty `cache`, and leaves it filled."""
    logging.disable()

    def make(**options: Any) -> Any:
        return WORKLOADS[name].module(Path(folder), cache_dir=cache, **options)

    _read_through(Path(folder))
    module, base = make(), private_megabytes()
    found = {"first setup(), s": seconds(module.setup)}
    found["private memory after setup(), MB"] = private_megabytes() - base
    found["first epoch, s"] = _epoch(module.train_dataloader())
    module.source.fill_cache()
    module = make()
    found["later setup(), s"] = seconds(module.setup)
    loader = module.train_dataloader()
    found["first batch of an epoch, ms"] = 1000 * seconds(lambda: next(iter(loader)))
    found["later epoch, s"] = _epoch(loader)
    peak = max(private_megabytes() for step, _ in enumerate(loader) if step % 16 == 0)
    found["private memory while loading, MB"] = peak - base
    streams = {
        "plain loop": loader,
        "val": module.val_dataloader(),
        "predict": module.predict_dataloader(),
        "dataset()": DataLoader(module.dataset("train"), module.batch_size, shuffle=True),
    }
    if hasattr(module, "cache_frames"):
        streams["no frame cache"] = make(cache_frames=False).train_dataloader()
    found |= {f"{way}, rows/s": rows_per_second(forever(stream), duration) for way, stream in streams.items()}
    quiet_trainer(max_epochs=-1, limit_val_batches=0).fit(model := Idle(2 * duration), module)
    return found | {"Trainer with an idle model, rows/s": model.rows_per_second()}


def run_cold(name: str, folder: str, cache: str) -> dict[str, float]:
    module = WORKLOADS[name].module(Path(folder), cache_dir=cache)
    _evict(Path(folder), Path(cache))
    return {"setup() and an epoch from a cold page cache, s": seconds(lambda: all(module.train_dataloader()))}


def _python(*words: str) -> float:
    return seconds(lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True))


def time_command(name: str, folder: str, cache: str) -> dict[str, float]:
    workload = WORKLOADS[name]
    options = [f"--{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in workload.options.items()]
    words = ["inspect", workload.source, folder, f"--cache_dir={cache}", *options]
    return {"`datamodules inspect`, s": _python("-m", "train", *words)}


def run_checkpoints() -> list[list[str]]:
    from datamodules import DatasetDataModule

    numbers = np.random.default_rng(0).permutation(1_000_000)

    def row(kind: str, keys: np.ndarray) -> list[str]:
        first, second, file = DatasetDataModule(numbers, keys), DatasetDataModule(numbers, keys), io.BytesIO()
        first.setup()
        second.setup()
        saving = seconds(lambda: torch.save(first.state_dict(), file))
        loading = seconds(lambda: second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)))
        result = f"{saving:.2f} s to save, {loading:.2f} s to resume, {file.tell() / 1e6:.1f} MB"
        return [f"a checkpoint with a million {kind} groups", result]

    return [row("integer", numbers), row("string", np.char.add("scene_", numbers.astype(str)))]


def run(names: list[str], root: Path, scales: list[float], duration: float, cold: bool) -> str:
    """The command is timed on the largest data only."""
    columns = []
    for name in names:
        by_size = []
        for scale in scales:
            folder = str(WORKLOADS[name].folder(root, scale))
            with tempfile.TemporaryDirectory(dir=root) as cache:
                found = isolated(run_source, name, folder, cache, duration)
                found |= time_command(name, folder, cache) if scale == max(scales) else {}
                by_size.append(found | (isolated(run_cold, name, folder, cache) if cold else {}))
        keys = max(by_size, key=len)
        columns.append({key: " / ".join(short(found[key]) for found in by_size if key in found) for key in keys})
    rows = [[key, *(column.get(key, "") for column in columns)] for key in max(columns, key=len)]
    by_source = table([" / ".join(f"{scale:g}x" for scale in scales) + " the data", *names], rows)
    starts = [[what, f"{_python(*words):.2f} s"] for what, words in STARTS.items()]
    return f"{by_source}\n\n{table(['', 'time'], starts + isolated(run_checkpoints))}"
