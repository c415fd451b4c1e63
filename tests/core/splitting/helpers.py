"""Splits of sources that are nothing but their declarations."""

from pathlib import Path

from datamodules.core.source import Source
from datamodules.core.splitting.result import split_source
from datamodules.core.splitting.rules import SplitRules
from datamodules.core.storage.paths import Input

RULES = {"fractions": (0.8, 0.1, 0.1), "seed": 0x5911_7000, "folds": None, "fold": None, "on_overlap": "error"}


def split(groups, given=(None,), remembered=None, split_file=None, labels=None, allow_empty=False, **more):
    """`more` holds rules and the source's attributes. `given` has the split of each input."""
    rules = RULES | {name: more.pop(name) for name in (*RULES, "method") if name in more}
    source = Source()
    vars(source).update(more, groups=groups)
    inputs = [Input(Path(f"input_{number}"), name) for number, name in enumerate(given)]
    return split_source(source, inputs, SplitRules(**rules), remembered, split_file, labels, allow_empty)


def side_of(result):
    return {key: name for name in ("train", "val", "test") for key in result.groups(name).tolist()}


def groups_of(result):
    return [result.groups(name).tolist() for name in ("train", "val", "test")]
