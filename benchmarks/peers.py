"""Each peer as an endless stream of finished batches, given a worker count."""

import multiprocessing
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks import tuned, usual
from benchmarks.store import Columns, Store

MOST_ITEMS = 250_000  # peers with a format of their own get at most this many rows, which can only help them


@dataclass
class Batches:
    """A map-style dataset whose index is a batch of row numbers, so that no peer pays for each row."""

    workload: str
    is_tuned: bool
    store: Store
    size: int

    def __post_init__(self) -> None:
        self.text_keys = [key for key in self.store.forms if key.endswith(":text")]

    def __len__(self) -> int:
        return len(self.store)

    def collate(self, columns: Columns, **options: Any) -> Columns:
        batch = getattr(tuned if self.is_tuned else usual, self.workload.replace("-", "_"))(columns, **options)
        for key in self.text_keys:
            batch[key.removesuffix(":text")] = [self.store.texts[number] for number in batch.pop(key).tolist()]
        return {key: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for key, x in batch.items()}

    def __getitem__(self, rows: np.ndarray) -> Columns:
        return self.collate(self.store[rows])

    def from_bytes(self, columns: dict[str, list[Any]]) -> Columns:
        return self.collate(self.store.from_bytes(columns))


def _unchanged(batch: Any) -> Any:
    return batch


def stock_loader(dataset: Any, plan: Any, workers: int, **options: Any) -> DataLoader:
    return DataLoader(dataset, None, sampler=plan, num_workers=workers, collate_fn=_unchanged, **options)


def dataloader(batches: Batches, workers: int) -> Generator[Columns, None, None]:
    yield from stock_loader(batches, batches.store.plan(batches.size), workers, worker_init_fn=batches.store.touch)


def grain(batches: Batches, workers: int) -> Generator[Columns, None, None]:
    import grain

    steps = list(islice(batches.store.plan(batches.size), max(100, len(batches) // batches.size)))
    dataset = grain.MapDataset.source(steps).repeat().map(batches.__getitem__)
    yield from dataset.to_iter_dataset(grain.ReadOptions(workers, 2 * workers))


def spdl(batches: Batches, workers: int) -> Generator[Columns, None, None]:
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(batches.store.plan(batches.size))
    builder = builder.pipe(batches.__getitem__, concurrency=max(1, workers))
    pipeline = builder.add_sink(2).build(num_threads=max(1, workers))
    with pipeline.auto_stop():
        yield from pipeline


_open = cache(Store)


def _row(folder: Path, row: int) -> dict[str, bytes]:
    return _open(folder).as_bytes(row)


def _rows(folder: Path, count: int) -> Iterator[dict[str, bytes]]:
    return (_row(folder, row) for row in range(count))


def litdata(batches: Batches, workers: int) -> Generator[Columns, None, None]:
    import litdata

    folder = batches.store.folder / "litdata"
    if not (folder / "index.json").exists():
        rows = list(range(min(len(batches), MOST_ITEMS)))
        litdata.optimize(partial(_row, batches.store.folder), rows, str(folder), chunk_bytes="64MB", num_workers=1)
        multiprocessing.set_start_method(None, force=True)  # `optimize` changes it for the whole process

    def join(rows: list[dict[str, bytes]]) -> Columns:
        return batches.from_bytes({key: [row[key] for row in rows] for key in rows[0]})

    dataset = litdata.StreamingDataset(str(folder), shuffle=True)
    options = {"num_workers": workers, "persistent_workers": workers > 0, "collate_fn": join}
    loader = litdata.StreamingDataLoader(dataset, batch_size=batches.size, **options)
    while True:
        yield from loader


def datasets(batches: Batches, workers: int) -> Generator[Columns, None, None]:
    import datasets

    count = min(len(batches), MOST_ITEMS)
    features = datasets.Features({key: datasets.Value("large_binary") for key in batches.store.forms})
    arguments = {"folder": batches.store.folder, "count": count}
    dataset = datasets.Dataset.from_generator(
        _rows, features, str(batches.store.folder / "datasets"), gen_kwargs=arguments
    )
    plan = ((rows % count).tolist() for rows in batches.store.plan(batches.size))
    yield from stock_loader(dataset.with_transform(batches.from_bytes), plan, workers)


PEERS = {"DataLoader": dataloader, "grain": grain, "SPDL": spdl, "litdata": litdata, "datasets": datasets}
