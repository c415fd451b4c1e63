"""Decisions: the first set-up in each format, its memory, and the loader against the tuned peers.

python -m benchmarks.decisions [--rows N] [--path FILE.jsonl] [--python OTHER/bin/python]
"""

import argparse
import importlib.util
import json
import subprocess
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pyarrow.json
import pyarrow.parquet

from benchmarks.data import ENCODER, write_decisions
from benchmarks.measure import forever, private_megabytes, rows_per_second, seconds, short, table
from benchmarks.peers import PEERS, Batches
from benchmarks.store import Store
from datamodules import DecisionsDataModule
from datamodules.core.threads import cores
from datamodules.decisions import Encoder

BATCH_SIZES = (4, 32, 512)
LOADER_ROWS = 20_000
OTHER_SETUP = """
import sys, time
from datamodules import DecisionsDataModule
from datamodules.decisions import Encoder
data = DecisionsDataModule(sys.argv[1], Encoder(sys.argv[2]).tokenizer, cache_dir=sys.argv[3])
start = time.perf_counter()
data.setup()
print(time.perf_counter() - start)
"""


def first_setup(file: Path, encoder: Encoder, cache: Path) -> tuple[float, float]:
    """Seconds, and the most private megabytes above those at the start."""
    data, done = DecisionsDataModule(file, encoder.tokenizer, cache_dir=cache), threading.Event()
    memory = [private_megabytes()]

    def watch() -> None:
        while not done.wait(0.05):
            memory.append(private_megabytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        return seconds(data.setup), max(memory) - memory[0]
    finally:
        done.set()
        watcher.join()


def tokenizer_alone(file: Path, encoder: Encoder) -> float:
    """The tokenizer's own time, on every core, for the distinct states."""
    with file.open(encoding="utf-8") as lines:
        states = list({str(json.loads(line)["state"]) for line in lines})
    encode = encoder.tokenizer.backend_tokenizer.encode_batch_fast
    blocks = [states[first : first + 4096] for first in range(0, len(states), 4096)]
    return sum(seconds(lambda block=block: encode(block, add_special_tokens=False)) for block in blocks)


def setup_table(file: Path, part: Path, encoder: Encoder, root: Path, other_python: str | None) -> str:
    first_setup(part, encoder, root / "warm-up")
    found = {"JSONL, the first rows only": first_setup(part, encoder, root / "cache")}
    found["JSONL"] = first_setup(file, encoder, root / "cache")
    pyarrow.parquet.write_table(pyarrow.json.read_json(file), root / "rows.parquet")
    found["Parquet"] = first_setup(root / "rows.parquet", encoder, root / "cache")
    times = {"the tokenizer alone": tokenizer_alone(file, encoder)}
    if other_python:
        command = [other_python, "-c", OTHER_SETUP, str(file), ENCODER, str(root / "other")]
        times["the other release"] = float(subprocess.check_output(command, cwd=root).split()[-1])
    ours = found["JSONL"][0]
    rows = [[name, short(time), f"{time / ours:.2f}", f"{memory:.0f}"] for name, (time, memory) in found.items()]
    rows += [[name, short(time), f"{time / ours:.2f}", ""] for name, time in times.items()]
    return table(["first set-up", "seconds", "time / JSONL's", "peak private MB"], rows)


def loader_table(file: Path, encoder: Encoder, root: Path, duration: float) -> str:
    def module(batch_size: int) -> DecisionsDataModule:
        return DecisionsDataModule(file, encoder.tokenizer, batch_size=batch_size, cache_dir=root / "cache")

    store = Store.write(root / "store", module(32), png=False)
    peers = [peer for peer in ("DataLoader", "grain", "SPDL") if peer == "DataLoader" or _installed(peer)]
    rows = []
    for size in BATCH_SIZES:
        ours, rates = rows_per_second(forever(module(size).train_dataloader()), 2 * duration), {}
        for peer in peers:
            for workers in (0, cores()):
                with closing(PEERS[peer](Batches("decisions", True, store, size), workers)) as batches:
                    rates[f"{peer}, {workers} workers"] = rows_per_second(batches, duration)
        best = max(rates, key=rates.__getitem__)
        rows.append([size, short(ours), f"{short(rates[best])} ({best})", f"{ours / rates[best]:.1f}x"])
    return table(["batch", "ours, rows a second", "fastest tuned peer", "ratio"], rows)


def _installed(peer: str) -> bool:
    return importlib.util.find_spec(peer.lower()) is not None


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.decisions", description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=200_000, help="of generated data")
    parser.add_argument("--path", type=Path, help="a JSONL file of flat rows, in place of generated data")
    parser.add_argument("--python", help="the interpreter of another release, whose set-up is timed too")
    parser.add_argument("--duration", type=float, default=0.3, help="seconds for each rate")
    args = parser.parse_args()
    encoder = Encoder(ENCODER)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        if args.path is None:
            write_decisions(root / "data", args.rows / 20_000)
        file, part = (args.path or root / "data/tickets.jsonl").absolute(), root / "part.jsonl"
        with file.open(encoding="utf-8") as lines:
            part.write_text("".join(line for _, line in zip(range(LOADER_ROWS), lines, strict=False)), "utf-8")
        print(setup_table(file, part, encoder, root, args.python), end="\n\n", flush=True)
        print(loader_table(part, encoder, root, args.duration))


if __name__ == "__main__":
    main()
