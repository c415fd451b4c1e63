"""Finished rows a second in a plain loop: ours, each peer's best, and a bare copy of the same bytes."""

import importlib.util
import logging
import sys
import warnings
from collections import defaultdict
from contextlib import closing
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.bare_copy import bare_copy_rate
from benchmarks.data import WORKLOADS
from benchmarks.measure import forever, isolated, rows_per_second, short, table
from benchmarks.peers import PEERS, Batches
from benchmarks.store import Store
from datamodules.core.threads import cores

OURS, BARE_COPY = "datamodules", "bare copy"
TUNABLE = ("DataLoader", "grain", "SPDL")  # those that take any storage

Rates = dict[str, dict[str, dict[str, list[float]]]]
"""By workload, batch size and loader: the rate in each round."""


def installed(peers: list[str]) -> list[str]:
    return [peer for peer in peers if peer == "DataLoader" or importlib.util.find_spec(peer.lower())]


def _store(folder: Path, tuned: bool) -> Path:
    return folder.with_name(f"{folder.name}-{'tuned' if tuned else 'usual'}")


def peer_batches(name: str, folder: Path, tuned: bool = False, batch_size: int | None = None) -> Batches:
    return Batches(name, tuned, Store(_store(folder, tuned)), batch_size or WORKLOADS[name].batch_size)


def prepare(name: str, root: str | Path, scale: float, tuned: bool = False, peers: list[str] | None = None) -> str:
    """Writes whatever is not there yet: the data, our cache, the peers' store, and `peers`' own formats."""
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    workload = WORKLOADS[name]
    folder = workload.folder(Path(root), scale)
    module = workload.module(folder)
    module.source.fill_cache()
    if not (_store(folder, tuned) / "forms.json").exists():
        Store.write(_store(folder, tuned), module, png=not tuned, most_rows=workload.most_peer_rows)
    for peer in peers or ():
        if peer not in TUNABLE:
            with closing(PEERS[peer](peer_batches(name, folder, tuned), 0)) as batches:
                next(batches)
    return str(folder)


def race(name: str, root: str, scale: float, tuned: bool, peers: list[str], rounds: int, duration: float) -> dict:
    """One workload, with all loaders taking turns in each round. Tuned peers race at three batch sizes."""
    logging.disable(logging.WARNING)
    workload, folder = WORKLOADS[name], Path(prepare(name, root, scale, tuned, peers))
    rates: dict[int, defaultdict[str, list[float]]] = {}
    for size in workload.batch_sizes if tuned else [workload.batch_size]:
        module, batches = workload.module(folder, batch_size=size), peer_batches(name, folder, tuned, size)
        found = rates.setdefault(size, defaultdict(list))
        all(module.train_dataloader())  # the rounds are too short to leave the first epoch's page faults behind
        batches.store.touch()
        for _ in range(rounds):
            if tuned and (limit := bare_copy_rate(module, batches.store, size, duration)):
                found[BARE_COPY].append(limit)
            with closing(forever(module.train_dataloader())) as ours:
                found[OURS].append(rows_per_second(ours, duration))
            best: defaultdict[str, float] = defaultdict(float)
            for peer, workers in product(peers, (0, cores())):  # in the caller's thread, and on every core
                with closing(PEERS[peer](batches, workers)) as theirs:
                    best[peer] = max(best[peer], rows_per_second(theirs, duration))
            for peer, rate in best.items():
                found[peer].append(rate)
        module.teardown()
    return rates


def measure(
    names: list[str], root: Path, scale: float, tuned: bool, peers: list[str], rounds: int, duration: float
) -> Rates:
    """Each workload has a process of its own."""
    rates = {}
    for name in names:
        rates[name] = isolated(race, name, root, scale, tuned, peers, rounds, duration)
        print(report({name: rates[name]}), file=sys.stderr, flush=True)
    return rates


def _lead(found: dict[str, list[float]]) -> float:
    """Our rate over the fastest peer's."""
    return min(_ratio(found, way) for way in found if way in PEERS)


def _ratio(found: dict[str, list[float]], way: str) -> float:
    """Our rate over another's. It is taken within each round, because the machine's speed drifts between them."""
    return float(np.median(np.divide(found[OURS], found[way])))


def report(rates: Rates) -> str:
    """A row for each workload and batch size: the ratios first, then rows a second ± half their range."""
    cases = [(name, size, found) for name, by_size in rates.items() for size, found in by_size.items()]
    ways = list(dict.fromkeys(way for *_, found in cases for way in found))
    rows = []
    for name, size, found in cases:
        share = f"{_ratio(found, BARE_COPY):.0%}" if BARE_COPY in found else ""
        figures = {way: f"{short(median(x))} ±{np.ptp(x) / 2 / median(x):.0%}" for way, x in found.items()}
        ratios = [f"**{_lead(found):.1f}x**", share] if BARE_COPY in ways else [f"**{_lead(found):.1f}x**"]
        rows.append([name, size, *ratios, *(figures.get(way, "") for way in ways)])
    titles = ["ours / fastest peer", "ours / bare copy"] if BARE_COPY in ways else ["ours / fastest peer"]
    return table(["workload", "batch", *titles, *ways], rows)


def chart(rates: Rates, file: Path) -> None:
    """Our lead over the fastest tuned peer at each batch size, with the lead that a bare copy would have."""
    from matplotlib.figure import Figure

    figure = Figure((11, 4.2), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(rates), sharey=True, squeeze=False)[0]
    legend = {}
    for axes, (name, by_size) in zip(panels, rates.items(), strict=True):
        leads = [_lead(found) for found in by_size.values()]
        legend[OURS] = bars = axes.bar(list(map(str, by_size)), leads, color="#2a6fbb")
        axes.bar_label(bars, [f"{lead:.1f}x" for lead in leads], label_type="center", color="white", size=9)
        legend["the fastest tuned peer"] = axes.axhline(1, color="#30343a", linewidth=1, zorder=0)
        for place, (lead, found) in enumerate(zip(leads, by_size.values(), strict=True)):
            if BARE_COPY in found:
                limit = lead / _ratio(found, BARE_COPY)
                legend["a bare copy of the same bytes"] = axes.hlines(limit, place - 0.4, place + 0.4, "#e0953c")
        axes.set(title=name, xlabel="batch size")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("rows a second, over the fastest tuned peer's")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(file)
