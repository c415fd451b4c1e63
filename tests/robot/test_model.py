import pytest
import torch

from datamodules import RobotDataModule
from datamodules.testing.probes import quiet_trainer
from train.robot import RobotModel
from train.vision import shrink


def test_the_loss_leaves_out_padding_and_holding_is_scored_in_the_robots_units(sample):
    windows = {"action": range(8), "observation.state": [-1, 0], "top": [-1, 0]}
    module, model = RobotDataModule(sample("robot"), windows, normalize="min_max", batch_size=999), RobotModel(8)
    (scores,) = quiet_trainer().test(model, module, verbose=False)
    (raw,) = RobotDataModule(sample("robot"), windows, cameras=["top"], batch_size=999).test_dataloader()
    error = (raw["action"] - raw["observation.state"][:, 1:]).abs()[~raw["action_is_pad"]].mean()
    assert scores["test_action_error_if_holding"] == pytest.approx(error.item(), rel=1e-4)
    (batch,) = module.test_dataloader()
    wrong_where_padded = batch["action"] + batch["action_is_pad"][..., None]
    assert batch["action_is_pad"].any()
    assert not model.losses(batch, wrong_where_padded)["action"].any()
    (empty,) = module.test_dataloader().shard(999, 1000)
    assert model(empty).shape == (0, 8, 3)


def test_a_model_needs_a_window_of_actions(sample):
    with pytest.raises(ValueError, match="needs a chunk of actions"):
        quiet_trainer().test(RobotModel(8), RobotDataModule(sample("robot"), cameras=[]))


def test_shrinking_by_a_whole_factor_averages():
    pictures = torch.arange(32.0).view(1, 1, 4, 8)
    assert shrink(pictures, 2).tolist() == [[[[5.5, 9.5], [21.5, 25.5]]]]
    assert shrink(pictures, 3).shape == (1, 1, 3, 3)
