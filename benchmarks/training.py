"""Under `Trainer.fit`: how long each reference model waits for data, and its epoch beside a stock `DataLoader`'s."""

import time
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.data import WORKLOADS
from benchmarks.measure import isolated, short, table
from benchmarks.peers import stock_loader
from benchmarks.throughput import peer_batches, prepare
from datamodules.core.threads import cores

STEPS = 24


def _model(source: str) -> Any:
    from train import decisions, drop7, libero, multiview, ugc

    models = {
        "drop7": lambda: drop7.Drop7Model(32, 2),
        "decisions": decisions.DecisionsModel,
        "libero": libero.LiberoModel,
        "multiview": multiview.MultiViewModel,
        "ugc": ugc.UGCModel,
    }
    return models[source]()


def run_fit(name: str, folder: str, workers: int | None) -> list[float]:
    """Milliseconds a step spent waiting and spent computing. With `workers`, a stock loader feeds the model."""
    from lightning.pytorch import Callback

    from datamodules.testing import quiet_trainer

    marks: list[float] = []

    class Clock(Callback):
        def mark(self, *_: Any) -> None:
            marks.append(time.perf_counter())

        on_train_batch_start = on_train_batch_end = mark

    module = WORKLOADS[name].module(Path(folder))
    steps = STEPS * (10 if name.startswith("ugc") else 1)
    if workers is not None:
        batches = peer_batches(name, Path(folder))
        plan = list(islice(batches.store.plan(batches.size), 2 * steps))
        module.train_dataloader = lambda: stock_loader(batches, plan, workers)
    trainer = quiet_trainer(accelerator="auto", max_steps=steps + 4, limit_val_batches=0, callbacks=Clock())
    trainer.fit(_model(WORKLOADS[name].source), module)
    gaps = [1000 * (later - earlier) for earlier, later in zip(marks[7:], marks[8:], strict=False)]
    return [sum(gaps[0::2]) / steps, sum(gaps[1::2]) / steps]


def run(names: list[str], root: Path, scale: float, rounds: int) -> str:
    rows = []
    for name in names:
        folder, _ = isolated(prepare, name, root, scale)
        ways = (None, 0, cores())
        runs = [[isolated(run_fit, name, folder, workers) for workers in ways] for _ in range(rounds)]
        (wait, step), *stock = ([median(x) for x in zip(*way, strict=True)] for way in zip(*runs, strict=True))
        best = min(map(sum, stock))
        rows.append(
            [name, short(wait), short(step), f"{wait / step:.1%}", short(stock[0][1]), f"{(wait + step) / best:.2f}"]
        )
    header = [
        "",
        "wait, ms",
        "step, ms",
        "wait / step",
        "step with no reader running, ms",
        "epoch / stock DataLoader's",
    ]
    return table(header, rows)
