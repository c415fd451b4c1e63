"""How bad data and bad arguments are reported."""

import logging
import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, Self

MAX_PROBLEMS = 20

log = logging.getLogger("datamodules")


def printable(text: object) -> str:
    """`text` with its control characters spelled out, so that a file's name cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


class DataError(ValueError):
    """The data cannot be used. Each of `problems` names a file, a place in it and the cause."""

    @property
    def problems(self) -> list[str]:
        return [printable(problem) for problem in self.args]

    def __str__(self) -> str:
        return "\n".join(self.problems)


class Problems:
    """Collects faults, and raises them as one `DataError` on leaving `with` or at `MAX_PROBLEMS`."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, *problems: str) -> None:
        self.found += problems
        if len(self.found) >= MAX_PROBLEMS:
            self._raise()

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Notes a `DataError` from the block and carries on after it."""
        try:
            yield
        except DataError as error:
            self.add(*error.problems)

    def _raise(self) -> None:
        found, self.found = self.found, []
        raise DataError(*found[:MAX_PROBLEMS]) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.found and (error is None or isinstance(error, DataError)):
            self.found += error.problems if error else []
            self._raise()


@contextmanager
def reading(where: object, what: str, *errors: type[Exception]) -> Iterator[None]:
    """Turns a library's failure to read a file into a `DataError` that names the file."""
    failures: tuple[type[Exception], ...] = (OSError, ValueError, EOFError, RecursionError, *errors)
    try:
        yield
    except DataError:
        raise
    except FileNotFoundError:
        raise DataError(f"{where}: is missing.") from None
    except failures as error:
        raise DataError(f"{where}: cannot be read as {what} ({error}).") from error


def whole(name: str, value: Any, least: int) -> int:
    """Checks that an argument is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def positive(name: str, value: Any) -> float:
    """Checks that an argument is a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """Checks that an argument is true or false, and not the text of either."""
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def listed(value: Any) -> list[Any]:
    """An argument that is one item or several, as a list."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Checks that an argument is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def image_size_of(value: Any) -> tuple[int, int]:
    """Checks an `image_size` argument, which is one side or (H, W)."""
    if len(sides := listed(value)) not in (1, 2):
        raise ValueError(f"image_size must be one side or (H, W), not {value!r}.")
    return whole("image_size", sides[0], 1), whole("image_size", sides[-1], 1)
