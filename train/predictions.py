"""Writes what `predict_step` returns as JSONL, in input order."""

import json
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from train.terminal import show


class PredictionWriter(Callback):
    """Takes the steps that return a list of dicts, each with its row's `index`, and adds the row's `split`."""

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._lines: list[tuple[int, int, str]] = []

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not (isinstance(outputs, list) and all(isinstance(row, dict) and "index" in row for row in outputs)):
            return
        data: Any = trainer.datamodule  # type: ignore[attr-defined]
        labels: list[dict[str, Any]] = [{"index": row["index"]} for row in outputs]
        if hasattr(data, "splits_of"):
            for label, split in zip(labels, data.splits_of([row["index"] for row in outputs]), strict=True):
                label["split"] = split
        self._lines += [
            (dataloader_idx, row["index"], json.dumps(label | row)) for label, row in zip(labels, outputs, strict=True)
        ]

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        file, shares = Path(trainer.log_dir or ".") / "predictions.jsonl", [self._lines] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(shares, self._lines)
        lines = sorted(line for share in shares for line in share)
        if trainer.is_global_zero and lines:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("".join(f"{line}\n" for _, _, line in lines), encoding="utf-8")
            show(f"Wrote {len(lines):,} predictions to {file}")
