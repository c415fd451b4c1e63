"""Scores the options of a question. Run as `python -m train.decisions fit --data.path PATH`."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div
from torchmetrics.classification import BinaryCalibrationError
from transformers import AutoModel

from datamodules import DataError
from datamodules.core.source import Batch
from datamodules.decisions import NO_LOGIT, QTYPES
from train.base import ReferenceModel, Values
from train.command import script


def _targets(batch: Batch) -> Tensor:
    """The distribution that each row is labelled with."""
    slots = torch.arange(batch["marker_mask"].shape[1], device=batch["labels"].device)
    return batch.get("soft_labels", batch["labels"][:, None] == slots).float()


class DecisionsModel(ReferenceModel):
    """A Hugging Face encoder, an embedding of the question's type, and a scorer at each option's marker."""

    loss_weights: ClassVar = {"label": 1.0, "teacher": 1.0}
    mean_scores = ("accuracy", "brier")
    headline = "accuracy"

    def __init__(
        self,
        encoder: str | None = None,
        temperature: float = 2.0,
        distillation: float = 1.0,
        lr: float = 5e-5,
        weight_decay: float = 0.01,
    ) -> None:
        """Builds the model, now or as soon as the encoder is known.

        Args:
            encoder: A hub name or a folder. If unset, the model that the DataModule's tokenizer belongs to.
            temperature: Softens teacher and student for distillation.
            distillation: The weight of the teacher's loss, beside 1 for the labels'.
            lr: The peak learning rate.
            weight_decay: For AdamW.
        """
        super().__init__(lr, weight_decay)
        self.save_hyperparameters()
        self.temperature, self.distillation = temperature, distillation
        self.metrics.add_metrics({"calibration_error": BinaryCalibrationError(n_bins=15, validate_args=False)})
        if encoder is not None:
            self._build(encoder)

    def _build(self, name: str) -> None:
        self.hparams["encoder"] = name
        self.encoder = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False).train()
        if hasattr(self.encoder, "pooler"):
            self.encoder.pooler = None  # DDP refuses parameters that get no gradient
        width = self.encoder.config.hidden_size
        self.types = nn.Embedding(len(QTYPES), width)
        nn.init.zeros_(self.types.weight)
        self.scorer = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))

    def setup(self, stage: str) -> None:
        if self.data is None:
            return
        tokenizer = self.data.encoder.tokenizer
        if self.hparams["encoder"] is None:
            self._build(tokenizer.name_or_path)
        config = self.encoder.config
        if len(tokenizer) > config.vocab_size or config.pad_token_id not in (None, tokenizer.pad_token_id):
            raise DataError(f"{tokenizer.name_or_path}: is not the tokenizer of the encoder {self.hparams['encoder']}.")

    def forward(self, batch: Batch) -> Tensor:
        """Logits (B, options)."""
        if not len(batch["input_ids"]):
            return batch["marker_mask"].float()
        hidden = self.encoder(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).last_hidden_state
        markers = hidden.take_along_dim(batch["marker_pos"][..., None], 1) + self.types(batch["qtype"])[:, None]
        return self.scorer(markers)[..., 0].float().masked_fill(~batch["marker_mask"], NO_LOGIT)

    def losses(self, batch: Batch, output: Tensor) -> Values:
        losses = {"label": -(_targets(batch) * output.log_softmax(1)).sum(1)[batch["labels"] >= 0]}
        if "teacher_logits" in batch:
            student, teacher = (
                (x.float() / self.temperature).log_softmax(1) for x in (output, batch["teacher_logits"])
            )
            divergence = kl_div(student, teacher, reduction="none", log_target=True).sum(1)
            losses["teacher"] = self.distillation * self.temperature**2 * divergence[batch["has_teacher"]]
        return losses

    def scores(self, batch: Batch, output: Tensor) -> Values:
        labelled = batch["labels"] >= 0
        probabilities = output[labelled].softmax(1)
        confidence, answer = probabilities.max(1)
        right = answer == batch["labels"][labelled]
        self.metrics["calibration_error"].update(confidence, right.long())
        return {"accuracy": right, "brier": (probabilities - _targets(batch)[labelled]).square().sum(1)}

    def predictions(self, batch: Batch, output: Tensor) -> dict[str, list[Any]]:
        locations = self.data.locations(batch["index"].tolist())
        return {
            "file": [file for file, _ in locations],
            "line": [line for _, line in locations],
            "type": [QTYPES[qtype] for qtype in batch["qtype"].tolist()],
            "answer": output.argmax(1).tolist(),
            "probabilities": [
                p[real].tolist() for p, real in zip(output.softmax(1), batch["marker_mask"], strict=True)
            ],
            "truncated": batch["truncated"].tolist(),
        }


if __name__ == "__main__":
    script("decisions")
