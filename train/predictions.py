"""Writes what `predict_step` returns as JSONL, in input order."""

import json
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer


class PredictionWriter(Callback):
    """Takes the steps that return a list of dicts, each with its row's `index`."""

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._lines: list[tuple[int, str]] = []

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if isinstance(outputs, list) and all(isinstance(row, dict) and "index" in row for row in outputs):
            self._lines += [(row["index"], json.dumps(row)) for row in outputs]

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        file, shares = Path(trainer.log_dir or ".") / "predictions.jsonl", [self._lines] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(shares, self._lines)
        lines = sorted(line for share in shares for line in share)
        if trainer.is_global_zero and lines:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("".join(f"{line}\n" for _, line in lines), encoding="utf-8")
            print(f"Wrote {len(lines):,} predictions to {file}")
