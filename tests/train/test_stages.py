import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

import datamodules
from datamodules.core.samples import SOURCES
from datamodules.ugc.sample import write_split
from tests.decisions.helpers import ROW, write_rows
from tests.processes import run_together
from train.cli import run
from train.command import main, script

SMALL = {"drop7": ["--model.width=4", "--model.blocks=1", "--data.batch_size=64"], "libero": ["--model.width=8"]}
QUIET = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false", "--trainer.accelerator=cpu"]
SHORT = [*QUIET, "--trainer.max_epochs=1", "--trainer.limit_train_batches=2"]


def last(source, version=0):
    return f"--ckpt_path=runs/{source}/version_{version}/checkpoints/last.ckpt"


def metrics(source, version):
    with Path(f"runs/{source}/version_{version}/metrics.csv").open() as file:
        return {key: float(value) for key, value in list(csv.DictReader(file))[-1].items() if value}


def fit(source, options, *more):
    main(["fit", "--config", f"configs/{source}.yaml", *options(source), *SMALL.get(source, []), *SHORT, *more])


@pytest.mark.parametrize("source", SOURCES)
def test_every_config_runs_through_all_four_stages_with_no_setting_retyped(source, options):
    fit(source, options)
    for stage in ("validate", "test", "predict"):
        main([stage, last(source), *QUIET])
    trained, validated = metrics(source, 0), metrics(source, 1)
    assert validated["val_loss"] == pytest.approx(trained["val_loss"], rel=1e-5)
    assert metrics(source, 2)["test_loss"] > 0
    rows = [json.loads(line) for line in Path(f"runs/{source}/version_3/predictions.jsonl").read_text().splitlines()]
    module = getattr(datamodules, SOURCES[source]).load_from_checkpoint(last(source).partition("=")[2])
    assert [row["index"] for row in rows] == module.indices("predict").tolist()
    assert [row["index"] for row in rows if row["split"] == "test"] == module.indices("test").tolist()
    assert len(rows[0]) > 3


RANKS = """
import json, sys
from train.command import main
for words in json.loads(sys.argv[1]):
    main(words)
"""


def test_metrics_and_predictions_on_three_ranks_equal_those_on_one_even_with_fewer_rows(options, arguments, tmp_path):
    shutil.copytree(arguments("ugc")["path"], "ugc")
    write_split(tmp_path / "tiny", "A_test", 2, np.random.default_rng(0))
    shutil.copytree("tiny", "ugc", dirs_exist_ok=True)
    write_rows(Path("one.jsonl"), [ROW])
    few = {
        "decisions": ["--data.path={test: one.jsonl}"],
        "multiview": ["--data.num_frames=13"],
        "ugc": ["--data.path=ugc"],
    }
    commands = []
    for source in SOURCES:
        fit(source, options)
        for stage in ("test", "predict"):
            words = [stage, last(source), *QUIET, *few.get(source, [])]
            main(words)
            commands.append([*words, "--trainer.devices=3", "--trainer.strategy=ddp"])
    Path("ranks.py").write_text(RANKS)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=3",
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
    ]
    run_together(
        [*torchrun, f"--master-port={find_free_network_port()}", "ranks.py", json.dumps(commands)], cwd=tmp_path
    )
    for source in SOURCES:
        assert metrics(source, 3) == pytest.approx(metrics(source, 1), rel=1e-3, abs=1e-5)
        one, three = (Path(f"runs/{source}/version_{n}/predictions.jsonl").read_text().splitlines() for n in (2, 4))
        assert [json.loads(line)["index"] for line in three] == [json.loads(line)["index"] for line in one]


def test_a_resumed_command_ends_with_the_weights_of_an_unbroken_one(options):
    every_step = {"filename": "{step}", "every_n_train_steps": 1, "save_top_k": -1}
    saver = f"--trainer.callbacks+={json.dumps({'class_path': 'ModelCheckpoint', 'init_args': every_step})}"
    fit("drop7", options, "--trainer.max_epochs=2", saver)
    main(["fit", "--ckpt_path=runs/drop7/version_0/checkpoints/step=1.ckpt"])
    unbroken, resumed = (torch.load(f"runs/drop7/version_{n}/checkpoints/step=4.ckpt")["state_dict"] for n in (0, 1))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_options_beat_a_new_config_which_beats_the_checkpoint(options):
    fit("libero", options)
    Path("other.yaml").write_text("data: {init_args: {batch_size: 3, seed: 4}}")
    data = run(
        ["test", "-c", "configs/libero.yaml", "-c", "other.yaml", last("libero"), "--data.seed=5", *QUIET]
    ).datamodule
    assert (data.options.size, data.batch_size, data.seed) == ((24, 24), 3, 5)


@pytest.mark.parametrize("option", ["--trainer.val_check_interval=1000", "--model.lr=-1", "--model.width=8"])
def test_an_option_that_fails_late_gets_a_message_too(options, fails, option):
    fit("drop7", options)
    assert fails("fit", last("drop7"), "--trainer.max_epochs=2", option).startswith("error: ")


def test_a_script_needs_no_config(options, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["drop7.py", "fit", *options("drop7"), *SMALL["drop7"], *SHORT])
    script("drop7")
    assert Path(last("drop7").partition("=")[2]).exists()


def test_fusion_beats_text_alone_and_fine_tuning_starts_from_the_first_run():
    main(["sample", "ugc", "data", "--scale=0.6"])
    settings = ["fit", "--config=ugc", "--data.path=data", *QUIET, "--trainer.max_epochs=4"]
    main([*settings, "--model.text_only=true"])
    main([*settings, "--data.train_splits=[B_train]"])
    tuned = run(["fit", last("ugc", 1), "--data.train_splits=[A_train]", "--trainer.max_epochs=8", "--model.lr=2e-3"])
    assert tuned.trainer.lr_scheduler_configs[0].scheduler.base_lrs == [2e-3]
    assert tuned.trainer.global_step == 4 * 3 + 4 * 7
    assert metrics("ugc", 2)["val_auroc"] > metrics("ugc", 0)["val_auroc"] + 0.08


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fit", "--config=drop7", "--data.path=absent"], "absent: no such file"),
        (["fit", "--config=drop7", "--data.path=x", "--data.fractions=[1, 1, 1]"], "fractions must be"),
        (["fit", "--config=drop7", "--data.path=x", "--data.colour=red"], "colour"),
        (["fit", "--model=train.robot.RobotModel"], "the run has none"),
        (["fit", "--config=absent.yaml"], "absent.yaml: is missing"),
        (["test", "--ckpt_path=last"], "last: no such checkpoint lies under runs"),
        (["test", "--ckpt_path=absent.ckpt"], "absent.ckpt: is missing"),
        (["test", f"--ckpt_path={__file__}"], "cannot be read as a checkpoint"),
        (["test", f"--ckpt_path={Path(__file__).parents[1] / 'stored/checkpoint-v1.ckpt'}"], "Pass --config"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(fails, words, message):
    assert message in fails(*words)
