"""From a JSON record, flat or with several questions, to validated questions.

Faults are raised as plain `ValueError`s, to which the caller adds the file and the line.
"""

import json
import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datamodules.decisions.jsonl import parse

QTYPES = ("choice", "score", "noul")
CHOICE, SCORE, NOUL = range(3)
MIN_OPTIONS, MAX_OPTIONS = 2, 20
_LARGEST_FLOAT32 = 3.4e38
_LAYA_NOUL = {"false": "no, the statement does not hold", "true": "yes, the statement holds"}

_state_text = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
_show = reprlib.repr


@dataclass(slots=True)
class Question:
    """One flat row. `label` is None without a hard or a soft label."""

    state: str
    text: str
    options: list[str]
    qtype: int
    label: int | None = None
    soft: list[float] | None = None
    teacher: list[float] | None = None


def questions_in(record: Any, rendering: str) -> list[Question]:
    """The rows of one record, in order."""
    if not isinstance(record, Mapping):
        raise ValueError(f"must be a JSON object, not {_show(record)}.")
    state = record.get("state")
    if not isinstance(state, str | dict | list):
        raise ValueError(f'"state" must be text, an object or a list, not {_show(state)}.')
    try:
        state = state if isinstance(state, str) else _state_text(state)
    except ValueError:
        raise ValueError('"state" holds NaN or an infinite number, which JSON does not allow.') from None
    if record.get("questions") is None or record.get("options") is not None:
        return [_flat(record, state)]
    specs, expected, gold = (_object(record, field) for field in ("questions", "expected", "gold"))
    if not specs:
        raise ValueError('"questions" is empty.')
    if unknown := (expected.keys() | gold.keys()) - specs.keys():
        raise ValueError(f'has an answer for {_show(min(unknown))}, which is not among its "questions".')
    questions = []
    for name, spec in specs.items():
        try:
            questions.append(_rendered(state, spec, rendering, expected.get(name), gold.get(name)))
        except ValueError as error:
            raise ValueError(f"question {_show(name)}: {error}") from None
    return questions


def _object(record: Mapping[str, Any], field: str) -> dict[str, Any]:
    value = record.get(field)
    try:
        value = parse(value) if isinstance(value, str) and value.strip() else value or {}
    except ValueError as error:
        raise ValueError(f'"{field}" is a string that {error}') from None
    if not isinstance(value, dict | None):
        raise ValueError(f'"{field}" must be an object keyed by question, not {_show(value)}.')
    return value or {}


def _qtype(record: Mapping[str, Any]) -> int:
    name = record.get("type")
    if name is None and record.get("qtype") not in (None, "choice", CHOICE):
        raise ValueError(f'has "qtype" but no "type". Name the field "type", with one of {", ".join(QTYPES)}.')
    if name is not None and not (isinstance(name, str) and name.lower() in QTYPES):
        raise ValueError(f'"type" must be one of {", ".join(QTYPES)}, not {_show(name)}.')
    return CHOICE if name is None else QTYPES.index(name.lower())


def _question(state: str, field: str, text: Any, options: Any, qtype: int) -> Question:
    if not isinstance(text, str):
        raise ValueError(f'"{field}" must be text, not {_show(text)}.')
    if not isinstance(options, list) or not MIN_OPTIONS <= len(options) <= MAX_OPTIONS:
        raise ValueError(f"needs a list of {MIN_OPTIONS} to {MAX_OPTIONS} options, not {_show(options)}.")
    for option in options:
        if not isinstance(option, str) or not option or option.isspace():
            raise ValueError(f"each of the options must be text that is not blank, not {_show(option)}.")
    if qtype == NOUL and (len(options) != 2 or [x.strip().lower() for x in options] == ["true", "false"]):
        raise ValueError(f"noul options must be two, ordered [false, true], not {_show(options)}.")
    return Question(state, text, options, qtype)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST_FLOAT32


def _flat(record: Mapping[str, Any], state: str) -> Question:
    question = _question(state, "question", record.get("question"), record.get("options"), _qtype(record))
    count, target, teacher = len(question.options), record.get("target"), record.get("teacher_logits")
    if target is not None:
        if not (_is_number(target) or (isinstance(target, bool) and question.qtype == NOUL)) or target not in range(
            count
        ):
            raise ValueError(f'"target" must be the number of an option, 0 to {count - 1}, not {_show(target)}.')
        question.label = int(target)
    if teacher is not None:
        if not isinstance(teacher, list) or len(teacher) != count or not all(map(_is_number, teacher)):
            raise ValueError(f'"teacher_logits" must be {count} finite numbers, one an option, not {_show(teacher)}.')
        question.teacher = teacher
    return question


def _rendered(state: str, spec: Any, rendering: str, expected: Any, gold: Any) -> Question:
    if not isinstance(spec, dict):
        raise ValueError(f"must be an object with a type and instructions, not {_show(spec)}.")
    qtype = _qtype(spec)
    names, descriptions = _criteria(spec.get("criteria"), qtype)
    options = (_julia if rendering == "julia" else _laya)(spec, qtype, names, descriptions)
    question = _question(state, "instructions", spec.get("instructions"), options, qtype)
    if isinstance(gold, dict):
        if gold.get("probabilities") is not None:
            question.soft = _distribution(gold["probabilities"], names, qtype)
        gold = gold.get("label")
    weights = question.soft
    if (answer := expected if gold is None else gold) is not None:
        weights = _answer(answer, names, qtype)
        if question.soft is None and max(weights) < 1:
            question.soft = weights
    if weights is not None:
        question.label = weights.index(max(weights))
    return question


def _criteria(criteria: Any, qtype: int) -> tuple[list[str], list[Any]]:
    """The name by which answers know each option, and its description or None."""
    if qtype == NOUL:
        given = {key.lower(): text for key, text in criteria.items()} if isinstance(criteria, dict) else criteria or {}
        if not isinstance(given, dict) or given.keys() - _LAYA_NOUL.keys():
            raise ValueError(f'noul "criteria" may only have the keys "false" and "true", not {_show(criteria)}.')
        return list(_LAYA_NOUL), [given.get(name) for name in _LAYA_NOUL]
    if qtype == CHOICE and isinstance(criteria, dict):
        return list(criteria), list(criteria.values())
    if not isinstance(criteria, list):
        kind = "an object or a list" if qtype == CHOICE else "a list of levels"
        raise ValueError(f'{QTYPES[qtype]} "criteria" must be {kind}, not {_show(criteria)}.')
    if qtype == CHOICE:
        return [_as_text(name) for name in criteria], [None] * len(criteria)
    return [str(level) for level in range(len(criteria))], criteria


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _julia(spec: dict[str, Any], qtype: int, names: list[str], descriptions: list[Any]) -> list[str]:
    """Descriptions alone."""
    bare = isinstance(spec.get("criteria"), list) if qtype == CHOICE else descriptions == [None, None] and qtype == NOUL
    if not bare and not all(isinstance(text, str) and text for text in descriptions):
        raise ValueError(
            f"rendering='julia' needs text to describe every option, not {_show(descriptions)}. "
            "rendering='laya' can do without."
        )
    return names if bare else descriptions


def _laya(spec: dict[str, Any], qtype: int, names: list[str], descriptions: list[Any]) -> list[str]:
    """Each description after the name of its option."""
    if qtype == SCORE:
        return [f"level {name}: {_as_text(text)}" for name, text in zip(names, descriptions, strict=True)]
    if qtype == NOUL:
        labels = spec.get("labels") or {}
        if not isinstance(labels, dict) or labels.keys() - _LAYA_NOUL.keys():
            raise ValueError(f'"labels" may only have the keys "false" and "true", not {_show(labels)}.')
        descriptions = [
            _LAYA_NOUL[name] if text in (None, "") else text for name, text in zip(names, descriptions, strict=True)
        ]
        names = [labels.get(name) or name for name in names]
    return [
        name if text in (None, "") else f"{name}: {_as_text(text)}"
        for name, text in zip(names, descriptions, strict=True)
    ]


def _place(answer: Any, names: list[str], qtype: int) -> int:
    name = _as_text(answer)
    if qtype == NOUL:
        name = {"0": "false", "1": "true", "0.0": "false", "1.0": "true"}.get(name, name.lower())
    if name not in names:
        raise ValueError(f"the answer {_show(answer)} is not one of {_show(names)}.")
    return names.index(name)


def _answer(answer: Any, names: list[str], qtype: int) -> list[float]:
    """The weight of each option. A level between two is shared between them."""
    is_level = qtype == SCORE and _is_number(answer) and 0 <= answer <= len(names) - 1
    level = answer if is_level else _place(answer, names, qtype)
    return [max(0.0, 1 - abs(level - place)) for place in range(len(names))]


def _distribution(probabilities: Any, names: list[str], qtype: int) -> list[float]:
    """Renormalised. An option that is absent or null has 0, and all zeros mean no preference."""
    if isinstance(probabilities, list) and len(probabilities) == len(names):
        probabilities = dict(zip(names, probabilities, strict=True))
    if not isinstance(probabilities, dict) or not all(
        p is None or (_is_number(p) and p >= 0) for p in probabilities.values()
    ):
        raise ValueError(f'"probabilities" must give options numbers of at least 0, not {_show(probabilities)}.')
    weights = [0.0] * len(names)
    for name, probability in probabilities.items():
        if probability is not None:
            weights[_place(name, names, qtype)] += probability
    total = math.fsum(weights)
    return [weight / total if total else 1 / len(names) for weight in weights]
