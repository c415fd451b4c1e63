"""What the subcommands share: how options are read, and how text reaches the terminal."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from datamodules.core.errors import printable

RUNS = Path("runs")
STAGES = {
    "fit": "train a model: fit --config configs/drop7.yaml --data.path PATH",
    "validate": "score a checkpoint on the validation split: validate --ckpt_path FILE",
    "test": "score a checkpoint on the test split: test --ckpt_path FILE",
    "predict": "write a checkpoint's predictions as JSONL: predict --ckpt_path FILE",
}
SWITCHES = ("--json", "--help", "--print_config")
"""The options that take no value."""
PARSER_DETAILS = re.compile(
    r"(- )?(Does not validate against any of the Union subtypes|Subtypes: \[.*|Errors:|Expected a <class 'NoneType'>"
    r"|Given value type: .*|Given value: (Namespace|NestedArg)\(.*)"
)
"""The lines that jsonargparse puts around the cause of an error, for each optional argument on the way to it."""


def with_values_joined(words: Sequence[str]) -> list[str]:
    """Writes each `--option value` as `--option=value`, so that a parser need not know an option to pass it on."""
    joined: list[str] = []
    for word in words:
        last = joined[-1] if joined else ""
        if last.startswith("--") and "=" not in last and last not in SWITCHES and not word.startswith("--"):
            joined[-1] = f"{last}={word}"
        else:
            joined.append(word)
    return joined


def as_plain_lines(text: object) -> str:
    """The text with its line breaks, and with every other control character spelled out."""
    return "\n".join(printable(line) for line in str(text).split("\n"))


def explained(error: object) -> str:
    """An error as plain lines. Of one from the parser, only the lines that say where the mistake is and what it is."""
    lines = str(error).split("\n")
    causes = [line.strip().removeprefix("- ") for line in lines if not PARSER_DETAILS.fullmatch(line.strip())]
    return as_plain_lines("\n  ".join(causes) if 0 < len(causes) < len(lines) else error)


def show(*lines: object) -> None:
    """Prints each of `lines` on one line. An escape code in a user's name or file stays text."""
    print(*map(printable, lines), sep="\n")


def escape_record(record: logging.LogRecord) -> bool:
    """A logging filter that keeps escape codes in a message as text."""
    record.msg, record.args = as_plain_lines(record.getMessage()), ()
    return True


@contextmanager
def as_message(*errors: type[Exception]) -> Iterator[None]:
    """Ends the program with the message of an error that is the user's to mend, and no traceback."""
    try:
        yield
    except errors as error:
        sys.exit(f"error: {explained(error)}")
