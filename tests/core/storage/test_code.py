import collections
import os
import re
import sys
import threading
import types
from functools import partial

import numpy as np
import pytest
import torch

from datamodules import DataModule, Source
from datamodules.core.storage.cache import Cache
from datamodules.core.storage.code import code_digest

PARSER = """
import functools
import numpy as np
import helpers

SCALE = 1
OPTIONS = {"shift": 0}
CALLS = []
COUNT = [0]
total = 0

class Units:
    factor = 1

    @staticmethod
    def convert(x):
        return x * Units.factor

@functools.cache
def offset():
    return 0

def parse(power, sign=1):
    global total
    CALLS.append(1)
    COUNT[0] += 1
    total += 1
    yield {"x": np.array([sign * Units.convert(2 * SCALE) ** power + OPTIONS["shift"] + offset() + helpers.more()])}

def make(power=1):
    return lambda: parse(power)
"""


@pytest.fixture
def load(monkeypatch):
    """Defines a module that has no file, as a notebook does."""

    def load(source, name="parser"):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        exec(source, vars(module))
        return module

    load("def more(): return 0", "helpers")
    return load


def value(folder, build, **options):
    return Cache(folder, **options).arrays("test", [], build, settings="given")["x"].item()


def test_unchanged_code_is_not_run_again_even_if_it_counts_its_calls(tmp_path, load):
    first, second = load(PARSER), load(PARSER)
    assert [value(tmp_path, module.make()) for module in (first, first, second)] == [2, 2, 2]
    assert (first.CALLS, second.CALLS) == ([1], [])
    value(tmp_path, second.make(), code="another DataModule")
    assert second.CALLS == [1]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("2 * SCALE", "3 * SCALE", 3),
        ("SCALE = 1", "SCALE = 5", 10),
        ('"shift": 0', '"shift": 1', 3),
        ("factor = 1", "factor = 2", 4),
        ("x * Units", "x + Units", 3),
        ("return 0", "return 7", 9),
        ("sign=1", "sign=-1", -2),
        ("power=1", "power=3", 8),
    ],
)
def test_any_edit_that_the_parser_can_see_rebuilds(tmp_path, load, old, new, expected):
    assert value(tmp_path, load(PARSER).make()) == 2
    assert value(tmp_path, load(PARSER.replace(old, new)).make()) == expected


def test_an_edit_in_a_module_that_the_parser_calls_rebuilds(tmp_path, load):
    assert value(tmp_path, load(PARSER).make()) == 2
    load("def more(): return 1", "helpers")
    assert value(tmp_path, load(PARSER).make()) == 3


def test_an_edit_in_a_module_that_is_imported_later_changes_the_digest(tmp_path, load, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    module, digests = load("def parse():\n import later"), set()
    for source in ("x = 1", "x = 22"):
        (tmp_path / "later.py").write_text(source)
        digests.add(code_digest(module.parse))
    assert len(digests) == 2


@pytest.mark.parametrize("statement", ["from . import later", "from .later import x", "import own.later as y"])
@pytest.mark.parametrize("edited", ["later.py", "deep/further.py"])
def test_later_imports_are_followed_through_a_package_and_not_run(tmp_path, load, monkeypatch, statement, edited):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own/deep").mkdir(parents=True)
    for name, source in {"__init__": "1 / 0", "later": "from .deep.further import x", "deep/further": "x = 1"}.items():
        (tmp_path / f"own/{name}.py").write_text(source)
    parse = load(f"__package__ = 'own'\ndef parse():\n {statement}").parse
    before = code_digest(parse)
    assert code_digest(parse) == before
    with (tmp_path / "own" / edited).open("a") as stream:
        stream.write("\nx = 2")
    assert code_digest(parse) != before


def test_a_package_that_is_installed_again_changes_the_digest(tmp_path, load):
    (file := tmp_path / "site-packages/mine.py").parent.mkdir()
    file.write_text(source := "def parse(): pass")
    module = load(source, "mine")
    module.__file__ = str(file)
    before = code_digest(module.parse)
    os.utime(file, (1, 1))
    assert code_digest(module.parse) != before


@pytest.mark.parametrize("reading", ["os.environ.get('UNIT', 1)", "os.getenv(NAME, 1)", "environ.get(NAME, 1)"])
def test_the_environment_variables_that_the_parser_names_are_in_the_key(tmp_path, load, monkeypatch, reading):
    start = "import os, numpy\nfrom os import environ\nNAME = 'UNIT'\n"
    parse = load(start + f"def parse(): yield {{'x': numpy.array([int({reading})])}}").parse
    assert value(tmp_path, parse) == 1
    monkeypatch.setenv("UNIT", "7")
    assert value(tmp_path, parse) == 7
    before = code_digest(parse)
    monkeypatch.setenv("UNRELATED", "1")
    assert code_digest(parse) == before


class Scaled(Source):
    def __init__(self, module, inputs):
        self.groups = module.cache.arrays("scaled", [inputs[0].path], module.parse, settings="given")["x"]


class ScaledDataModule(DataModule):
    parses = 0

    def __init__(self, path, scale=1, **common):
        super().__init__(path, **common)
        self.scale = scale

    def parse(self):
        ScaledDataModule.parses += 1
        yield {"x": self.scale * np.arange(1, 4)}

    def open(self, inputs):
        return Scaled(self, inputs)


def test_a_datamodules_own_arguments_are_in_the_key_and_the_common_ones_are_not(tmp_path):
    (tmp_path / "a.csv").touch()
    choices = [{}, {"scale": 2}, {"batch_size": 5, "seed": 1}, {"scale": 2, "cache_limit": "1GB"}]
    common = {"cache_dir": tmp_path / "cache", "fractions": (1, 0, 0)}
    modules = [ScaledDataModule(tmp_path / "a.csv", **common, **options) for options in choices]
    assert [module.groups("train").tolist() for module in modules] == [[1, 2, 3], [2, 4, 6]] * 2
    assert ScaledDataModule.parses == 2


class SeededDataModule(ScaledDataModule):
    def parse(self):
        yield {"x": self.seed + np.arange(3)}


def test_a_common_argument_that_the_parser_reads_is_in_the_key(tmp_path):
    (tmp_path / "a.csv").touch()
    common = {"cache_dir": tmp_path / "cache", "fractions": (1, 0, 0)}
    modules = [SeededDataModule(tmp_path / "a.csv", seed=seed, **common) for seed in (0, 5)]
    assert [module.groups("train").tolist() for module in modules] == [[0, 1, 2], [5, 6, 7]]


class Options:
    def __init__(self, value):
        self.value, self.itself, self.lock = value, {self}, threading.Lock()

    def parse(self):
        return self.value


def middle(value):
    array = np.zeros(5000)
    array[2500] = value
    return array


@pytest.mark.parametrize(
    "make",
    [
        middle,
        Options,
        lambda x: Options(x).parse,
        lambda x: torch.from_numpy(middle(x)).bfloat16(),
        lambda x: partial(max, x),
        lambda x: re.compile(str(x)),
        lambda x: {frozenset({x}), "a"},
        lambda x: {(1, 2): [x]},
        lambda x: [np.sin, np.cos][x],
        lambda x: [min, max][x],
        np.random.default_rng,
        range,
        lambda x: collections.defaultdict([int, float][x]),
        lambda x: collections.OrderedDict(a=x),
        lambda x: collections.namedtuple("Unit", ["metres", "feet"][x])(1),
        lambda x: types.MappingProxyType({"a": x}),
    ],
)
def test_equal_values_have_one_digest_and_others_another(make):
    assert code_digest(make(0)) == code_digest(make(0)) != code_digest(make(1))
