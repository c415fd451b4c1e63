import sys

import pytest

from train.cli import run

CONFIG = """
data:
  init_args:
    transform:
      class_path: transforms.Compose
      init_args:
        transforms:
          - class_path: transforms.RandomResizedCrop
            init_args: {size: [20, 24], scale: [0.6, 0.9]}
          - class_path: transforms.ColorJitter
            init_args: {brightness: 0.2, contrast: [0.9, 1.3], hue: 0.05}
trainer: {max_steps: 2, limit_val_batches: 1, accelerator: cpu, devices: 1, enable_progress_bar: false}
"""


@pytest.mark.parametrize(
    ("source", "options"), [("multiview", ["--data.num_frames=5"]), ("libero", ["--data.image_size=32"]), ("robot", [])]
)
def test_hooks_from_a_config_come_back_from_the_checkpoint(source, options, sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["datamodules"])
    (tmp_path / "augment.yaml").write_text(CONFIG)
    fitted = run(["fit", f"--config={source}", "--config=augment.yaml", f"--data.path={sample(source)}", *options])
    (tmp_path / "augment.yaml").unlink()
    checkpoint = fitted.trainer.checkpoint_callback.best_model_path
    tested = run(["test", f"--ckpt_path={checkpoint}", "--trainer.limit_test_batches=1", "--trainer.accelerator=cpu"])

    assert repr(tested.datamodule.transform) == repr(fitted.datamodule.transform)
    assert "contrast=(0.9, 1.3)" in repr(tested.datamodule.transform)
    batch = next(iter(tested.datamodule.test_dataloader()))
    assert {tuple(value.shape[-2:]) for key, value in batch.items() if key == "rgb" or "images" in key} == {(20, 24)}
