"""Finished rows a second in a plain loop: ours, each peer's best, and the machine's limit."""

import importlib.util
import threading
from collections import defaultdict
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.data import WORKLOADS
from benchmarks.measure import forever, isolated, rows_per_second, seconds, short, table
from benchmarks.peers import PEERS, Batches
from benchmarks.store import Store
from datamodules.core.threads import cores

OURS, LIMIT = "datamodules", "limit"
TUNED = {peer: f"{peer}, tuned" for peer in ("DataLoader", "grain", "SPDL")}  # those that take any storage

Rates = dict[str, dict[str, list[float]]]


def _store(folder: Path, tuned: bool) -> Path:
    return folder.with_name(f"{folder.name}-{'tuned' if tuned else 'usual'}")


def peer_batches(name: str, folder: Path, tuned: bool = False) -> Batches:
    return Batches(name, tuned, Store(_store(folder, tuned)), WORKLOADS[name].batch_size)


def prepare(name: str, root: str, scale: float) -> tuple[str, float]:
    """Writes the data, our cache and the peers' store. Returns the folder, and the mean bytes of a finished row."""
    from datamodules.testing.probes import tensors

    folder = WORKLOADS[name].folder(Path(root), scale)
    module = WORKLOADS[name].module(folder)
    for tuned in (False, True):
        if not (_store(folder, tuned) / "forms.json").exists():
            Store.write(_store(folder, tuned), module, png=not tuned)
    sizes = [(sum(x.nbytes for _, x in tensors(b)), len(b["index"])) for b in islice(module.train_dataloader(), 200)]
    return str(folder), float(np.divide(*np.sum(sizes, 0)))


def run_ours(name: str, folder: str) -> float:
    return rows_per_second(forever(WORKLOADS[name].module(Path(folder)).train_dataloader()))


def run_peer(peer: str, name: str, folder: str, tuned: bool) -> float:
    """The better of working in the caller's thread and using every core."""
    rates = []
    for workers in (0, cores()):
        with closing(PEERS[peer](peer_batches(name, Path(folder), tuned), workers)) as batches:
            rates.append(rows_per_second(batches, 0.75))
    return max(rates)


def run_limit(batch_size: int, row_bytes: float) -> float:
    """Every core does nothing but fill two batches' worth of its own memory, in turn."""
    values = max(int(batch_size * row_bytes) // 4, 1 << 18)
    rounds, buffers = max(4, int(4e9) // values), np.ones((cores(), 2, values), np.float32)

    def fill(pair: np.ndarray) -> None:
        for turn in range(rounds):
            pair[turn % 2].fill(2)

    threads = [threading.Thread(target=fill, args=[pair]) for pair in buffers]
    elapsed = seconds(
        lambda: [step(thread) for step in (threading.Thread.start, threading.Thread.join) for thread in threads]
    )
    return cores() * rounds * values * 4 / row_bytes / elapsed


def measure(names: list[str], root: Path, scale: float, rounds: int) -> Rates:
    peers = [peer for peer in PEERS if peer == "DataLoader" or importlib.util.find_spec(peer.lower())]
    rates: Rates = {name: defaultdict(list) for name in names}
    for name in names:
        folder, row_bytes = isolated(prepare, name, root, scale)
        for _ in range(rounds):
            rates[name][OURS].append(isolated(run_ours, name, folder))
            for peer in peers:
                rates[name][peer].append(isolated(run_peer, peer, name, folder, False))
            for peer in (peer for peer in peers if peer in TUNED):
                rates[name][TUNED[peer]].append(isolated(run_peer, peer, name, folder, True))
            rates[name][LIMIT].append(run_limit(WORKLOADS[name].batch_size, row_bytes))
    return rates


def report(rates: Rates) -> str:
    ways = list(next(iter(rates.values())))
    rows = [
        [way, *(f"{short(median(x[way]))} ±{np.ptp(x[way]) / 2 / median(x[way]):.0%}" for x in rates.values())]
        for way in ways
    ]
    for title, peers in (("fastest peer", list(PEERS)), ("fastest tuned peer", list(TUNED.values()))):
        ratios = [median(x[OURS]) / max(median(x[way]) for way in ways if way in peers) for x in rates.values()]
        rows.append([f"**ours / {title}**", *(f"**{ratio:.1f}x**" for ratio in ratios)])
    rows.append(["ours / limit", *(f"{median(x[OURS]) / median(x[LIMIT]):.0%}" for x in rates.values())])
    return table(["rows a second", *rates], rows)


def chart(rates: Rates, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 5.6), dpi=100, layout="constrained")
    for place, (name, found) in enumerate(rates.items(), 1):
        ways = [way for way in found if way != LIMIT][::-1]
        middle = np.array([median(found[way]) for way in ways])
        axes = figure.add_subplot(2, 3, place, title=name, xticks=[])
        bars = axes.barh(
            ways, middle, color=["#2a6fbb" if x == OURS else "#c4c8ce" if x in PEERS else "#80868f" for x in ways]
        )
        axes.bar_label(bars, [short(value) for value in middle], padding=3)
        axes.set_xlim(0, 1.3 * middle.max())
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("finished rows a second (median)", size=10)
    figure.savefig(file)
