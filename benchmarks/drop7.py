"""Drop7 on one file and on the same records cut into many: set-up, a second set-up, and steady loading.

python -m benchmarks.drop7 [--scale X] [--files N ...]
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.data import write_drop7
from benchmarks.measure import forever, rows_per_second, seconds, short, table
from datamodules import Drop7DataModule
from datamodules.drop7.planes import RECORD

ROUNDS = 3


def cut_between_games(file: Path, folder: Path, count: int) -> None:
    records = np.fromfile(file, RECORD)
    ends = np.flatnonzero(records["movesToDeath"] == 1) + 1
    folder.mkdir()
    for number, part in enumerate(np.split(records, ends[len(ends) * np.arange(1, count) // count - 1])):
        part.tofile(folder / f"{number}.states")


def rate(module: Drop7DataModule) -> float:
    with closing(forever(module.train_dataloader())) as batches:
        return rows_per_second(batches, 0.6)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.drop7", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="1 is 5 M records")
    parser.add_argument("--files", type=int, nargs="+", default=[16, 3000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, counts = Path(scratch), [1, *args.files]
        write_drop7(root / "1", args.scale)
        modules, setups = [], []
        for count in counts:
            if count > 1:
                cut_between_games(root / "1" / "games.states", root / str(count), count)
            first, second = (Drop7DataModule(root / str(count), cache_dir=root / "cache") for _ in range(2))
            setups.append([short(seconds(first.setup)), short(seconds(second.setup))])
            modules.append(second)
        rates = list(map(median, zip(*([rate(module) for module in modules] for _ in range(ROUNDS)), strict=True)))
    rows = [
        [f"{count:,}", *times, short(found), f"{found / rates[0]:.2f}"]
        for count, times, found in zip(counts, setups, rates, strict=True)
    ]
    print(table(["files", "first setup(), s", "second setup(), s", "rows a second", "over one file's"], rows))


if __name__ == "__main__":
    main()
