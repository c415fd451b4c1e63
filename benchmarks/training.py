"""Under `Trainer.fit`: how long each reference model waits for data, and its epoch beside a stock `DataLoader`'s."""

from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from benchmarks.data import WORKLOADS
from benchmarks.measure import isolated, short, table
from benchmarks.peers import stock_loader
from benchmarks.throughput import peer_batches, prepare
from datamodules.core.threads import cores

WARM_UP = 6
STEPS = {"drop7": 48, "decisions": 24, "libero": 60, "robot": 30, "multiview": 16, "ugc": 240}


def _model(source: str) -> Any:
    from train import decisions, drop7, libero, multiview, robot, ugc

    models = {
        "drop7": lambda: drop7.Drop7Model(32, 2),
        "decisions": decisions.DecisionsModel,
        "libero": libero.LiberoModel,
        "robot": robot.RobotModel,
        "multiview": multiview.MultiViewModel,
        "ugc": ugc.UGCModel,
    }
    return models[source]()


def run_fit(name: str, folder: str, stock: bool, workers: int | None) -> list[float]:
    """The mean milliseconds that a step spends waiting for its batch, and computing."""
    from lightning.pytorch.profilers import SimpleProfiler

    from datamodules.testing import quiet_trainer

    module, steps = WORKLOADS[name].module(Path(folder), num_workers=workers), STEPS[WORKLOADS[name].source]
    if stock:
        batches = peer_batches(name, Path(folder))
        plan = list(islice(batches.store.plan(batches.size), 2 * steps))
        module.train_dataloader = lambda: stock_loader(batches, plan, workers)
    profiler = SimpleProfiler()
    profiler.describe = lambda: None
    trainer = quiet_trainer(accelerator="auto", max_steps=WARM_UP + steps, limit_val_batches=0, profiler=profiler)
    trainer.fit(_model(WORKLOADS[name].source), module)
    durations = {action.rpartition(".")[2]: found for action, found in profiler.recorded_durations.items()}
    return [1000 * mean(durations[action][WARM_UP:]) for action in ("train_dataloader_next", "run_training_batch")]


def run(names: list[str], root: Path, scale: float, rounds: int) -> str:
    rows, ways = [], [(False, None), (False, 0), (True, 0), (True, cores())]
    for name in names:
        folder = isolated(prepare, name, root, scale)
        runs = [[isolated(run_fit, name, folder, *way) for way in ways] for _ in range(rounds)]
        (wait, step), alone, *stock = np.median(runs, 0)
        ratio = (wait + step) / min(map(sum, stock))
        rows.append(
            [name, short(wait), short(step), f"{wait / step:.1%}", " + ".join(map(short, alone)), f"{ratio:.2f}"]
        )
    return table(["", "wait, ms", "step, ms", "wait / step", "with num_workers=0, ms", "epoch / stock loader's"], rows)
