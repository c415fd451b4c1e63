"""A split as readable JSON, which holds groups on their side from one run to the next."""

import json
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from datamodules.core.errors import DataError, reading
from datamodules.core.sides import NOWHERE, SIDES
from datamodules.core.splitting.remembered import RememberedSplit, remembered_sides
from datamodules.core.splitting.split import Split

FILE_VERSION = 1


@dataclass
class SplitFile:
    """A split file, which several runs may read and extend at once."""

    file: Path
    added: np.ndarray | None = None
    """The keys that this run wrote, and may still correct: Lightning loads a checkpoint only after `setup`."""

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return SplitFile, (self.file,)

    def follow(self, make_split: Callable[[RememberedSplit | None], Split]) -> Split:
        """Returns the split that `make_split` makes from the listed groups, and adds its new groups to the file.

        A file that needs no change is only read, so it may lie in a read-only folder.
        """
        listed = read_split_file(self.file)
        if listed is not None:
            split = make_split(listed)
            if np.array_equal(self._listing(split, listed).sides, listed.sides):
                return split
        file = self.file.resolve()
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(file.with_name(f".{file.name}.lock")).acquire()
        except OSError as error:
            raise DataError(f"{self.file}: has groups to be added, and cannot be written ({error}).") from error
        with lock:
            listed = read_split_file(self.file)  # Another run may have written it in the meantime.
            split = make_split(listed)
            listing = self._listing(split, listed)
            if self.added is None:
                self.added = listing.keys if listed is None else listing.keys[listed.sides_of(listing.keys) == NOWHERE]
            if listed is None or not np.array_equal(listing.sides, listed.sides):
                write_split_file(self.file, listing)
        return split

    def _listing(self, split: Split, listed: RememberedSplit | None) -> RememberedSplit:
        """What the file should list. Groups that this run adds go on their side in the checkpoint, if they have one."""
        index = split.index
        listing = RememberedSplit.of(index, split.sides_before_folds).joined(listed)
        if split.checkpoint is None:
            return listing
        ours = np.ones(len(listing.keys), bool) if listed is None else listed.sides_of(listing.keys) == NOWHERE
        if self.added is not None:
            ours |= np.isin(listing.keys, self.added)
        stored = RememberedSplit.of(index, remembered_sides(index, split.checkpoint)[index.group_of_run])
        known = stored.sides_of(listing.keys)
        return replace(listing, sides=np.where(ours & (known != NOWHERE), known, listing.sides))


def read_split_file(file: Path) -> RememberedSplit | None:
    """The file's groups, or None if there is no file yet."""
    if not file.exists():
        return None
    with reading(file, "a split file"):
        content = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    if not isinstance(content, dict) or not {"version", "grouped_by"} <= content.keys():
        raise DataError(f'{file}: has no "version" and "grouped_by", so it is not a split file.')
    if not isinstance(content["version"], int) or not isinstance(content["grouped_by"], str):
        raise DataError(f'{file}: "version" must be a whole number, and "grouped_by" must be text.')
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


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON readers keep only the last of two equal keys, which would forget the groups of the first."""
    content = dict(pairs)
    if len(content) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return content


def write_split_file(file: Path, listing: RememberedSplit) -> None:
    """Replaces the file in one step, so that a reader sees either the old or the new one."""
    content: dict[str, Any] = {"version": FILE_VERSION, "grouped_by": listing.group_name}
    content |= {name: listing.keys[listing.sides == side].tolist() for side, name in enumerate(SIDES)}
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    try:
        # A file name that is not UTF-8 gives a key with a lone surrogate, which is written as its JSON escape.
        draft.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
