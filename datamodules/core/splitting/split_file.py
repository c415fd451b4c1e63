"""A split as readable JSON, which holds groups on their side from one run to the next."""

import json
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from datamodules.core.errors import DataError, reading
from datamodules.core.sides import NOWHERE, SIDES
from datamodules.core.splitting.assignment import Assignment
from datamodules.core.splitting.remembered import RememberedSplit

FILE_VERSION = 1


@dataclass
class SplitFile:
    file: Path
    added: np.ndarray | None = None
    """The keys that this run wrote, and may still correct: Lightning loads a checkpoint only after `setup`."""

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return SplitFile, (self.file,)

    def follow(self, assignment: Assignment, checkpoint: RememberedSplit | None) -> None:
        """Puts listed groups on their side, and lists new ones: on their side in the checkpoint, if they have one."""
        file = self.file.resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f".{file.name}.lock")):
            listed, name = read_split_file(self.file), assignment.source.group_name
            if listed is not None and not listed.fits(name, assignment.keys):
                raise DataError(
                    f"{self.file}: lists groups by {listed.group_name}, and its keys are not those of this data, "
                    f"which is grouped by {name}. Pass another split_file."
                )
            memory = assignment.obey(listed)
            if self.added is None:
                self.added = memory.keys if listed is None else memory.keys[listed.sides_of(memory.keys) == NOWHERE]
            if checkpoint is not None and checkpoint.fits(name, memory.keys):
                known = checkpoint.sides_of(memory.keys)
                corrected = np.isin(memory.keys, self.added) & (known != NOWHERE)
                memory = replace(memory, sides=np.where(corrected, known, memory.sides))
            if listed is None or not np.array_equal(memory.sides, listed.sides):
                write_split_file(self.file, memory)


def read_split_file(file: Path) -> RememberedSplit | None:
    """The file's groups, or None if there is no file yet."""
    if not file.exists():
        return None
    with reading(file, "a split file"):
        content = json.loads(file.read_bytes())
    if not isinstance(content, dict) or not {"version", "grouped_by"} <= content.keys():
        raise DataError(f'{file}: has no "version" and "grouped_by", so it is not a split file.')
    if content["version"] != FILE_VERSION:
        raise DataError(
            f"{file}: has version {content['version']!r}, and this release reads version {FILE_VERSION}. "
            "Upgrade datamodules."
        )
    if unknown := content.keys() - {"version", "grouped_by", *SIDES}:
        raise DataError(f"{file}: has the key {min(unknown)!r}. The sides are {', '.join(SIDES)}.")
    lists = [content.get(side, []) for side in SIDES]
    listed = [key for keys in lists for key in (keys if isinstance(keys, list) else [None])]
    if {type(key) for key in listed} not in (set(), {int}, {str}):
        raise DataError(f"{file}: each side must list group keys, either all integers or all strings.")
    with reading(file, "a split file", OverflowError):
        keys = np.array(listed, str if listed and isinstance(listed[0], str) else np.int64)
    sides = np.repeat(np.arange(3, dtype=np.uint8), [len(keys) for keys in lists])
    distinct, first, places = np.unique(keys, return_index=True, return_inverse=True)
    if (twice := sides[first][places] != sides).any():
        raise DataError(f"{file}: lists group {keys[twice][0].item()!r} on two sides. Keep one of them.")
    return RememberedSplit(content["grouped_by"], distinct, sides[first], str(file))


def write_split_file(file: Path, memory: RememberedSplit) -> None:
    """Replaces the file in one step, so that a reader sees either the old or the new one."""
    content: dict[str, Any] = {"version": FILE_VERSION, "grouped_by": memory.group_name}
    content |= {name: memory.keys[memory.sides == side].tolist() for side, name in enumerate(SIDES)}
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
