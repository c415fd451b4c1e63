"""Writes what `predict_step` returns as JSONL, in input order."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from datamodules import DataModule, MixedDataModule
from datamodules.core.errors import log
from train.terminal import show


class PredictionWriter(BasePredictionWriter):
    """Writes a line for each row, which starts with its `index` and `split`, and in a mix with its `source`.

    The split of a group that the checkpoint does not know is `new`.

    A step may return a list of dicts that each have an `index`. With `any_output`, it may also return a tensor, an
    array or a list with one entry a row, or a dict of those.
    """

    def __init__(self, any_output: bool) -> None:
        super().__init__("batch")
        self.any_output = any_output

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._lines: list[tuple[int, int, str]] = []
        self._unwritten = 0

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        rows: list[dict[str, Any]] | None
        if isinstance(prediction, list) and all(isinstance(row, dict) and "index" in row for row in prediction):
            rows = prediction
        elif not self.any_output or prediction is None:
            return
        elif (rows := _as_rows(prediction, list(batch_indices or []))) is None:
            self._unwritten += 1
            return
        data, source = trainer.datamodule, {}  # type: ignore[attr-defined]
        if isinstance(data, MixedDataModule):
            name, data = list(data.members.items())[dataloader_idx]
            source = {"source": name}
        numbers = [int(row["index"]) for row in rows]
        splits = data.assignment.splits_in_training(numbers) if isinstance(data, DataModule) else None
        for place, (number, row) in enumerate(zip(numbers, rows, strict=True)):
            ours = {**source, "index": number, **({} if splits is None else {"split": splits[place]})}
            self._lines.append((dataloader_idx, number, json.dumps(_joined(ours, row), default=_plain)))

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        file, shares = Path(trainer.log_dir or ".") / "predictions.jsonl", [self._lines] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(shares, self._lines)
        lines = sorted(line for share in shares for line in share)
        if self._unwritten:
            log.warning("%d step(s) did not return one prediction a row, and are not written.", self._unwritten)
        if trainer.is_global_zero and lines:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("".join(f"{line}\n" for _, _, line in lines), encoding="utf-8")
            show(f"Wrote {len(lines):,} predictions to {file}")


def _as_rows(prediction: Any, numbers: list[int]) -> list[dict[str, Any]] | None:
    """A dict for each of the rows with these numbers, or None if the prediction does not have one entry a row."""
    columns = dict(prediction) if isinstance(prediction, Mapping) else {"prediction": prediction}
    columns = {key: _plain(x) if isinstance(x, torch.Tensor | np.ndarray) else x for key, x in columns.items()}
    if not all(isinstance(column, list) and len(column) == len(numbers) for column in columns.values()):
        return None
    columns["index"] = numbers
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _joined(ours: dict[str, Any], row: dict[str, Any]) -> dict[str, Any]:
    """Our fields, then the model's. One of the model's that has the name of one of ours gets `row_` before it."""
    return ours | {f"row_{key}" if key in ours else key: value for key, value in row.items() if key != "index"}


def _plain(value: Any) -> Any:
    """What JSON holds in place of a tensor, an array or another object."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
