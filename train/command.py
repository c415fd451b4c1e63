"""The `datamodules` command. Nothing heavy is imported until a subcommand needs it."""

import argparse
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from datamodules.core.errors import DataError, log
from datamodules.core.samples import SOURCES, write_sample
from datamodules_command.project import make_project_importable
from train.terminal import RUNS, STAGES, as_message, as_plain_lines, escape_record, show, with_values_joined

OTHER_OPTIONS = "Any other option goes to the DataModule, such as --fractions '[1, 0, 0]'."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(as_plain_lines(message))


def _add_data_arguments(parser: argparse.ArgumentParser) -> None:
    sources = f"{', '.join(SOURCES)}, or a DataModule's module.Class; not needed if --config names the class"
    parser.add_argument("source", metavar="SOURCE", nargs="?", help=sources)
    parser.add_argument("path", metavar="PATH", nargs="*", help="data, or given splits as '{train: A, test: B}'")
    parser.add_argument(
        "--config",
        action="append",
        default=[],
        help="a config to take the DataModule and its arguments from; later ones win",
    )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("datamodules", description=f"Inspect, sample and train on data: {', '.join(SOURCES)} or your own.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, purpose: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, epilog=epilog, allow_abbrev=False)

    demo = add("demo", f"write sample data under {RUNS}/, then fit and test a small model on it")
    demo.add_argument("source", nargs="?", choices=SOURCES, default="drop7")
    sample = add("sample", "write generated data in a source's own format; never overwrites")
    sample.add_argument("source", choices=SOURCES)
    sample.add_argument("folder", metavar="DIR")
    sample.add_argument("--scale", type=float, default=1.0, help="the amount of data (default: 1)")
    sample.add_argument("--seed", type=int, default=0)
    inspect = add("inspect", "validate data, and show its splits", OTHER_OPTIONS)
    _add_data_arguments(inspect)
    inspect.add_argument("--plot", metavar="FILE.png", help="draw one batch")
    inspect.add_argument("--json", action="store_true", help="print one JSON object")
    for stage, purpose in STAGES.items():
        add(stage, purpose)
    cache = add(
        "cache",
        "list or clear the caches, or build one ahead of a job",
        "SOURCE, PATH and --config are for build. Its other options go to the DataModule, such as --image_size 224.",
    )
    cache.add_argument("action", nargs="?", choices=("list", "clear", "build"), default="list")
    _add_data_arguments(cache)
    cache.add_argument("--cache_dir", "--cache-dir", type=Path, help="default: the platform's cache folder")
    return parser


def _list_or_clear(action: str, folder: Path | None) -> None:
    from datamodules.core.storage.cache import Cache, default_folder

    cache = Cache(folder or default_folder())
    if action == "clear":
        show(f"Freed {cache.clear() / 1e6:,.1f} MB in {cache.folder}")
        if in_use := sum(row["bytes"] for row in cache.summary() if row["in_use"]):
            show(f"Kept {in_use / 1e6:,.1f} MB that running programs are using.")
        return
    rows = cache.summary()
    for row in rows:
        show(f"{row['bytes'] / 1e6:>12,.1f} MB  {row['kind']:10}  {row['owner']}{' (in use)' * row['in_use']}")
    show(f"{sum(row['bytes'] for row in rows) / 1e6:>12,.1f} MB  in {cache.folder}")


def _demo(source: str, options: list[str]) -> None:
    from train.cli import run
    from train.shipped import DEMOS

    folder = RUNS / "samples" / source
    if not folder.exists():
        show(f"Writing generated data to {folder}")
        write_sample(source, folder)
    settings = [f"--config={source}", f"--data.path={folder}", "--trainer.devices=1", *DEMOS[source].split()]
    cli = run(["fit", *settings, *options])
    cli.trainer.test(cli.model, cli.datamodule)


def _parse(parser: argparse.ArgumentParser, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's own arguments, and the options that it passes on. Options may come before or after the rest."""
    words = sorted(with_values_joined(arguments), key=lambda word: word.startswith("--"))
    # argparse takes an unknown option that holds a space for a path. So it is first asked with every value as 0.
    blanked = [re.sub(r"(?s)^(--[^=]*=).*", r"\g<1>0", word) for word in words]
    unknown = set(parser.parse_known_args(blanked)[1])
    own = [word for word, blank in zip(words, blanked, strict=True) if blank not in unknown]
    return parser.parse_args(own), [word for word, blank in zip(words, blanked, strict=True) if blank in unknown]


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    make_project_importable()
    for logger in (log, logging.getLogger("lightning.pytorch.utilities.rank_zero")):
        logger.addFilter(escape_record)
    with as_message(DataError, OSError):
        if arguments and arguments[0] in STAGES:
            from train.cli import run

            run(arguments)
            return
        parser = _parser()
        args, options = _parse(parser, arguments)
        if args.command == "inspect":
            from train.inspection import inspect
            from train.request import DataRequest

            inspect(DataRequest(args.source, args.path, options, args.config), args.plot, args.json)
        elif args.command == "cache" and args.action == "build":
            from train.inspection import build_cache
            from train.request import DataRequest

            build_cache(DataRequest(args.source, args.path, options, args.config), args.cache_dir)
        elif args.command == "demo":
            _demo(args.source, options)
        elif options:
            parser.error(f"unrecognized arguments: {' '.join(options)}")
        elif args.command == "cache":
            if args.source or args.config:
                parser.error(f"cache {args.action} covers all the caches, and takes no SOURCE or --config")
            _list_or_clear(args.action, args.cache_dir)
        else:
            with as_message(ValueError):
                show(f"Wrote generated data to {write_sample(args.source, args.folder, args.scale, args.seed)}")


def script(source: str) -> None:
    """`python -m train.SOURCE`: the command, with that source's config ahead of the user's options."""
    arguments = sys.argv[1:]
    if arguments and arguments[0] in STAGES:
        arguments.insert(1, f"--config={source}")
    main(arguments)
