import json
import sys

import pytest

from train.command import main


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for variable in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # the command sets them; this has them removed again
        monkeypatch.setenv(variable, "0")


@pytest.fixture
def options(arguments):
    """`options(source)` are the command-line form of `arguments(source)`."""
    return lambda source: [
        f"--data.{k}={x if isinstance(x, str) else json.dumps(x)}" for k, x in arguments(source).items()
    ]


@pytest.fixture
def fails(capsys):
    """`fails(...)` runs the command, which must stop with a message, and returns that."""

    def run(*words):
        with pytest.raises(SystemExit) as caught:
            main(list(map(str, words)))
        assert caught.value.code
        return f"{caught.value.code}{''.join(capsys.readouterr())}"

    return run
