import pytest
import torch

from datamodules import MultiViewDataModule, UGCDataModule
from datamodules.testing import quiet_trainer
from train.decisions import DecisionsModel
from train.drop7 import Drop7Model
from train.multiview import MultiViewModel
from train.ugc import UGCModel


def test_censored_lifetimes_and_unknown_horizons_carry_no_loss():
    batch = {key: torch.ones(2) for key in ("log_moves", "clears", "reveals")} | {"hazard": torch.ones(2, 12)}
    batch |= {
        "log_moves_mask": torch.tensor([1.0, 0]),
        "hazard_mask": torch.eye(2, 12),
        "planes": torch.zeros(2, 18, 7, 7),
    }
    model = Drop7Model(4, 1)
    assert {name: x.numel() for name, x in model.losses(batch, model(batch)).items()} == {
        "survival": 2,
        "lifetime": 1,
        "flow": 4,
    }


def test_soft_labels_and_the_teacher_reach_the_loss_and_padding_does_not():
    model, logits = DecisionsModel(temperature=2), torch.tensor([[0.0, 2, -1e4]] * 2)
    batch = {
        "marker_mask": logits > -9,
        "labels": torch.tensor([1, -100]),
        "soft_labels": torch.tensor([[0.25, 0.75, 0], [0, 0, 0]]),
        "teacher_logits": torch.tensor([[5.0, 7, -1e4], [0, 0, -1e4]]),
        "has_teacher": torch.tensor([True, True]),
    }
    losses = model.losses(batch, logits)
    assert losses["label"].tolist() == pytest.approx([0.25 * 2.1269 + 0.75 * 0.1269], abs=1e-4)
    assert losses["teacher"].tolist() == pytest.approx([0, 4 * 0.12011], abs=1e-4)


def test_the_ugc_model_gives_the_same_for_both_layouts(sample):
    model = UGCModel(num_classes=2).eval()
    padded, packed = (
        model(next(iter(UGCDataModule(sample("ugc"), "all", packed=x).val_dataloader()))) for x in (False, True)
    )
    torch.testing.assert_close(padded, packed)


def test_the_depth_model_beats_the_mean_depth_on_held_out_scenes(sample):
    torch.manual_seed(0)
    model, module = (MultiViewModel(16), MultiViewDataModule(sample("multiview"), 1, image_size=(12, 16), batch_size=8))
    quiet_trainer(max_epochs=6, limit_val_batches=0).fit(model, module)
    (scores,) = quiet_trainer().test(model, module, verbose=False)
    assert scores["test_abs_rel"] < 0.8 * scores["test_abs_rel_of_mean_depth"]
