"""`datamodules inspect` and `datamodules cache build`: the two subcommands that open data and train nothing."""

import json
import sys
from pathlib import Path
from typing import Any

from datamodules import DataError, DataModule
from datamodules.core.errors import MAX_PROBLEMS
from datamodules.core.sides import SPLITS
from datamodules.core.splitting.report import as_text
from datamodules.core.splitting.rules import TooFewGroups
from datamodules.core.storage.paths import absolute
from train.request import DataRequest
from train.terminal import explained, show


def _members(module: Any) -> dict[str, DataModule]:
    """The members of a mix by name, or the DataModule itself under an empty name."""
    return {"": module} if isinstance(module, DataModule) else dict(module.members)


def _build(request: DataRequest, cache_dir: Path | None) -> Any:
    module = request.build()
    if cache_dir is not None:  # A mix has no such option, so it is set on each member.
        for member in _members(module).values():
            member.cache_dir = absolute(cache_dir, "cache_dir")
    return module


def _set_up(request: DataRequest, cache_dir: Path | None = None) -> tuple[Any, list[str]]:
    """The DataModule, set up, and any note. One scene or one demo cannot be split, but is still worth opening."""
    module = _build(request, cache_dir)
    try:
        module.setup()
    except TooFewGroups as error:
        if not isinstance(module, DataModule):
            raise
        module = _build(request.unsplit(), cache_dir)
        module.setup()
        return module, [f"{error} Here all of it is shown as train."]
    return module, []


def _plot(module: DataModule, file: str) -> None:
    split = next(split for split in SPLITS if module.count_rows(split))
    try:
        batch = next(iter(getattr(module, f"{split}_dataloader")()))
        module.plot(batch).savefig(file)
    except DataError:
        raise  # It is listed among the data's problems.
    except (ValueError, NotImplementedError) as error:
        sys.exit(f"error: {explained(error)}")


def inspect(request: DataRequest, plot: str | None, as_json: bool) -> None:
    """Prints the summary and the problems. Exits with 1 if there are problems."""
    summary: dict[str, Any] = {}
    problems: list[str] = []
    notes: list[str] = []
    try:
        module, notes = _set_up(request)
        summary = module.summary()
        for member in _members(module).values():
            member.source.scan()
        if plot:
            _plot(next(iter(_members(module).values())), plot)
    except DataError as error:
        problems = error.problems
    if as_json:
        report = {"source": request.name, "ok": not problems, "problems": problems, "notes": notes, **summary}
        print(json.dumps(report, indent=1))
    else:
        count = f"The first {MAX_PROBLEMS}" if len(problems) >= MAX_PROBLEMS else len(problems)
        show(
            *([*as_text(summary).split("\n"), ""] if summary else []),
            *(f"Note: {note}" for note in notes),
            f"{count} problem(s):" if problems else "No problems found.",
            *(f"  {problem}" for problem in problems),
        )
    if problems:
        sys.exit(1)


def build_cache(request: DataRequest, cache_dir: Path | None) -> None:
    """Fills the cache as the first epoch would, so that a job starts at full speed."""
    module, _ = _set_up(request, cache_dir)
    for member in _members(module).values():
        member.source.fill_cache()
    for folder, cache in {member.cache.folder: member.cache for member in _members(module).values()}.items():
        show(f"Done. {folder} holds {sum(entry['bytes'] for entry in cache.entries()) / 1e6:,.1f} MB in all.")
