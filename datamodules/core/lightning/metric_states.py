"""What a model's torchmetrics objects have collected so far, which they leave out of its `state_dict`."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

States = dict[str, dict[str, Any]]


class MetricStates:
    def __init__(self, model: nn.Module) -> None:
        self.metrics = {name: module for name, module in model.named_modules() if isinstance(module, Metric)}

    def name_of(self, metric: Metric) -> str | None:
        return next((name for name, own in self.metrics.items() if own is metric), None)

    def capture(self, without: Collection[Metric] = ()) -> States:
        """A copy of the state of each metric that has been updated, but for those in `without` and their parts."""
        left_out = {id(part) for metric in without for part in metric.modules()}
        return {
            name: {"updates": metric.update_count, "values": _copied(metric.metric_state)}
            for name, metric in self.metrics.items()
            if metric.update_called and id(metric) not in left_out and all(map(_storable, metric.metric_state.values()))
        }

    def restore(self, states: States) -> None:
        """Passes over a metric that has been removed or changed since."""
        for name, state in states.items():
            if (metric := self.metrics.get(name)) is not None and _shapes_fit(state["values"], metric.metric_state):
                for key, value in state["values"].items():
                    setattr(metric, key, _on_device(value, metric))
                metric._update_count, metric._computed = state["updates"], None


def _storable(value: Any) -> bool:
    """A metric's state is a tensor, or a list that grows by a tensor at each update."""
    return isinstance(value, Tensor) or all(isinstance(each, Tensor) for each in value[:1])


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value.detach().clone() if isinstance(value, Tensor) else list(value) for key, value in values.items()}


def _shapes_fit(stored: Mapping[str, Any], present: Mapping[str, Any]) -> bool:
    """A state that starts as a single number may take any shape with its first update."""
    return stored.keys() == present.keys() and all(
        not isinstance(value, Tensor) or value.numel() <= 1 or value.shape == stored[key].shape
        for key, value in present.items()
    )


def _on_device(value: Tensor | list[Tensor], metric: Metric) -> Tensor | list[Tensor]:
    if isinstance(value, Tensor):
        return value.to(metric.device, copy=True)
    return [each.to(torch.device("cpu") if metric.compute_on_cpu else metric.device) for each in value]
