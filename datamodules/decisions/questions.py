"""One question about one state: what every format is parsed into, and what becomes a row."""

from dataclasses import dataclass

QTYPES = ("choice", "score", "noul")
CHOICE, SCORE, NOUL = range(3)
MIN_OPTIONS = 2
MAX_OPTIONS = 20
"""The most options that the Julia-1 model takes, and the default of `max_options`."""


@dataclass(slots=True)
class Question:
    """`options` are what the model reads, and `keys` what answers and predictions call them."""

    state: str
    name: str | None
    """Its key among a record's questions. A flat row has none."""
    text: str
    qtype: int
    options: list[str]
    keys: list[str]
    keep_end: bool = False
    """Whether a state that is too long loses its start instead of its end."""
    label: int | None = None
    soft: list[float] | None = None
    teacher: list[float] | None = None
    null_keys: list[str] | None = None
    """For criteria in which a null was taken for an option with no description: the keys of any such nulls."""
