"""Runs the Python and the `datamodules` commands in the manual, page by page, in an empty folder.

A block whose first line is a comment with a file's name is saved as that file.
"""

import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from datamodules.core.samples import SOURCES
from tests.conftest import ROOT
from tests.processes import run_together
from train.command import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
MODEL = "from datamodules.testing import Probe\n\nclass Model(Probe):\n    pass\n"


@pytest.fixture
def folder(tmp_path, monkeypatch, sample):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("data/readings").mkdir(parents=True)
    rows = (f"{row // 3},{60 + row},37,{row % 2}" for row in range(60))
    Path("data/readings/ward.csv").write_text("\n".join(["patient,pulse,temperature,ill", *rows]))
    Path("my_model.py").write_text(MODEL)
    for source in SOURCES:
        Path("data", source).symlink_to(sample(source))
    return tmp_path


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda x: x.name
)
def test_the_examples_run(page, folder, encoder_folder):
    names, text = {}, page.read_text("utf-8").replace("answerdotai/ModernBERT-base", str(encoder_folder))
    for language, code in BLOCK.findall(text):
        if language == "sh":
            for words in (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()):
                if words[:1] == ["datamodules"]:
                    main(words[1:])
        elif file := re.match(r"# (\w+\.(?:py|yaml))\n", code):
            Path(file[1]).write_text(code)
            if file[1].startswith("test_"):
                assert " passed" in run_together(["-m", "pytest", file[1]], cwd=folder)[0]
        elif language == "yaml":
            assert isinstance(yaml.safe_load(code), dict)
        else:
            exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists()
        assert not anchor or re.search(f"^#+ {anchor.replace('-', ' ')}$", file.read_text("utf-8"), re.I | re.M)
