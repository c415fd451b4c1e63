"""What `self.log` collects: true means over ranks, and an epoch's running totals across a checkpoint.

Lightning averages an integer row count over the ranks and rounds it down, so a constant 1.0 on three rows and
two ranks logs as 1.5. It takes a step's value as the mean of the ranks' means, whatever their rows. And it
leaves the totals out of a checkpoint, though a scheduler or early stopping may watch them.
"""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultCollection, _ResultMetric
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torchmetrics import Metric

from datamodules.core.lightning.metric_states import MetricStates

Totals = dict[str, dict[str, Any]]


class ExactResults(_ResultCollection):
    """Weighs each logged mean by its rows, and gives a batch without rows no weight."""

    def _rows(self) -> int | None:
        """The rows of a batch that starts with its row numbers, as ours do."""
        if isinstance(self.batch, Mapping) and next(iter(self.batch), None) == "index":
            index = self.batch["index"]
            if isinstance(index, torch.Tensor) and index.ndim == 1:
                return len(index)
        return None

    def _extract_batch_size(self, value: _ResultMetric, batch_size: int | None, meta: _Metadata) -> int:
        rows = self._rows()
        if rows == 0 or (rows is not None and batch_size is None):
            return rows
        if batch_size is None and self.batch is not None and meta.sync.should and not meta.on_epoch:
            try:
                return extract_batch_size(self.batch)
            except MisconfigurationException:
                return 1
        return super()._extract_batch_size(value, batch_size, meta)

    @torch.compiler.disable
    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        metric, meta = self[key], self[key].meta
        if not metric.is_tensor:
            return super().update_metrics(key, value, batch_size)
        if not batch_size:  # the mean of no rows is NaN, which no weight would cancel
            value = torch.full_like(value, _neutral(meta), dtype=torch.float32)
        if not (meta.is_mean_reduction and meta.sync.should and not meta.sync.rank_zero_only):
            return super().update_metrics(key, value, batch_size)
        meta.sync.should = False
        try:
            super().update_metrics(key, value, float(batch_size))
        finally:
            meta.sync.should = True
        if meta.on_step:
            own = metric._forward_cache
            total, rows = meta.sync(torch.stack([own * batch_size, torch.full_like(own, batch_size)]))
            metric._forward_cache = total / rows
        return None


def _neutral(meta: _Metadata) -> float:
    if meta.is_max_reduction:
        return -torch.inf
    return torch.inf if meta.is_min_reduction else 0.0


def metric_objects(results: _ResultCollection) -> list[Metric]:
    """The torchmetrics objects that have been logged, and that Lightning has still to reset."""
    return [metric.value for metric in results.values() if not metric.is_tensor and not metric.has_reset]


def running_totals(results: _ResultCollection, states: MetricStates) -> Totals:
    """What has been logged for the epoch so far. Lightning replaces these tensors at each step.

    A torchmetrics object holds its own total, and stands here by its name in the model.
    """
    objects = {
        key: {
            "hook": metric.meta.fx,
            "name": metric.meta.name,
            "on_step": metric.meta.on_step,
            "on_epoch": metric.meta.on_epoch,
            "logger": metric.meta.logger,
            "object": states.name_of(metric.value),
        }
        for key, metric in results.items()
        if not metric.is_tensor and not metric.has_reset
    }
    return objects | {
        key: {
            "hook": metric.meta.fx,
            "name": metric.meta.name,
            "reduction": metric.meta.reduce_fx.__name__,
            "on_step": metric.meta.on_step,
            "logger": metric.meta.logger,
            "sync": metric.meta.sync.should and not metric.meta.sync.rank_zero_only,
            "value": metric.value,
            "rows": getattr(metric, "cumulated_batch_size", None),
        }
        for key, metric in results.items()
        if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset and "_epoch_" not in metric.meta.fx
    }


def joined(earlier: Totals, later: Totals) -> Totals:
    """The totals of two parts of one epoch."""
    totals = earlier | later
    for key in earlier.keys() & later.keys():
        first, second = earlier[key], later[key]
        if "object" in first or "object" in second:
            continue
        join = {"max": torch.maximum, "min": torch.minimum}.get(second["reduction"], torch.add)
        rows = None if None in (first["rows"], second["rows"]) else second["rows"] + first["rows"].item()
        totals[key] = second | {"value": join(second["value"], first["value"].to(second["value"])), "rows": rows}
    return totals


def add_totals(trainer: Trainer, results: _ResultCollection, earlier: Totals, states: MetricStates) -> list[str]:
    """Adds the totals from before a resume. Returns the keys that it had to create, for removal after the epoch."""
    present = set(results)
    for key, total in joined(earlier, running_totals(results, states)).items():
        if "object" in total:
            if key not in present and (metric := states.metrics.get(total["object"])) is not None:
                _log_again(results, total, metric)
            continue
        value = total["value"].to(trainer.strategy.root_device)
        if key not in present:
            options = {"on_step": total["on_step"], "logger": total["logger"], "reduce_fx": total["reduction"]}
            syncing = {"sync_dist": total["sync"], "sync_dist_fn": trainer.strategy.reduce}
            results.log(total["hook"], total["name"], value, batch_size=1, **options, **syncing)
        results[key].value, results[key].has_reset, results[key]._computed = value, False, None
        if total["rows"] is not None:
            results[key].cumulated_batch_size = total["rows"].to(value.device)
    return [key for key in results if key not in present]


def _log_again(results: _ResultCollection, total: dict[str, Any], metric: Metric) -> None:
    """Has Lightning compute and reset a metric that no step has logged since the resume.

    It goes under a hook of its own, since the hook that logged it may yet do so again.
    """
    options = {name: total[name] for name in ("on_step", "on_epoch", "logger")}
    results.log("resume", total["name"], metric, **options)


def latest_metrics(trainer: Trainer) -> dict[str, torch.Tensor]:
    """What monitors would read. `trainer.callback_metrics` may wait for the other ranks to compute the same."""
    connector = trainer._logger_connector
    within_step = trainer.training and connector._first_loop_iter is not None
    of_step = trainer.fit_loop.epoch_loop._results.metrics(on_step=True)["callback"] if within_step else {}
    return {key: value.detach() for key, value in (connector._callback_metrics | of_step).items()}


def restore_metrics(trainer: Trainer, metrics: dict[str, torch.Tensor]) -> None:
    device = trainer.strategy.root_device
    trainer._logger_connector._callback_metrics |= {key: value.to(device) for key, value in metrics.items()}
