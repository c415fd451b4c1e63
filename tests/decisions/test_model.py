import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from scipy.optimize import minimize_scalar
from torch.utils.data import DataLoader
from torchmetrics.functional.classification import binary_calibration_error

from datamodules import DataError, DecisionsDataModule, MixedDataModule
from datamodules.decisions import NO_LOGIT
from datamodules.testing import quiet_trainer
from tests.decisions.helpers import ROW, write_rows
from tests.decisions.test_states import STORED
from train.calibration import TemperatureFit
from train.decisions import DecisionsModel

CPU = torch.device("cpu")
TABLE = {"columns": {"state": "text", "target": "intent"}, "question": "which?", "options": ["a", "b"]}
ROWS = [
    {"id": n, "text": f"{'yes' if n % 3 else 'no'} {n}", "intent": "a" if n % 3 and n % 7 else "b"} for n in range(60)
]


def best_temperature(logits, targets):
    def loss(exponent):
        return -(targets * (logits.double() / 2**exponent).log_softmax(1)).sum().item()

    return 2 ** minimize_scalar(loss, bounds=(-5.6, 5.6), method="bounded").x


@settings(max_examples=10)
@given(st.integers(0, 999), st.floats(0.2, 8))
def test_the_temperature_is_that_of_least_cross_entropy_however_rows_are_batched(seed, scale):
    generator = torch.Generator().manual_seed(seed)
    real = torch.arange(4) < torch.randint(2, 5, (200, 1), generator=generator)
    truth = torch.randn(200, 4, generator=generator).masked_fill(~real, NO_LOGIT)
    targets = (
        torch.eye(4)[truth.softmax(1).multinomial(1, generator=generator)[:, 0]] * (torch.arange(200) > 9)[:, None]
    )
    logits, fit = (truth * scale).masked_fill(~real, NO_LOGIT), TemperatureFit(CPU)
    for rows in torch.arange(200).split([0, 7, 193]):
        fit.update(logits[rows], real[rows], targets[rows])
    assert fit.temperature() == pytest.approx(best_temperature(logits, targets), rel=2e-3)


def test_a_val_with_no_mistake_does_not_make_the_model_certain():
    fit, logits = TemperatureFit(CPU), torch.tensor([[1.0, 0]] * 8)
    assert fit.temperature() is None
    fit.update(logits, logits < 9, logits)
    assert (logits / fit.temperature()).softmax(1)[0, 0] == pytest.approx(0.95, abs=1e-3)


@pytest.fixture
def fit(encoder_folder):
    def fit(ckpt_path=None, **options):
        torch.manual_seed(0)
        splits = {"train": ROWS[:40], "val": ROWS[40:]}
        model, data = DecisionsModel(lr=1e-2), DecisionsDataModule(splits, encoder_folder, batch_size=8, **TABLE)
        trainer = quiet_trainer(**options)
        trainer.fit(model, data, ckpt_path=ckpt_path)
        return trainer, model, data

    return fit


@pytest.mark.parametrize(
    ("options", "saving"),
    [
        ({"max_epochs": 2}, {}),
        ({"max_steps": 7}, {}),
        ({"max_epochs": 2, "limit_val_batches": 0}, {"every_n_train_steps": 5}),
        ({"max_epochs": 3, "check_val_every_n_epoch": 2}, {}),
    ],
)
def test_the_last_checkpoint_has_the_temperature_of_its_own_weights(fit, options, saving, tmp_path):
    saver = ModelCheckpoint(tmp_path, "last", enable_version_counter=False, **saving)
    trainer, _, data = fit(callbacks=saver, enable_checkpointing=True, **options)
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    for name in ("last", "after"):
        model = DecisionsModel.load_from_checkpoint(tmp_path / f"{name}.ckpt").eval()
        with torch.no_grad():
            logits = torch.cat([model(batch) for batch in data.val_dataloader()])
        targets = torch.tensor([[row["intent"] == option for option in "ab"] for row in ROWS[40:]])
        assert model.calibration_temperature == pytest.approx(best_temperature(logits, targets), rel=5e-3)


class OneOfSeveralRanks(SingleDeviceStrategy):
    """Stands for one rank at a time. A sum over the ranks adds what the earlier ones passed to the same call."""

    def __init__(self, totals):
        super().__init__()
        self.totals = totals

    def reduce(self, tensor, group=None, reduce_op="mean"):
        if reduce_op != "sum" or not tensor.ndim:
            return tensor
        self.totals[tensor.shape] = self.totals.get(tensor.shape, 0) + tensor
        return self.totals[tensor.shape]


@pytest.mark.parametrize("validates", [True, False])
def test_the_temperature_is_that_of_the_val_rows_of_all_ranks(fit, validates, monkeypatch):
    _, model, data = fit(max_epochs=2)
    expected, totals, found = model.calibration_temperature.item(), {}, []
    model.lr = 0
    for rank in range(3):  # of 20 rows in batches of 8, the ranks get unequal numbers
        limits = {"limit_train_batches": 1, "limit_val_batches": 1.0 * validates, "num_sanity_val_steps": 0}
        trainer = quiet_trainer(strategy=OneOfSeveralRanks(totals), max_epochs=1, **limits)
        monkeypatch.setattr(data, "val_dataloader", lambda rank=rank: data.loader("val").shard(rank, 3))
        trainer.fit(model, data)
        found.append(model.calibration_temperature.item())
    assert found[-1] == pytest.approx(expected, rel=1e-3)
    assert found[0] != pytest.approx(expected, rel=1e-2)


def test_calibrating_leaves_a_resumed_run_equal_to_the_unbroken_one(fit, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    _, unbroken, _ = fit(max_epochs=2, callbacks=saver, enable_checkpointing=True)
    assert unbroken.calibration_temperature != 1
    for step in (5, 7, 10):
        _, resumed, _ = fit(tmp_path / f"step={step}.ckpt", max_epochs=2)
        torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_decide_needs_only_the_checkpoint_and_agrees_with_predict(encoder_folder, tmp_path):
    tokenizer = shutil.copytree(encoder_folder, tmp_path / "tokenizer")
    data, trainer = DecisionsDataModule(ROWS, tokenizer, 40, 20, **TABLE), quiet_trainer(max_epochs=1)
    trainer.fit(trained := DecisionsModel(str(encoder_folder), lr=1e-2), data)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    lines = [line for batch in trainer.predict(trained, data) for line in batch]
    shutil.rmtree(tokenizer)
    model = DecisionsModel.load_from_checkpoint(tmp_path / "a.ckpt")
    answers = model.decide(ROWS, batch_size=7)
    assert model.training
    for answer, line in zip(answers, lines, strict=True):
        assert answer["probabilities"] == pytest.approx(line["probabilities"], abs=1e-4)
        assert (answer["id"], answer["answer"]) == (line["id"], line["answer"])
    assert model.decide(ROWS[3]["text"])["probabilities"] == pytest.approx(answers[3]["probabilities"], abs=1e-4)
    assert model.decide({"state": "a " * 99})["truncated"]
    several = model.decide({"text": "a", "questions": {"vip": {"type": "noul", "instructions": "?"}}})
    assert list(several["vip"]["probabilities"]) == ["false", "true"]
    assert model.decide([]) == []
    with pytest.raises(DataError, match="row 2: has no 'text'"):
        model.decide(["a", {"body": "a"}])


def test_the_weights_alone_make_a_new_model_whole_as_after_a_spawned_fit(fit):
    _, trained, _ = fit(max_steps=1)
    model = DecisionsModel()
    model.load_state_dict(trained.state_dict())
    assert model.decide("yes") == trained.decide("yes")


def test_test_reports_by_type_and_by_file_and_before_and_after_calibration(sample, encoder_folder, tmp_path):
    shutil.copy(sample("decisions") / "tickets.jsonl", tmp_path)
    write_rows(tmp_path / "[bold].jsonl", [ROW | {"state": str(n), "target": n % 3 or None} for n in range(9)])
    data, model = DecisionsDataModule({"test": tmp_path}, encoder_folder), DecisionsModel(str(encoder_folder)).eval()
    model.calibration_temperature.fill_(0.05)
    (scores,) = quiet_trainer().test(model, data, verbose=False)
    rows = []
    for batch in data.test_dataloader():
        logits, files = model(batch).detach(), [Path(file).name for file, _ in data.locations(batch["index"])]
        confidences = [(logits / t).softmax(1).amax(1).tolist() for t in (1, 0.05)]
        columns = batch["labels"].tolist(), logits.argmax(1).tolist(), batch["qtype"].tolist(), files, *confidences
        rows += [row for row in zip(*columns, strict=True) if row[0] >= 0]
    parts = {"": rows, "/noul": [x for x in rows if x[2] == 2], "/(bold).jsonl": [x for x in rows if x[3][0] == "["]}
    for part, chosen in parts.items():
        right = torch.tensor([x[0] == x[1] for x in chosen])
        assert scores[f"test_accuracy{part}"] == pytest.approx(right.float().mean().item())
        for name, column in (("calibration_error_before", 4), ("calibration_error", 5)):
            expected = binary_calibration_error(torch.tensor([x[column] for x in chosen]), right.long())
            assert scores[f"test_{name}{part}"] == pytest.approx(expected.item(), abs=1e-4)


def test_a_mix_is_calibrated_scored_and_answered_by_member(encoder_folder):
    members = {
        name: DecisionsDataModule({"train": rows[:9], "val": rows[9:20], "test": rows[20:]}, encoder_folder, **TABLE)
        for name, rows in (("a", ROWS[:30]), ("b", ROWS[30:]))
    }
    model, data, trainer = DecisionsModel(), MixedDataModule(members), quiet_trainer(max_steps=1)
    trainer.fit(model, data)
    assert model.calibration_temperature != 1
    scores = trainer.test(model, data, verbose=False)[0]
    lines = [line for batches in trainer.predict(model, data) for batch in batches for line in batch]
    right = [line["answer"] == ROWS[line["id"]]["intent"] for line in lines if line["id"] >= 50]
    assert scores["test_accuracy/b/<test list>"] == pytest.approx(sum(right) / 10)


def test_the_model_takes_a_batch_of_no_rows(encoder_folder):
    data, model = DecisionsDataModule({"test": [ROW]}, encoder_folder), DecisionsModel(str(encoder_folder))
    empty = data.test_dataloader().shard(1, 2)
    assert not len(next(iter(empty))["index"])
    assert (
        "test_accuracy" not in quiet_trainer().test(model, DataLoader(list(empty), batch_size=None), verbose=False)[0]
    )
    assert data.answers([], model.probabilities(next(iter(empty)))) == []


def test_a_checkpoint_of_version_1_decides_and_trains_on(encoder_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("encoder").symlink_to(encoder_folder)
    model = DecisionsModel.load_from_checkpoint(STORED / "checkpoint-v1.ckpt")
    assert model.calibration_temperature == 1
    assert model.decide(ROW)["answer"] in ROW["options"]
    data = DecisionsDataModule(STORED / "rows.jsonl", encoder_folder, batch_size=8)
    quiet_trainer(max_epochs=2).fit(model, data, ckpt_path=STORED / "checkpoint-v1.ckpt")
    assert model.calibration_temperature != 1
