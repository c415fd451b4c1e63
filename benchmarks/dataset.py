"""`DatasetDataModule` against a stock `DataLoader` with the same workers, and a mix against its members.

Run as `python -m benchmarks.dataset`. The data is generated.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.measure import short, table
from datamodules import DatasetDataModule, Drop7DataModule, MixedDataModule, write_sample


class Photos(Dataset[Any]):
    """JPEG files with the usual random crop, flip and brightness, written in Python."""

    def __init__(self, folder: Path, rows: int) -> None:
        rng, self.rows = np.random.default_rng(0), rows
        self.files = [folder / f"{number}.jpg" for number in range(64)]
        for file in self.files:
            Image.fromarray(rng.integers(256, size=(24, 32, 3), dtype=np.uint8)).resize((500, 375)).save(file)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        left, top = random.randrange(150), random.randrange(75)
        image = Image.open(self.files[row % 64]).resize((224, 224), Image.BILINEAR, (left, top, left + 350, top + 300))
        image = image.transpose(Image.FLIP_LEFT_RIGHT) if torch.rand(()) < 0.5 else image
        image = ImageEnhance.Brightness(image).enhance(np.random.uniform(0.7, 1.3))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255, row % 10


def epoch(loader: Iterable[Any]) -> tuple[float, float]:
    """The seconds that a pass takes, and those until its first batch."""
    start, first = time.perf_counter(), 0.0
    for _ in loader:
        first = first or time.perf_counter() - start
    return time.perf_counter() - start, first


def medians(loaders: dict[str, Iterable[Any]], rounds: int) -> dict[str, list[float]]:
    """Interleaved rounds, after one that starts the workers."""
    times = [{name: epoch(loader) for name, loader in loaders.items()} for _ in range(1 + rounds)][1:]
    return {name: [statistics.median(each[name][part] for each in times) for part in (0, 1)] for name in loaders}


def against_stock(name: str, dataset: Any, workers: int, rounds: int) -> list[Any]:
    ours = DatasetDataModule(dataset, as_dict=False, num_workers=workers, fractions=(1, 0, 0))
    stock = DataLoader(dataset, 32, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    times = medians({"ours": ours.train_dataloader(), "stock": stock}, rounds)
    ours.teardown()
    rates = [short(len(dataset) / times[each][0]) for each in ("ours", "stock")]
    starts = [f"{1000 * times[each][1]:.1f}" for each in ("ours", "stock")]
    return [name, workers, *rates, f"{times['stock'][0] / times['ours'][0]:.2f}x", " / ".join(starts)]


def mix_against_members(members: dict[str, Callable[[], Any]], rounds: int) -> float:
    """By default a mixed epoch is one epoch of each member, so it should take as long as those together."""
    alone = {name: make().train_dataloader() for name, make in members.items()}
    mix = MixedDataModule({name: make() for name, make in members.items()}, on_overlap="keep")
    times = medians(alone | {"mix": mix.train_dataloader()}, rounds)
    return sum(times[name][0] for name in members) / times["mix"][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        photos, tiny = Photos(folder, 640), TensorDataset(torch.randn(30_000, 16), torch.arange(30_000))
        datasets = {"JPEG with augmentation": photos, "tiny tensors": tiny}
        rows = [against_stock(*pair, workers, rounds) for pair in datasets.items() for workers in (0, 2)]
        header = ["", "workers", "ours, rows/s", "DataLoader", "ratio", "a later epoch's first batch, ms"]
        print(table(header, rows), end="\n\n")
        games = write_sample("drop7", folder / "games", scale=0.5)
        mixes = {
            "JPEG and tiny tensors": {"a": lambda: DatasetDataModule(photos), "b": lambda: DatasetDataModule(tiny)},
            "Drop7 and tiny tensors": {"a": lambda: Drop7DataModule(games), "b": lambda: DatasetDataModule(tiny)},
        }
        shares = [[title, f"{mix_against_members(members, 3 * rounds):.0%}"] for title, members in mixes.items()]
        print(table(["A mix of", "its rate against its members'"], shares))


if __name__ == "__main__":
    main()
