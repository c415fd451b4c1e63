"""Everything besides steady loading that a user waits for, at two sizes of the data."""

import io
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.data import WORKLOADS
from benchmarks.measure import forever, isolated, private_megabytes, rows_per_second, seconds, short, table

COMMANDS = {
    "`import datamodules`": ["-c", "import datamodules"],
    "`datamodules --help`": ["-m", "train", "--help"],
    "`import lightning` alone": ["-c", "import lightning"],
    "importing all five DataModules": ["-c", "from datamodules import *"],
}


def _evict(*folders: Path) -> None:
    """Drops files from the page cache, which needs no privilege."""
    os.sync()
    for file in (file for folder in folders for file in folder.rglob("*") if file.is_file()):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write(name: str, root: str, scale: float) -> str:
    return str(WORKLOADS[name].folder(Path(root), scale))


def run_first(name: str, folder: str, cache: str) -> dict[str, float]:
    for file in Path(folder).rglob("*.npy"):  # another measurement may have evicted them
        np.load(file, mmap_mode="r").view(np.uint8).max(initial=0)
    return {"first setup(), s": seconds(WORKLOADS[name].module(Path(folder), cache_dir=cache).setup)}


def run_cold(name: str, folder: str, cache: str) -> dict[str, float]:
    module = WORKLOADS[name].module(Path(folder), cache_dir=cache)
    _evict(Path(folder), Path(cache))
    return {"setup() and an epoch from a cold page cache, s": seconds(lambda: all(module.train_dataloader()))}


def run_warm(name: str, folder: str, cache: str) -> dict[str, float]:
    logging.disable()
    module, base = WORKLOADS[name].module(Path(folder), cache_dir=cache), private_megabytes()
    found = {"later setup(), s": seconds(module.setup)}
    found["private memory after setup(), MB"] = private_megabytes() - base
    loader = module.train_dataloader()
    found["first batch, ms"] = 1000 * seconds(lambda: next(iter(loader)))
    peak = max(private_megabytes() for step, _ in enumerate(loader) if step % 16 == 0)
    found["private memory while loading, MB"] = peak - base
    found["an epoch, s"] = seconds(lambda: all(loader))
    found["first batch of a later epoch, ms"] = 1000 * seconds(lambda: next(forever(loader)))
    stock = DataLoader(module.dataset("train"), module.batch_size, shuffle=True)
    streams = {
        "train": loader,
        "val": module.val_dataloader(),
        "predict": module.predict_dataloader(),
        "dataset()": stock,
    }
    if hasattr(module, "cache_frames"):
        streams["uncached"] = WORKLOADS[name].module(Path(folder), cache_frames=False).train_dataloader()
    found |= {f"{way}, rows/s": rows_per_second(forever(stream), 0.7) for way, stream in streams.items()}
    return found | {"inspect's summary and scan, s": seconds(lambda: (module.summary(), module.source.scan()))}


def run_checkpoint(strings: bool) -> list[float]:
    from datamodules import DatasetDataModule

    keys = np.random.default_rng(0).permutation(1_000_000)
    first, second = (
        DatasetDataModule(keys, np.char.add("scene_", keys.astype(str)) if strings else keys) for _ in range(2)
    )
    first.setup()
    second.setup()
    file = io.BytesIO()
    saving = seconds(lambda: torch.save(first.state_dict(), file))
    loading = seconds(lambda: second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)))
    return [saving, loading, file.tell() / 1e6]


def run(names: list[str], root: Path, scale: float) -> str:
    columns = []
    for name in names:
        sizes = []
        for factor in (1, 10):
            folder, cache = isolated(write, name, root, scale * factor), root / "fresh-cache"
            shutil.rmtree(cache, ignore_errors=True)
            sizes.append(
                {
                    k: x
                    for step in (run_first, run_warm, run_cold)
                    for k, x in isolated(step, name, folder, cache).items()
                }
            )
        columns.append({key: " / ".join(short(size[key]) for size in sizes) for key in sizes[0]})
    keys = max(columns, key=len)
    by_source = table(
        ["1x / 10x the data", *names], [[key, *(column.get(key, "") for column in columns)] for key in keys]
    )
    starts = [
        [what, f"{min(seconds(lambda w=words: subprocess.check_output([sys.executable, *w])) for _ in range(3)):.2f} s"]
        for what, words in COMMANDS.items()
    ]
    for kind in ("integer", "string"):
        result = "{:.2f} s to save, {:.2f} s to resume, {:.1f} MB".format(*isolated(run_checkpoint, kind == "string"))
        starts.append([f"a checkpoint with a million {kind} groups", result])
    return f"{by_source}\n\n{table(['', 'time'], starts)}"
