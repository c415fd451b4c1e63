import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from datamodules import DecisionsDataModule
from datamodules.core.errors import log
from datamodules.core.samples import SOURCES
from tests.conftest import ROOT
from tests.core.numbers import NumbersSource, write
from tests.decisions.helpers import ROW, make_tokenizer, write_rows
from train.command import main
from train.request import DataRequest


def inspect(capsys, *words):
    capsys.readouterr()
    main(["inspect", *map(str, words), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("source", SOURCES)
def test_inspect_summarises_and_draws_each_sample(source, options, capsys):
    path, *rest = options(source)
    report = inspect(capsys, source, path.partition("=")[2], *rest, "--plot=batch.png")
    assert (report["ok"], set(report["shared_groups"].values())) == (True, {0})
    assert all(size["rows"] >= size["groups"] > 0 for size in report["splits"].values())
    assert len(Image.open("batch.png").getcolors(1 << 20)) > 50
    main(["inspect", source, *options(source)])
    assert report["fingerprint"] in capsys.readouterr().out


def test_inspect_takes_a_config_given_splits_and_options(sample, capsys):
    path = sample("drop7")
    plain = inspect(capsys, "drop7", "--split_method", "permutation", path)
    configured = inspect(capsys, "drop7", path, "--config=configs/drop7.yaml")
    assert inspect(capsys, path, "--config", "drop7")["splits"] == configured["splits"]  # the config names the class
    assert configured["splits"]["train"]["rows"] < plain["splits"]["train"]["rows"]  # it leaves out explored rows
    assert (
        configured["fingerprint"]
        == plain["fingerprint"]
        != inspect(capsys, "drop7", path, "--split_seed", 1)["fingerprint"]
    )
    assert inspect(capsys, "drop7", f"{{test: {path}}}")["splits"]["test"]["groups"] == plain["facts"]["games"] == 12


def test_inspect_joins_configs_as_fit_does(sample):
    Path("more").mkdir()
    Path("more/section.yaml").write_text(f"init_args.path: {sample('drop7')}")
    Path("more/outer.yaml").write_text("data: section.yaml")
    Path("small.yaml").write_text("data: {init_args: {batch_size: 7}}")
    Path("trainer.yaml").write_text("trainer: {max_epochs: 1}")
    data = DataRequest(None, [], [], ["drop7", "more/outer.yaml", "small.yaml", "trainer.yaml"]).build()
    assert (data.batch_size, data.drop_last, data.hparams["path"]) == (7, True, str(sample("drop7")))


def test_inspect_applies_every_config(sample, capsys):
    Path("whole.yaml").write_text("data: {init_args: {fractions: [1, 0, 0]}}")
    assert inspect(capsys, sample("drop7"), "--config=drop7", "--config=whole.yaml")["splits"]["train"]["groups"] == 12


@pytest.mark.parametrize("command", ["fit", "inspect"])
@pytest.mark.parametrize(("text", "cause"), [("data: [", "line 1"), ("- data", "is not a config")])
def test_a_bad_config_is_named(fails, command, text, cause):
    Path("bad.yaml").write_text(text)
    message = fails(command, "--config=drop7", "--config=bad.yaml")
    assert message.startswith("error: bad.yaml: ")
    assert cause in message
    assert "\\n" not in message


def test_a_bad_option_gets_its_cause_without_the_parsers_details(fails):
    Path("empty.yaml").write_text("# nothing yet")
    message = fails("fit", "--config=drop7", "--config=empty.yaml", "--data.path=x", "--data.batch_size=0")
    assert message.splitlines()[0] == "error: batch_size must be a whole number of at least 1, not 0."
    assert fails("fit", "--config=drop7").endswith("the following arguments are required: path\n")


def test_a_hook_that_does_not_suit_the_plotted_batch_gets_a_message(sample, fails):
    words = ["inspect", "drop7", sample("drop7"), "--transform=transforms.ColorJitter", "--plot=batch.png"]
    assert fails(*words).startswith("error: The batch holds no picture")


def test_inspect_shows_data_that_is_too_small_to_split_and_says_so(sample, capsys):
    report = inspect(capsys, "multiview", sample("multiview") / "scene_0")
    assert (report["ok"], report["facts"]["scenes"]) == (True, 1)
    assert "fractions=(1, 0, 0)" in report["notes"][0]


def test_an_option_may_hold_spaces(sample, capsys):
    report = inspect(capsys, "--fractions", "[1, 0, 0]", "--config", "drop7", f"{{train: {sample('drop7')}}}")
    assert report["splits"]["train"]["groups"] == 12


def test_a_question_with_a_colon_stays_text(encoder_folder):
    write_rows(Path("rows.jsonl"), [{"state": "a", "options": ["a", "b"]}])
    data = ["--data.path=rows.jsonl", f"--data.tokenizer={encoder_folder}", "--data.question", "Mood: a or b?"]
    main(["predict", "--config=decisions", *data])
    (file,) = Path().rglob("predictions.jsonl")
    assert json.loads(file.read_text())["question"] == "Mood: a or b?"


def test_inspect_takes_a_name_that_is_not_valid_yaml(sample, capsys):
    Path("games: \U0001f3b2").symlink_to(sample("drop7"))
    assert inspect(capsys, "drop7", "games: \U0001f3b2")["ok"]


def test_inspect_lists_every_problem_up_to_a_cap(encoder_folder, fails):
    write_rows(Path("rows.jsonl"), [ROW, "[bold]", ROW | {"target": 9}])
    words = ["inspect", "decisions", "rows.jsonl", f"--tokenizer={encoder_folder}"]
    assert all(part in fails(*words) for part in ("2 problem(s)", "line 2", "line 3"))
    write_rows(Path("rows.jsonl"), ["{"] * 99)
    assert len(json.loads(fails(*words, "--json")[1:])["problems"]) == 20


def test_inspect_refuses_bad_options_with_a_message(fails):
    assert "SOURCE must be" in fails("inspect", "chess", "x")
    assert "batch_size must be" in fails("inspect", "drop7", "x", "--batch_size=0")
    assert "--colour" in fails("inspect", "drop7", "x", "--colour=red")
    assert "Name a SOURCE" in fails("inspect")
    assert "takes no SOURCE" in fails("cache", "clear", "drop7")


def test_users_text_stays_text_in_a_plot():
    module = DecisionsDataModule(
        {"test": write_rows(Path("rows.jsonl"), [ROW | {"state": r"$\bad{$"}])}, make_tokenizer(), 300
    )
    figure = module.plot(next(iter(module.test_dataloader())))
    figure.savefig("plot.png")
    assert figure.axes[0].get_title("left").count("$") == 2


def test_sample_never_overwrites(fails):
    main(["sample", "drop7", "data", "--scale=0.01"])
    before = Path("data/games.states").read_bytes()
    assert "exists" in fails("sample", "drop7", "data", "--scale=0.01", "--seed=1")
    assert Path("data/games.states").read_bytes() == before


def test_cache_builds_lists_and_clears(sample, capsys):
    main(["cache", "build", "libero", str(sample("libero")), "--image_size", "8", "--cache_dir=cache"])
    assert "Done" in capsys.readouterr().out
    for action, listed in (("list", True), ("clear", False), ("list", False)):
        main(["cache", action, "--cache_dir=cache"])
        assert (str(sample("libero")) in capsys.readouterr().out) == listed


def test_cache_build_asks_the_source_to_fill_it_even_if_the_data_is_too_small_to_split(monkeypatch):
    filled = []
    monkeypatch.setattr(NumbersSource, "fill_cache", lambda source: filled.append(len(source.groups)))
    main(["cache", "build", "tests.core.numbers.Numbers", str(write(Path("rows.txt"), [1, 1]))])
    assert filled == [2]


def test_escape_codes_in_names_stay_text(sample, capsys, caplog, fails):
    folder = shutil.copytree(sample("libero"), "\x1b[2Jdata")
    main(["cache", "build", "libero", folder, "--image_size=8", "--cache_dir=\x1b[31mcache"])
    main(["cache", "list", "--cache_dir=\x1b[31mcache"])
    main(["sample", "drop7", "\x1b[2Jnew", "--scale=0.01"])
    main(["inspect", "tests.core.numbers.Numbers", str(write(Path("\x1b[2J.txt"), [1]))])
    log.warning("%s", "\x1b[2J")
    outputs = [*capsys.readouterr().out.splitlines(), caplog.messages[-1]]
    outputs += [fails("sample", "drop7", "\x1b[2Jnew", "--scale=0.01"), fails("inspect", "drop7", "\x1b[2Jabsent")]
    outputs += [
        fails("fit", "--config=drop7", "--data.path=x", "--data.batch_size=\x1b[2J"),
        fails("cache", "--\x1b[2J"),
    ]
    assert not any("\x1b" in output for output in outputs)
    assert sum("\\x1b[" in output for output in outputs) >= 10


@pytest.mark.parametrize("name", ["Drop7DataModule", "DatasetDataModule"])
def test_help_describes_the_common_arguments(name, capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--data.help", f"datamodules.{name}"])
    described = " ".join(capsys.readouterr().out.split())
    assert re.search(r"--data\.split_seed SPLIT_SEED [A-Z]\w+ .{0,200}[Dd]efault", described)


@pytest.mark.parametrize("source", SOURCES)
def test_demo_fits_and_tests(source, sample, encoder_folder, capsys):
    Path("runs/samples").mkdir(parents=True)
    if source != "decisions":
        Path(f"runs/samples/{source}").symlink_to(sample(source))
    local = [f"--data.tokenizer={encoder_folder}"] * (source == "decisions")
    main(["demo", source, "--trainer.max_steps=1", "--trainer.accelerator=cpu", *local])
    assert "test_loss" in capsys.readouterr().out


IMPORTS = """
import sys
from train.command import _parser
_parser().format_help()
assert "torch" not in sys.modules
import transforms
assert not {"lightning", "datamodules.core.lightning.module"} & set(sys.modules)
import datamodules.drop7.source, datamodules.ugc.source
assert not {"lightning", "transformers", "cv2", "h5py", "matplotlib"} & set(sys.modules)
from datamodules import DecisionsDataModule, Drop7DataModule, UGCDataModule
assert not {"cv2", "h5py"} & set(sys.modules)
"""


def test_nothing_is_imported_before_it_is_needed():
    subprocess.run([sys.executable, "-c", IMPORTS], cwd=ROOT, check=True)
