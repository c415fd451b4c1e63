"""Classifies an event from its posts and images. Run as `python -m train.ugc fit --data.path PATH`."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score

from datamodules import DataError
from datamodules.core.source import Batch
from datamodules.ugc.release import POST_WIDTH, REGION_WIDTH
from train.base import ReferenceModel, Values
from train.command import script


def _packed(batch: Batch, key: str, unit: str) -> tuple[Tensor, Tensor]:
    """The real items of either layout, and the event that each belongs to."""
    if (mask := batch.get(f"{unit}_mask")) is not None:
        return batch[key][mask], mask.nonzero()[:, 0]
    return batch[key], torch.repeat_interleave(batch[f"{unit}_offsets"].diff())


class AttentionPool(nn.Module):
    """A weighted mean of each event's vectors, projected. An event with none gives the projection's bias."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.attend, self.project = nn.Linear(inputs, 1, bias=False), nn.Linear(inputs, width)

    def forward(self, items: Tensor, owners: Tensor, events: int) -> Tensor:
        """`items` is (N, vectors, inputs). The softmax runs over all the vectors of an event."""
        items = items.to(self.attend.weight.dtype)
        logits = self.attend(items)[..., 0].float()
        highest = logits.new_zeros(events).scatter_reduce(
            0, owners, logits.detach().amax(1), "amax", include_self=False
        )
        weights = (logits - highest[owners, None]).exp()
        totals = weights.new_zeros(events).index_add(0, owners, weights.sum(1))
        pooled = ((weights / totals[owners, None]).to(items.dtype)[:, None] @ items)[:, 0]
        return self.project(pooled.new_zeros(events, items.shape[-1]).index_add(0, owners, pooled))


class UGCModel(ReferenceModel):
    """Attention pooling over posts and over image regions, fused into a classifier."""

    loss_weights: ClassVar = {"label": 1.0}
    mean_scores = ("accuracy",)
    headline = "accuracy"

    def __init__(
        self,
        num_classes: int | None = None,
        text_only: bool = False,
        width: int = 128,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
    ) -> None:
        """Builds the model, now or as soon as the number of classes is known.

        Args:
            num_classes: Taken from the DataModule's labels if unset.
            text_only: Whether to ignore the images.
            width: Of each pooled vector.
            lr: The peak learning rate.
            weight_decay: For AdamW.
        """
        super().__init__(lr, weight_decay)
        self.save_hyperparameters()
        self.posts = AttentionPool(POST_WIDTH, width)
        self.regions = None if text_only else AttentionPool(REGION_WIDTH, width)
        self.fuse = nn.Sequential(nn.Linear(width * (1 if text_only else 2), width), nn.GELU(), nn.Dropout(0.1))
        if num_classes is not None:
            self._build(num_classes)

    def _build(self, classes: int) -> None:
        self.hparams["num_classes"] = classes
        self.classify = nn.Linear(self.hparams["width"], classes)
        options: dict[str, Any] = {"num_classes": classes, "average": "macro", "validate_args": False}
        self.metrics.add_metrics({"macro_f1": MulticlassF1Score(**options), "auroc": MulticlassAUROC(**options)})

    def setup(self, stage: str) -> None:
        if self.data is None:
            return
        if self.hparams["num_classes"] is None:
            self._build(self.data.num_classes)
        if self.data.num_classes > self.hparams["num_classes"]:
            raise DataError(
                f"{self.data.root}: has {self.data.num_classes} classes, and the model {self.hparams['num_classes']}. "
                "Train it with num_classes high enough for every split."
            )

    def forward(self, batch: Batch) -> Tensor:
        events, (posts, owners) = len(batch["index"]), _packed(batch, "posts", "post")
        pooled = [self.posts(posts[:, None], owners, events)]
        if self.regions is not None:
            pooled.append(self.regions(*_packed(batch, "regions", "image"), events))
        return self.classify(self.fuse(torch.cat(pooled, 1))).float()

    def losses(self, batch: Batch, output: Tensor) -> Values:
        return {"label": cross_entropy(output, batch["label"], reduction="none")}

    def scores(self, batch: Batch, output: Tensor) -> Values:
        self.metrics["auroc"].update(output.softmax(1), batch["label"])
        if len(output):
            self.metrics["macro_f1"].update(output.argmax(1), batch["label"])
        return {"accuracy": output.argmax(1) == batch["label"]}

    def predictions(self, batch: Batch, output: Tensor) -> dict[str, list[Any]]:
        return {"event_id": self.data.event_ids(batch["index"]).tolist(), "probabilities": output.softmax(1).tolist()}


if __name__ == "__main__":
    script("ugc")
