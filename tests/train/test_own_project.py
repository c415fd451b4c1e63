"""The library and the command, in a project that has modules called `train` and `transforms`."""

import json
import os
import subprocess
import sys
from pathlib import Path

from datamodules.core.samples import SOURCES
from tests.conftest import ROOT

FILES = {
    "transforms.py": "class Compose:\n    owner = 'project'\n",
    "train.py": "open('train_ran', 'w')\nRATE = 0.5\ncli = 'theirs'\n",
    "my_model.py": """
import transforms
from train import RATE, cli
from datamodules.testing import Probe

class Model(Probe):
    def on_train_start(self):
        print("imported", transforms.Compose.owner, RATE, cli)
""",
}
SCRIPT = """
import json, os, sys
import datamodules
from datamodules.core.samples import SOURCES

arguments = json.loads(sys.argv[1])
for source, name in SOURCES.items():
    data = getattr(datamodules, name)(**arguments[source], batch_size=1)
    data.plot(next(iter(data.val_dataloader())))
assert not {"train", "transforms"} & set(sys.modules)

from datamodules_command.launch import main

short = ["--trainer.max_steps=1", "--trainer.accelerator=cpu", "--trainer.limit_val_batches=0"]
small = [f"--data.path={arguments['drop7']['path']}", "--data.batch_size=8", "--model.width=4"]
main(["fit", "--config=drop7", *small, *short])
assert not os.path.exists("train_ran"), "The project's training script was run unasked"
data = {"class_path": "datamodules.MultiViewDataModule", "init_args": arguments["multiview"]}
data["init_args"]["transform"] = {"class_path": "transforms.ColorJitter"}
main(["fit", "--model=my_model.Model", f"--data={json.dumps(data)}", *short])
"""
PACKAGES = """
from datamodules_command.project import make_project_importable
from train.command import main
make_project_importable()
from train.net import WIDTH
from train.terminal import STAGES
from transforms.keyed import owner
import train, pickle
assert (WIDTH, owner, train.Net.__module__) == (3, "project", "train.net")
assert type(pickle.loads(pickle.dumps(train.Net()))) is train.Net
"""


def run_in_project(files, script, *arguments, path):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-c", script, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_every_source_plots_and_the_command_fits_with_the_project_first_on_the_path(arguments):
    settings = json.dumps({source: arguments(source) for source in SOURCES})
    assert "imported project 0.5 theirs" in run_in_project(FILES, SCRIPT, settings, path=[".", str(ROOT)])


def test_packages_of_those_names_work_too_when_ours_were_imported_first():
    files = {
        "train/__init__.py": "WIDTH = 3\nfrom .net import Net\n",
        "train/net.py": "from train import WIDTH\nclass Net: pass\n",
        "transforms/keyed.py": "owner = 'project'\n",
    }
    run_in_project(files, PACKAGES, path=[str(ROOT)])
