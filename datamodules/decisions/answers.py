"""From an answer, as people write it, to a label and a distribution over the options.

Faults are plain `ValueError`s, to which the caller adds the file and the line.
"""

import math
import re
from functools import lru_cache
from typing import Any

from datamodules.decisions.questions import NOUL, SCORE, Question
from datamodules.decisions.states import normal_text
from datamodules.decisions.values import as_text, is_absent, is_number, show, without_nulls

_TRUTH = {"false": 0, "no": 0, "0": 0, "0.0": 0, "true": 1, "yes": 1, "1": 1, "1.0": 1}
_NUMBER = re.compile(r"\s*[+-]?(\d{1,18}(\.\d*)?|\.\d+)(e-\d+)?\s*")


@lru_cache(4096)
def _loose(name: str) -> str:
    return normal_text(name.replace("_", " ")).casefold()


@lru_cache(4096)
def _spelled_number(text: str) -> float | None:
    return float(text) if _NUMBER.fullmatch(text) else None


def _number(answer: Any) -> float | None:
    """The answer if it is a number, or the number that its text spells."""
    if isinstance(answer, str):
        return _spelled_number(answer) if len(answer) < 64 else None
    return answer if is_number(answer) else None


def _truth(answer: Any) -> int | None:
    return _TRUTH.get(as_text(answer).strip().lower())


def place_by_name(answer: Any, names: list[str]) -> int | None:
    """The option that `answer` names: exactly, or else but for letter case, spacing, underscores or `1.0` for `1`."""
    name = as_text(answer)
    if name in names:
        return names.index(name)
    if (number := _number(answer)) is not None:
        places = [place for place, other in enumerate(names) if _number(other) == number]
    elif isinstance(answer, bool) or name.strip().lower() in ("true", "false"):
        places = [place for place, other in enumerate(names) if _truth(other) == _truth(name)]
    else:
        name = _loose(name)
        places = [place for place, other in enumerate(names) if _loose(other) == name]
    return places[0] if len(places) == 1 else None


def target_place(target: Any, question: Question, *, shared_options: bool, untyped: bool) -> int:
    """The option that a flat row's target means: by its text, or by its number from 0.

    Args:
        target: What the row states.
        question: The row's question.
        shared_options: Whether the options are those of the `options` argument. If any of those is a number, a
            target is never an option's place, so that a column of stars from 1 to 5 reads alike in every format.
        untyped: Whether the target is a CSV cell, in which the number 1 and the text "1" look the same.
    """
    keys = question.keys
    if type(target) is int and not shared_options and 0 <= target < len(keys):
        return target
    number = _number(target)
    numbered = int(number) if number is not None and number % 1 == 0 and 0 <= number < len(keys) else None
    if question.qtype == NOUL and (place := _truth(target)) is not None:
        return place
    if number is None:
        place = place_by_name(target, keys)
    elif shared_options and _any_number(tuple(keys)):
        if (place := place_by_name(target, keys)) is None:
            raise ValueError(f'"target" must be one of {show(keys)}, since these are numbers, not {show(target)}.')
    elif shared_options or not isinstance(target, str) or (place := place_by_name(target, keys)) is None:
        place = numbered
    elif untyped and numbered not in (None, place):
        raise ValueError(
            f"the target {show(target)} is the text of option {place} and the number of option {numbered}. "
            "Save the table as Parquet or JSONL, where text and numbers differ."
        )
    if place is None:
        raise ValueError(
            f'"target" must be one of the options {show(keys)} or the number of one, 0 to {len(keys) - 1}, '
            f"not {show(target)}."
        )
    return place


@lru_cache(16)
def _any_number(keys: tuple[str, ...]) -> bool:
    return any(_number(key) is not None for key in keys)


def label_question(question: Question, expected: Any, gold: Any) -> None:
    """Sets the label and the soft label from a record's `expected` and `gold` entries. Gold comes first."""
    if isinstance(gold, dict):
        if _names_only_options(gold, question):
            gold = {"probabilities": gold}
        if not is_absent(probabilities := gold.get("probabilities")):
            question.soft = _distribution(probabilities, question)
        elif is_absent(gold.get("label")) and is_absent(expected) and not is_absent(gold):
            raise ValueError(f'its "gold" needs "probabilities" or "label", and has only {show(list(gold))}.')
        gold = gold.get("label")
    answer = expected if is_absent(gold) else gold
    weights = question.soft
    if not is_absent(answer):
        level = _level(answer, question)
        if level == int(level):
            question.label = int(level)
            return
        weights = [max(0.0, 1 - abs(level - place)) for place in range(len(question.keys))]
        question.soft = question.soft or weights
    if weights is not None:
        question.label = weights.index(max(weights))


def _names_only_options(gold: dict[str, Any], question: Question) -> bool:
    """Whether a gold is a bare distribution, such as `{"true": 0.1}`."""
    if not is_absent(gold.get("probabilities")) or not is_absent(gold.get("label")):
        return False
    return all(_named_place(name, question) is not None for name in without_nulls(gold))


def _level(answer: Any, question: Question) -> float:
    """The place of an answer. For a score it can lie between two levels."""
    if question.qtype == SCORE and (level := _number(answer)) is not None and 0 <= level <= len(question.keys) - 1:
        return level
    return _place(answer, question)


def _named_place(answer: Any, question: Question) -> int | None:
    return _truth(answer) if question.qtype == NOUL else place_by_name(answer, question.keys)


def _place(answer: Any, question: Question) -> int:
    place = _named_place(answer, question)
    if place is None or (question.qtype == SCORE and _number(answer) is None):
        raise ValueError(f"the answer {show(answer)} is not one of {show(question.keys)}.")
    return place


def _distribution(probabilities: Any, question: Question) -> list[float]:
    """Renormalised. An option that is absent has 0, unless it is the other of yes and no. All zeros is uniform."""
    keys = question.keys
    if isinstance(probabilities, list) and len(probabilities) == len(keys):
        probabilities = dict(zip(keys, probabilities, strict=True))
    given: dict[str, Any] = {}
    if isinstance(probabilities, dict):
        given = {name: _number(value) for name, value in without_nulls(probabilities).items()}
    if not given or not all(probability is not None and probability >= 0 for probability in given.values()):
        raise ValueError(f'"probabilities" must give options numbers of at least 0, not {show(probabilities)}.')
    weights = [0.0] * len(keys)
    for name, probability in given.items():
        weights[_place(name, question)] += probability
    if len(given) == 1 and len(keys) == 2 and question.qtype != SCORE and {_truth(key) for key in keys} == {0, 1}:
        ((name, probability),) = given.items()
        if probability > 1:
            raise ValueError(f"a lone probability must be at most 1, so that it implies the other, not {show(given)}.")
        weights[1 - _place(name, question)] = 1 - probability
    total = math.fsum(weights)
    return [weight / total if total else 1 / len(keys) for weight in weights]
