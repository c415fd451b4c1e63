"""The `datamodules` command. Nothing heavy is imported until a subcommand needs it."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from datamodules.core.errors import DataError
from datamodules.core.samples import SOURCES, write_sample

RUNS = Path("runs")
STAGES = {
    "fit": "train a model: fit --config configs/drop7.yaml --data.path PATH",
    "validate": "score a checkpoint on the validation split: validate --ckpt_path FILE",
    "test": "score a checkpoint on the test split: test --ckpt_path FILE",
    "predict": "write a checkpoint's predictions as JSONL: predict --ckpt_path FILE",
}


@contextmanager
def as_message(*errors: type[Exception]) -> Iterator[None]:
    """Ends the program with the message of an error that is the user's to mend, and no traceback."""
    try:
        yield
    except errors as error:
        sys.exit(f"error: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("datamodules", description="Inspect, sample and train on five kinds of data.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)

    demo = add("demo", f"write sample data under {RUNS}/, then fit and test a small model on it")
    demo.add_argument("source", nargs="?", choices=SOURCES, default="drop7")
    sample = add("sample", "write generated data in a source's own format; never overwrites")
    sample.add_argument("source", choices=SOURCES)
    sample.add_argument("folder", metavar="DIR")
    sample.add_argument("--scale", type=float, default=1.0, help="the amount of data (default: 1)")
    sample.add_argument("--seed", type=int, default=0)
    inspect = add("inspect", "validate data, and show its splits")
    inspect.epilog = "Any other option goes to the DataModule, such as --fractions '[1, 0, 0]'."
    inspect.add_argument("source", metavar="SOURCE", help=f"{', '.join(SOURCES)}, or your own module.Class")
    inspect.add_argument("path", metavar="PATH", nargs="*", help="data, or given splits as '{train: A, test: B}'")
    inspect.add_argument("--config", help="take the DataModule's arguments from this config")
    inspect.add_argument("--plot", metavar="FILE.png", help="draw one batch")
    inspect.add_argument("--json", action="store_true", help="print one JSON object")
    for stage, purpose in STAGES.items():
        add(stage, purpose)
    cache = add("cache", "list or clear the caches")
    cache.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    cache.add_argument("--cache_dir", "--cache-dir", type=Path, help="default: the platform's cache folder")
    return parser


def _cache(action: str, folder: Path | None) -> None:
    from datamodules.core.storage.cache import Cache, default_folder

    cache = Cache(folder or default_folder())
    if action == "clear":
        print(f"Freed {cache.clear() / 1e6:,.1f} MB in {cache.folder}")
        return
    entries = list(cache.entries())
    for entry in entries:
        print(f"{entry['bytes'] / 1e6:>12,.1f} MB  {entry['name'].rpartition('-')[0]:10}  {entry['owner']}")
    print(f"{sum(entry['bytes'] for entry in entries) / 1e6:>12,.1f} MB  in {cache.folder}")


def _demo(source: str, options: list[str]) -> None:
    from train.cli import run
    from train.shipped import DEMOS

    folder = RUNS / "samples" / source
    if not folder.exists():
        print(f"Writing generated data to {folder}")
        write_sample(source, folder)
    settings = [f"--config={source}", f"--data.path={folder}", "--trainer.devices=1", *DEMOS[source].split()]
    cli = run(["fit", *settings, *options])
    cli.trainer.test(cli.model, cli.datamodule)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # for the user's own classes; last, so that they shadow nothing
    with as_message(DataError, OSError):
        if arguments and arguments[0] in STAGES:
            from train.cli import run

            run(arguments)
            return
        parser = _parser()
        args, options = parser.parse_known_args(arguments)
        if args.command == "inspect":
            from train.inspection import inspect

            inspect(args.source, args.path, options, args.config, args.plot, args.json)
        elif args.command == "demo":
            _demo(args.source, options)
        elif options:
            parser.error(f"unrecognized arguments: {' '.join(options)}")
        elif args.command == "cache":
            _cache(args.action, args.cache_dir)
        else:
            with as_message(ValueError):
                print(f"Wrote generated data to {write_sample(args.source, args.folder, args.scale, args.seed)}")


def script(source: str) -> None:
    """`python -m train.SOURCE`: the command, with that source's config ahead of the user's options."""
    arguments = sys.argv[1:]
    if arguments and arguments[0] in STAGES:
        arguments.insert(1, f"--config={source}")
    main(arguments)
