"""`datamodules inspect`."""

import json
import pkgutil
import sys
from typing import Any

import yaml
from jsonargparse import ArgumentParser

import datamodules
from datamodules import DataError, DataModule
from datamodules.core.errors import MAX_PROBLEMS
from datamodules.core.samples import SOURCES
from datamodules.core.splitting.report import as_text
from datamodules.core.splitting.rules import TooFewGroups
from train.command import as_message
from train.shipped import data_arguments


def _class_of(source: str) -> type[DataModule]:
    try:
        found = getattr(datamodules, SOURCES[source]) if source in SOURCES else pkgutil.resolve_name(source)
    except (ImportError, AttributeError, ValueError) as error:
        found = error
    if not (isinstance(found, type) and issubclass(found, DataModule)):
        raise ValueError(
            f"SOURCE must be {', '.join(SOURCES)} or a DataModule's module.Class, not {source!r} ({found})."
        )
    return found


def _module(source: str, paths: list[str], options: list[str], config: str | None) -> DataModule:
    kind = _class_of(source)
    given: dict[str, Any] = data_arguments(config) if config else {}
    if source == "decisions":
        given.setdefault("tokenizer", data_arguments(source)["tokenizer"])
    if paths:
        with as_message(yaml.YAMLError):
            given["path"] = (
                paths if len(paths) > 1 else yaml.safe_load(paths[0]) if paths[0].startswith("{") else paths[0]
            )
    parser = ArgumentParser(prog="datamodules inspect", usage="%(prog)s SOURCE PATH [the DataModule's options]")
    parser.add_class_arguments(kind, fail_untyped=False)
    flags = [option.replace("--data.init_args.", "--").replace("--data.", "--") for option in options]
    parser.add_argument("--config", action="config")
    settings = parser.instantiate(parser.parse_args([f"--config={json.dumps(given)}", *flags]))
    return kind(**{key: value for key, value in vars(settings).items() if key != "config"})


def _plot(module: DataModule, summary: dict[str, Any], file: str) -> None:
    split = next(split for split, size in summary["splits"].items() if size["rows"])
    batch = next(iter(getattr(module, f"{split}_dataloader")()))
    with as_message(ValueError, NotImplementedError):
        module.plot(batch).savefig(file)


def inspect(
    source: str, paths: list[str], options: list[str], config: str | None, plot: str | None, as_json: bool
) -> None:
    """Prints the summary and the problems. Exits with 1 if there are problems."""
    with as_message(ValueError):
        module = _module(source, paths, options, config)
    summary: dict[str, Any] = {}
    problems, notes = [], []
    try:
        try:
            summary = module.summary()
        except TooFewGroups as error:  # one scene or one demo is still worth a look
            notes = [f"{error} Here all of it is shown as train."]
            unsplit = ["--fractions=[1, 0, 0]", "--folds=null", "--fold=null", "--split_file=null"]
            module = _module(source, paths, [*options, *unsplit], config)
            summary = module.summary()
        module.source.scan()
        if plot:
            _plot(module, summary, plot)
    except DataError as error:
        problems = error.problems
    if as_json:
        print(
            json.dumps(
                {"source": source, "ok": not problems, "problems": problems, "notes": notes, **summary}, indent=1
            )
        )
    else:
        count = f"The first {MAX_PROBLEMS}" if len(problems) >= MAX_PROBLEMS else len(problems)
        verdict = (
            [f"{count} problem(s):", *(f"  {problem}" for problem in problems)] if problems else ["No problems found."]
        )
        print(*([as_text(summary), ""] if summary else []), *(f"Note: {note}" for note in notes), *verdict, sep="\n")
    if problems:
        sys.exit(1)
