import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.core.numbers import write
from train.cli import run
from train.settings import gather_settings

CONFIG = """
model: {class_path: datamodules.testing.Probe}
data: {class_path: tests.core.numbers.Numbers, init_args: {path: rows.txt, batch_size: 8}}
trainer: {accelerator: cpu, max_epochs: 1, enable_progress_bar: false, enable_model_summary: false}
"""
FIRST = Path("runs/numbers/version_0/checkpoints/last.ckpt")


@pytest.fixture(autouse=True)
def _project(_empty_folder):
    write(Path("rows.txt"), range(20))
    Path("run.yaml").write_text(CONFIG)


def started_from(*words):
    file = run(list(words)).trainer.ckpt_path
    return file and Path(file).resolve().relative_to(Path.cwd().resolve())


def test_the_old_checkpoint_stays_whole_until_the_new_one_is_complete(monkeypatch):
    """A kill can come at any moment, so the old file may only go by a rename from its own folder."""
    trainer = run(["fit", "-c", "run.yaml"]).trainer
    old, renames, replace = FIRST.read_bytes(), [], os.replace

    def checked_replace(draft, file):
        assert FIRST.read_bytes() == old
        renames.append((Path(draft).parent, torch.load(draft, weights_only=True)["global_step"]))
        replace(draft, file)

    monkeypatch.setattr(os, "replace", checked_replace)
    trainer.save_checkpoint(FIRST)
    assert renames == [(FIRST.parent, trainer.global_step)]
    assert list(FIRST.parent.iterdir()) == [FIRST]


def test_last_is_the_newest_checkpoint_of_the_same_experiment():
    assert started_from("fit", "-c", "run.yaml", "--ckpt_path=last") is None  # so it can be set before the first run
    assert started_from("fit", "-c", "run.yaml", "--data.seed", "5", "--ckpt_path=last") is None
    second = Path(str(FIRST).replace("version_0", "version_1"))
    os.utime(FIRST, (0, 0))
    resumed = run(["fit", "-c", "run.yaml", "--data.seed=5", "--ckpt_path", "last", "--trainer.max_epochs=2"])
    assert (resumed.trainer.ckpt_path, len(resumed.model.seen["train"])) == (
        str(second),
        resumed.trainer.global_step / 2,
    )
    assert run(["test", "--ckpt_path=last"]).datamodule.seed == 5


def test_last_finds_a_run_whose_options_repeat_and_not_one_of_another_seed():
    words = ["-c", "run.yaml", "--data.seed=1", "--data.seed=2", "--seed_everything=1", "--ckpt_path=last"]
    run(["fit", *words])
    assert gather_settings("fit", words).arguments[-1] == f"--ckpt_path={FIRST}"
    assert not gather_settings("fit", [*words, "--seed_everything=2"]).from_checkpoint
    added = ["--data.path+=a", "--data.path+=b"]
    assert gather_settings("fit", added).choices == added


def test_last_finds_a_run_that_had_no_logger():
    run(["fit", "-c", "run.yaml"])
    os.utime(FIRST, (0, 0))
    assert started_from("test", "--ckpt_path=last", "--trainer.logger", "false") == FIRST
    run(["fit", "-c", "run.yaml", "--trainer.logger=false"])
    assert started_from("test", "--ckpt_path=last") == Path("runs/checkpoints/last.ckpt")


def test_a_path_that_looks_like_yaml_is_trained_on_and_comes_back():
    run(["fit", "-c", "run.yaml", f"--data.path={write(Path('ward: 3.txt'), range(20))}"])
    assert run(["test", "--ckpt_path=last"]).model.seen["test"]


def test_last_is_left_to_lightning_when_the_checkpoints_have_a_folder_of_their_own():
    saver = {"class_path": "ModelCheckpoint", "init_args": {"dirpath": "mine", "save_last": True}}
    words = ["-c", "run.yaml", f"--trainer.callbacks+={json.dumps(saver)}", "--ckpt_path=last"]
    run(["fit", "-c", "run.yaml"])
    assert started_from("fit", *words) is None
    assert started_from("test", *words) == Path("mine/last.ckpt")


@pytest.mark.parametrize("keyword", ["last", "hpc", "best"])
def test_untrained_weights_are_never_scored_in_place_of_a_missing_checkpoint(fails, keyword):
    message = fails("test", "-c", "run.yaml", f"--ckpt_path={keyword}")
    assert message.startswith("error: ")
    assert keyword in message


def test_hpc_is_the_highest_numbered_and_brings_its_settings():
    run(["fit", "-c", "run.yaml", f"--data.path={write(Path('🎲.txt'), range(20))}"])
    Path("elsewhere").mkdir()
    for number in (9, 10):
        shutil.copy(FIRST, f"elsewhere/hpc_ckpt_{number}.ckpt")
    found = started_from("test", "--ckpt_path=hpc", "--trainer.default_root_dir", "elsewhere")
    assert found == Path("elsewhere/hpc_ckpt_10.ckpt")


def test_a_sharded_folder_and_a_url_bring_their_settings():
    run(["fit", "-c", "run.yaml", "--trainer.strategy=auto"])
    assert run(["test", f"--ckpt_path={FIRST.absolute().as_uri()}"]).model.seen["test"]
    Path("sharded.ckpt").mkdir()
    assert gather_settings("test", ["-c", "run.yaml", "--ckpt_path=sharded.ckpt"]).arguments == [
        "test",
        "--config=run.yaml",
        "--ckpt_path=sharded.ckpt",
    ]
    shutil.copy(FIRST, "sharded.ckpt/meta.pt")
    _, config, checkpoint = gather_settings("test", ["--ckpt_path=sharded.ckpt"]).arguments
    inherited = json.loads(config.removeprefix("--config="))
    assert (inherited["trainer"]["strategy"], checkpoint) == ("auto", "--ckpt_path=sharded.ckpt")
    assert inherited["data"]["init_args"]["batch_size"] == 8
