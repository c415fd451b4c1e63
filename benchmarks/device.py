"""Rows a second arriving on an accelerator, with the hook on either side and through a stock `DataLoader`."""

from pathlib import Path
from statistics import median

import torch

from benchmarks.data import WORKLOADS
from benchmarks.measure import forever, isolated, rows_per_second, short, table
from benchmarks.peers import stock_loader
from benchmarks.throughput import peer_batches, prepare
from datamodules.core.loading.transfer import move
from datamodules.core.threads import MAX_AUTOMATIC_THREADS, cores

WAYS = ("device", "loader", "DataLoader")


def run_way(way: str, name: str, folder: str, device: str) -> float:
    target = torch.device(device)
    if way == "DataLoader":
        batches, workers = peer_batches(name, Path(folder)), min(cores(), MAX_AUTOMATIC_THREADS)
        loader = stock_loader(batches, batches.store.plan(batches.size), workers, pin_memory=target.type == "cuda")
        stream = (move(batch, target) for batch in loader)
    else:
        stream = forever(WORKLOADS[name].module(Path(folder), transform_on=way).train_dataloader().to(target))
    return rows_per_second(stream, settle=torch.get_device_module(target).synchronize)


def run(names: list[str], root: Path, scale: float, rounds: int, device: str) -> str:
    rows = []
    for name in names:
        folder = isolated(prepare, name, root, scale)
        runs = [[isolated(run_way, way, name, folder, device) for way in WAYS] for _ in range(rounds)]
        rows.append([name, *(short(median(way)) for way in zip(*runs, strict=True))])
    return table(
        [f"rows a second on {device}", 'transform_on="device"', 'transform_on="loader"', "stock DataLoader"], rows
    )
