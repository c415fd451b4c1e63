"""The command on a user's own Dataset and model, and on a mix."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import LightningModule

from tests.train.test_command import inspect
from train.command import main

TRAINER = {"accelerator": "cpu", "max_epochs": 1, "enable_progress_bar": False, "enable_model_summary": False}


class Visits(torch.utils.data.Dataset):
    def __init__(self, count: int = 60):
        self.patient = [f"patient {row // 3}" for row in range(count)]

    def __len__(self):
        return len(self.patient)

    def __getitem__(self, row):
        return torch.tensor([float(row)]), row % 2


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 2)

    def training_step(self, batch):
        x, y = batch
        return torch.nn.functional.cross_entropy(self.layer(x), y)

    def predict_step(self, batch):
        return {"x": batch[0][:, 0], "scores": self.layer(batch[0])}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def named(class_path, **init_args):
    return {"class_path": class_path, "init_args": init_args}


def predictions(name):
    return [json.loads(line) for line in Path(f"runs/{name}/version_1/predictions.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("count", [90, 2])
def test_a_dataset_and_a_plain_model_run_from_yaml(capsys, count):
    data = named("datamodules.DatasetDataModule", dataset=named(f"{__name__}.Visits"), groups="patient", as_dict=False)
    Path("run.yaml").write_text(yaml.dump({"model": named(f"{__name__}.Classifier"), "data": data, "trainer": TRAINER}))
    report = inspect(capsys, "--config", "run.yaml")
    assert sum(size["groups"] for size in report["splits"].values()) == 20
    by_class = inspect(capsys, "datamodules.DatasetDataModule", f"--dataset={__name__}.Visits", "--groups=patient")
    assert by_class["fingerprint"] == report["fingerprint"]

    main(["fit", "--config=run.yaml"])
    main(["predict", "--ckpt_path=last", f"--data.dataset.count={count}"])
    rows = predictions("dataset")
    assert [(row["index"], row["x"], len(row["scores"])) for row in rows] == [(row, row, 2) for row in range(count)]
    assert count == 2 or sum(row["split"] == "test" for row in rows) == report["splits"]["test"]["rows"]
    assert [row["index"] for row in rows if row["split"] == "new"] == list(range(60, count))


def test_a_model_that_lacks_the_stages_step_gets_a_message(fails):
    words = [f"--model={__name__}.Classifier", "--data=datamodules.Drop7DataModule", "--data.path=x"]
    assert fails("test", *words).startswith("error: No `test_step()`")


def test_a_mix_runs_from_yaml_with_a_reference_model(capsys, sample):
    Path("games").symlink_to(sample("drop7"))
    sizes = {"small": 32, "large": 64}
    members = {name: named("datamodules.Drop7DataModule", path="games", batch_size=n) for name, n in sizes.items()}
    data = named("datamodules.MixedDataModule", members=members, weights={"small": 1, "large": 3}, steps_per_epoch=4)
    model = named("train.drop7.Drop7Model", width=4, blocks=1)
    Path("mix.yaml").write_text(yaml.dump({"model": model, "data": data, "trainer": TRAINER}, sort_keys=False))
    assert list(inspect(capsys, "--config=mix.yaml")["members"]) == list(sizes)
    main(["inspect", "datamodules.MixedDataModule", "--config=mix.yaml", "--plot=batch.png"])
    assert "member large" in capsys.readouterr().out
    main(["cache", "build", "--config=mix.yaml", "--cache_dir=cache"])
    assert str(Path("cache").absolute()) in capsys.readouterr().out

    main(["fit", "--config=mix.yaml"])
    main(["predict", "--ckpt_path=last"])
    rows = predictions("mixed")
    assert [(row["source"], row["index"]) for row in rows] == [(x, n) for x in sizes for n in range(len(rows) // 2)]
    stored = torch.load("runs/mixed/version_0/checkpoints/last.ckpt")["datamodules_cli"]["config"]["data"]
    assert Path(stored["init_args"]["members"]["small"]["init_args"]["path"]).is_absolute()
