"""Timing, memory, and running each measurement in a process of its own."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

LEAST_BATCHES = 8


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function of this package in a new process. Arguments and result travel as JSON."""
    call = json.dumps([f"{function.__module__}:{function.__name__}", arguments], default=str)
    run = subprocess.run(
        [sys.executable, "-m", __name__, call], capture_output=True, text=True, cwd=Path(__file__).parents[1]
    )
    if run.returncode:
        raise RuntimeError(f"{function.__name__}{arguments} failed:\n{run.stderr[-3000:]}")
    return json.loads(run.stdout.rpartition("RESULT ")[2].splitlines()[0])


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def forever(loader: Iterable[Any]) -> Generator[Any, None, None]:
    while True:
        yield from loader


def rows_per_second(batches: Iterator[Any], duration: float = 1.5, settle: Callable[[], None] = lambda: None) -> float:
    """The rate after the first batch and a warm-up of the same length. `settle` waits for a device.

    Both last for more batches than any loader reads ahead, so that none is credited with work done before.
    """
    next(batches)
    for _ in range(2):
        count, rows, start = 0, 0, time.perf_counter()
        while time.perf_counter() - start < duration or count < LEAST_BATCHES:
            batch = next(batches)  # held while the next is made, as in any `for` loop
            count, rows = count + 1, rows + len(batch["index"])
        settle()
    return rows / (time.perf_counter() - start)


def private_megabytes() -> float:
    """Resident memory that no file backs. Linux only."""
    fields = Path("/proc/self/status").read_text().split()
    return int(fields[fields.index("RssAnon:") + 1]) / 1024


def table(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def short(value: float) -> str:
    """Three significant digits."""
    return f"{value / 1e6:.3g} M" if value >= 999_500 else f"{float(f'{value:.3g}'):,g}"


if __name__ == "__main__":
    from pkgutil import resolve_name

    name, given = json.loads(sys.argv[1])
    print(f"RESULT {json.dumps(resolve_name(name)(*given))}", flush=True)
