"""The 72-byte record of a `.states` file, and its validation."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from datamodules.core.errors import MAX_PROBLEMS, DataError, Problems, reading
from datamodules.core.storage.mapped import Mapped
from datamodules.core.threads import cores, map_ahead
from datamodules.drop7.planes import RECORD

CHUNK = 1 << 13  # records; small enough that the checks run in the processor's cache

RANGES = {
    "nextDisc": (1, 7),
    "movesRemaining": (1, 5),
    "legalMask": (1, 127),
    "chosenColumn": (0, 6),
    "movesToDeath": (1, 65535),
    "explored": (0, 1),
    "censoredGame": (0, 1),
    "occupiedCells": (0, 49),
}


def _byte_limits() -> tuple[np.ndarray, np.ndarray]:
    """The least value and the width of the range of each byte, for 64 records in a row."""
    low, high = np.zeros(64, RECORD), np.full(64 * RECORD.itemsize, 255, np.uint8).view(RECORD)
    high["board"], high["padding"] = 9, 0
    for name, (least, most) in RANGES.items():
        if RECORD[name].itemsize == 1:
            low[name], high[name] = least, most
    return low.view(np.uint8), high.view(np.uint8) - low.view(np.uint8)


_LOW, _WIDTH = (np.tile(limit, CHUNK // 64) for limit in _byte_limits())


def map_states(file: Path) -> Mapped:
    """A file as `(records, 72)` bytes, of which nothing is read yet."""
    with reading(file, "Drop7 states"):
        count, extra = divmod(file.stat().st_size, RECORD.itemsize)
    if extra:
        raise DataError(
            f"{file}: record {count:,} has only {extra} of its {RECORD.itemsize} bytes. "
            "The file is cut short, or is not a .states file."
        )
    if not count:
        raise DataError(f"{file}: is empty; it has no record 0.")
    return Mapped(file, np.uint8, (count, RECORD.itemsize))


def as_records(content: np.ndarray) -> np.ndarray:
    """`(N, 72)` bytes as N records with named fields."""
    return content.view(RECORD)[:, 0]


def scan_games(states: Mapped) -> tuple[np.ndarray, np.ndarray]:
    """Checks every record. Returns the seed and the length of each run of consecutive records with one seed."""
    file, records = states.file, as_records(states.array)
    count = len(records)

    def check(first: int) -> tuple[np.ndarray, list[str]]:
        starts: list[np.ndarray] = []
        faults: list[str] = []
        for start in range(first, min(first + 32 * CHUNK, count), CHUNK):
            chunk = records[start : start + CHUNK]
            if len(faults) < MAX_PROBLEMS and not _all_valid(chunk):
                faults += [f"{file}: record {start + row:,} has {fault}" for row, fault in _faults(chunk)]
            seeds = records["gameSeed"][max(start - 1, 0) : start + CHUNK].copy()
            starts.append(np.flatnonzero(seeds[1:] != seeds[:-1]) + max(start, 1))
        return np.concatenate(starts), faults

    edges = [np.zeros(1, np.int64)]
    with Problems() as problems:
        for starts, faults in map_ahead(check, range(0, count, 32 * CHUNK), min(cores(), count // (32 * CHUNK))):
            edges.append(starts)
            problems.add(*faults)
        _check_end(file, records, problems)
    starts = np.concatenate(edges)
    return records["gameSeed"][starts], np.diff(starts, append=count)


def _check_end(file: Path, records: np.ndarray, problems: Problems) -> None:
    """A file that was cut between two records ends in mid-game.

    So can one whose explored rows were taken out, by a move or two; that one has no explored row left.
    """
    left = int(records["movesToDeath"][-1])
    if left > 1 and not problems.found:
        tail = records[-CHUNK:]
        same_game = tail["gameSeed"][1:] == tail["gameSeed"][:-1]
        if not (same_game & (np.diff(tail["moveIndex"].astype(int)) > 1)).any():
            problems.add(
                f"{file}: record {len(records) - 1:,} is the last, but has movesToDeath {left} (a whole game "
                "ends with 1). The file is cut short."
            )


def _all_valid(chunk: np.ndarray) -> bool:
    """The same rules as `_faults`, without the search for the culprit."""
    flat = chunk.view(np.uint8)
    in_range = not (flat - _LOW[: len(flat)] > _WIDTH[: len(flat)]).any()
    return in_range and bool(chunk["movesToDeath"].all()) and not _illegal(chunk).any()


def _illegal(chunk: np.ndarray) -> np.ndarray:
    return (chunk["legalMask"] >> chunk["chosenColumn"]) & 1 == 0


def _faults(chunk: np.ndarray) -> Iterator[tuple[int, str]]:
    """The first fault of each of the first bad records."""
    hint = "Is the file shifted, damaged, or a .panel file?"
    outside = {name: (chunk[name] < least) | (chunk[name] > most) for name, (least, most) in RANGES.items()}
    bad = (chunk["board"] > 9).any(1) | chunk["padding"].any(1) | _illegal(chunk) | np.any([*outside.values()], 0)
    for row in np.flatnonzero(bad)[:MAX_PROBLEMS].tolist():
        record, name = chunk[row], next((name for name in outside if outside[name][row]), None)
        if record["board"].max() > 9:
            yield row, f"board cell {record['board'].max()} (valid: 0-9). {hint}"
        elif name is not None:
            yield row, f"{name} {record[name]} (valid: {RANGES[name][0]}-{RANGES[name][1]}). {hint}"
        elif record["padding"].any():
            yield row, f"padding {record['padding'].tolist()} (valid: zeros). {hint}"
        else:
            yield (row, f"chosenColumn {record['chosenColumn']}, which legalMask {record['legalMask']:07b} forbids.")
