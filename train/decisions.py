"""Scores the options of a question. Run as `python -m train.decisions fit --data.path PATH`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.nn.functional import kl_div
from transformers import AutoModel

from datamodules import DataError, MixedDataModule
from datamodules.core.source import Batch
from datamodules.decisions import NO_LOGIT, QTYPES, DecisionsDataModule, Encoder, answer_records
from train.base import ReferenceModel, Values
from train.calibration import CalibrateLastWeights, TemperatureFit, evaluating
from train.command import script
from train.decision_scores import DecisionScores


def _targets(batch: Batch) -> Tensor:
    """The distribution that each row is labelled with."""
    slots = torch.arange(batch["marker_mask"].shape[1], device=batch["labels"].device)
    return batch.get("soft_labels", batch["labels"][:, None] == slots).float()


class DecisionsModel(ReferenceModel):
    """A Hugging Face encoder, an embedding of the question's type, and a scorer at each option's marker."""

    loss_weights: ClassVar = {"label": 1.0, "teacher": 1.0}
    headline = "accuracy"
    calibration_temperature: Tensor
    """Divides the logits. It is fitted on val at each validation of a fit, and after its last step."""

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
        self.register_buffer("calibration_temperature", torch.ones(()))
        self.calibrated_at: int | None = None
        self.record_encoder: Encoder | None = None
        """What turned the training records into tokens. Checkpoints hold it, for `decide`."""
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

    @property
    def _decisions(self) -> DecisionsDataModule | None:
        """The Trainer's DataModule, or the present member of a mix, if it is one of decisions."""
        return self.data if self._trainer is not None and isinstance(self.data, DecisionsDataModule) else None

    def setup(self, stage: str) -> None:
        self.calibrated_at = None
        if self._decisions is None:
            return
        if stage == "fit" or self.record_encoder is None:
            self.record_encoder = self._decisions.encoder
        tokenizer = self._decisions.encoder.tokenizer
        if self.hparams["encoder"] is None:
            self._build(tokenizer.name_or_path)
        config = self.encoder.config
        if len(tokenizer) > config.vocab_size or config.pad_token_id not in (None, tokenizer.pad_token_id):
            raise DataError(f"{tokenizer.name_or_path}: is not the tokenizer of the encoder {self.hparams['encoder']}.")

    def forward(self, batch: Batch) -> Tensor:
        """Logits (B, options)."""
        ids, attention = batch["input_ids"], batch["attention_mask"]
        if not (rows := len(ids)):  # the encoder needs a row, and a sharded one must run on every rank
            ids, attention = ids.new_zeros(1, ids.shape[1]), attention.new_ones(1, ids.shape[1])
        hidden = self.encoder(input_ids=ids, attention_mask=attention).last_hidden_state[:rows]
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

    # Scores

    def on_validation_epoch_start(self) -> None:
        self._scores, self._fit = DecisionScores([], self.device), TemperatureFit(self.device)

    def on_test_epoch_start(self) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        files: list[Path] = []
        self._first_file = {}
        for name, member in (data.members if isinstance(data, MixedDataModule) else {"": data}).items():
            if isinstance(member, DecisionsDataModule):
                self._first_file[name] = len(files)
                files += [name / table.path for table in member.source.tables]  # only data in Python gains the name
        self._scores = DecisionScores(files, self.device)

    def scores(self, batch: Batch, output: Tensor) -> Values:
        """Val is scored without the temperature, which is fitted on it."""
        temperature, file = 1.0, torch.zeros_like(batch["labels"])
        if not self.trainer.testing:
            self.add_to_fit(self._fit, batch, output)
        else:
            temperature = float(self.calibration_temperature)
            if self._decisions:
                origins = self._decisions.source.rows.arrays["input"][batch["index"].cpu().numpy()]
                file = torch.from_numpy(origins).to(file) + self._first_file[self._member]
        self._scores.update(output.float(), temperature, batch["labels"], _targets(batch), batch["qtype"], file)
        return {}

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        scores = self._scores.pooled(self._summed_scores())
        scores.pop("calibration_error_before", None)
        self._log_scores("val", scores)
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.adopt(self._fit)

    def on_test_epoch_end(self) -> None:
        super().on_test_epoch_end()
        sums = self._summed_scores()
        temperature = {"calibration_temperature": self.calibration_temperature.float()}
        self._log_scores("test", self._scores.pooled(sums) | self._scores.parts(sums) | temperature)

    def _summed_scores(self) -> Tensor:
        return self.trainer.strategy.reduce(self._scores.sums.clone(), reduce_op="sum")

    def _log_scores(self, split: str, scores: Values) -> None:
        for name, value in scores.items():
            self.log(f"{split}_{name}", value, prog_bar=name == self.headline, sync_dist=True)

    # Calibration

    def configure_callbacks(self) -> list[Callback]:
        needed = self.trainer.state.fn == "fit"
        present = any(isinstance(callback, CalibrateLastWeights) for callback in self.trainer.callbacks)  # type: ignore[attr-defined]
        return [CalibrateLastWeights()] if needed and not present else []

    def add_to_fit(self, fit: TemperatureFit, batch: Batch, logits: Tensor) -> None:
        fit.update(logits.float(), batch["marker_mask"], _targets(batch))

    def adopt(self, fit: TemperatureFit) -> bool:
        """Takes the temperature that `fit` finds on all ranks, and says whether it found one."""
        self.calibrated_at = self.trainer.global_step
        if (temperature := fit.temperature(self.trainer)) is not None:
            self.calibration_temperature.fill_(temperature)
        return temperature is not None

    def probabilities(self, batch: Batch) -> Tensor:
        """Calibrated probabilities (B, options)."""
        return (self(batch) / self.calibration_temperature).softmax(1)

    # Answers

    def predict_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> list[dict[str, Any]]:
        if self._decisions is None:
            raise ValueError("Predictions name their options, which a loader cannot tell. Pass the DataModule.")
        return self._decisions.answers(batch["index"].tolist(), self.probabilities(batch))

    def decide(self, records: Any, batch_size: int = 32) -> Any:
        """Answers one record or many with calibrated probabilities, through the encoder that training used.

        Args:
            records: A record in the form of the training data, or just its state if training had `question` and
                `options`. Or many: a list of those, a DataFrame or a Hugging Face `Dataset`.
            batch_size: Rows in a forward pass.

        Returns:
            For a flat record, a dict with its kept fields, `question`, `type`, `answer`, `probabilities` and
            `truncated`. For a record with `questions`, such a dict under each question's name. For many, a list.
        """
        if self.record_encoder is None:
            raise ValueError("The model has no encoder of records. Fit it on a DataModule, or set record_encoder.")

        def probabilities(batch: Batch) -> Tensor:
            return self.probabilities({key: value.to(self.device) for key, value in batch.items()})

        with evaluating(self):
            return answer_records(self.record_encoder, records, probabilities, batch_size)

    # What is stored beside the weights

    def get_extra_state(self) -> Tensor:
        """The encoder's name and the `record_encoder`. In the state dict, they also come back from a spawned fit."""
        return _packed(self.hparams["encoder"], self.record_encoder)

    def set_extra_state(self, state: Tensor) -> None:
        name, _, records = state.cpu().numpy().tobytes().partition(b"\0")
        if name and self.hparams["encoder"] is None:
            self._build(os.fsdecode(name))
        resuming = self._decisions is not None and self.trainer.state.fn == "fit"
        if records and not resuming:  # a resumed fit goes on with its own settings
            self.record_encoder = Encoder.from_state(records)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Version 1 had no temperature, and only the DataModule's arguments to tell how records were encoded."""
        if (weights := checkpoint.get("state_dict")) is not None and "calibration_temperature" not in weights:
            encoder = _encoder_of_version_1(checkpoint.get("datamodule_hyper_parameters", {}))
            weights.update(calibration_temperature=torch.ones(()), _extra_state=_packed(None, encoder))


def _packed(name: str | None, encoder: Encoder | None) -> Tensor:
    content = os.fsencode(name or "") + b"\0" + (encoder.state if encoder else b"")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _encoder_of_version_1(arguments: dict[str, Any]) -> Encoder | None:
    """Those checkpoints hold the tokenizer's name. If it leads nowhere now, only `decide` is the worse for it."""
    names = ("tokenizer", "max_length", "head_length", "strict", "rendering")
    with suppress(KeyError, DataError):
        return Encoder(**{name: arguments[name] for name in names})
    return None


if __name__ == "__main__":
    script("decisions")
