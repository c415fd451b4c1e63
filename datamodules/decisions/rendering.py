"""How the criteria of a question become the text of its options, for each of the two model families.

Faults are plain `ValueError`s, to which the caller adds the file and the line.
"""

from typing import Any

from datamodules.decisions.questions import CHOICE, NOUL, QTYPES, SCORE, Question
from datamodules.decisions.values import as_text, is_absent, show, without_nulls

RENDERINGS = ("julia", "laya")
NULL_CRITERIA = ("padding", "option")
NULL_ADVICE = (
    "That is either an option with no description, or the padding of a table export. "
    "Pass null_criteria='option' or 'padding' to say which."
)
_LAYA_NOUL = {"false": "no, the statement does not hold", "true": "yes, the statement holds"}


def render(state: str, name: str, spec: dict[str, Any], qtype: int, rendering: str, nulls: str | None) -> Question:
    """The unlabelled question that `spec` describes. `nulls` is the `null_criteria` argument."""
    criteria: Any = spec.get("criteria")
    instructions = spec.get("instructions")
    has_keys = qtype == CHOICE and isinstance(criteria, dict)
    if has_keys and nulls == "padding":
        criteria = without_nulls(criteria)
    keys, descriptions = _keys_and_descriptions(criteria, qtype)
    null_keys = None
    if has_keys and nulls is None:
        null_keys = [key for key, text in zip(keys, descriptions, strict=True) if text is None]
    if rendering == "laya":
        instructions = _laya_instructions(instructions)
        options = _laya_options(spec, qtype, keys, descriptions)
    elif null_keys:
        raise ValueError(
            f"the criterion {show(null_keys[0])} is null. {NULL_ADVICE} With rendering='laya', options need no text."
        )
    else:
        options = _julia_options(qtype, keys, descriptions)
    if not isinstance(instructions, str):
        raise ValueError(f'"instructions" must be text, not {show(instructions)}.')
    return Question(state, name, instructions, qtype, options, keys, null_keys=null_keys)


def _keys_and_descriptions(criteria: Any, qtype: int) -> tuple[list[str], list[Any]]:
    """The key by which answers know each option, and its description or None."""
    if qtype == NOUL:
        given = {} if is_absent(criteria) else criteria
        if isinstance(given, dict):
            given = {str(key).lower(): text for key, text in without_nulls(given).items()}
        if not isinstance(given, dict) or given.keys() - _LAYA_NOUL.keys():
            raise ValueError(f'noul "criteria" may only have the keys "false" and "true", not {show(criteria)}.')
        return list(_LAYA_NOUL), [given.get(key) for key in _LAYA_NOUL]
    if qtype == CHOICE and isinstance(criteria, dict):
        return list(criteria), list(criteria.values())
    if not isinstance(criteria, list):
        kind = "an object or a list" if qtype == CHOICE else "a list of levels"
        raise ValueError(f'{QTYPES[qtype]} "criteria" must be {kind}, not {show(criteria)}.')
    if None in criteria:
        raise ValueError(f'entry {criteria.index(None)} of its "criteria" is null.')
    if qtype == SCORE:
        return [str(level) for level in range(len(criteria))], criteria
    return [as_text(key) for key in criteria], [None] * len(criteria)


def _julia_options(qtype: int, keys: list[str], descriptions: list[Any]) -> list[str]:
    """Descriptions alone. An option of a choice that has none is shown by its key."""
    if qtype == CHOICE:
        descriptions = [key if text is None else text for key, text in zip(keys, descriptions, strict=True)]
    if qtype == NOUL and descriptions == [None, None]:
        return keys
    if not all(isinstance(text, str) and text for text in descriptions):
        raise ValueError(
            f"rendering='julia' needs text to describe every option, not {show(descriptions)}. "
            "rendering='laya' can do without."
        )
    return descriptions


def _laya_instructions(instructions: Any) -> str:
    if instructions is None or instructions in ([], {}) or not (text := as_text(instructions)).strip():
        raise ValueError(f'"instructions" must say what to answer, not {show(instructions)}.')
    return text


def _laya_options(spec: dict[str, Any], qtype: int, keys: list[str], descriptions: list[Any]) -> list[str]:
    """Each description after the name of its option."""
    labels, names = spec.get("labels"), keys
    if qtype != NOUL and not is_absent(labels):
        raise ValueError('has "labels", which only a noul question takes.')
    if qtype == SCORE:
        return [f"level {key}: {as_text(text)}" for key, text in zip(keys, descriptions, strict=True)]
    if qtype == NOUL:
        names = keys if is_absent(labels) else _noul_labels(labels)
        descriptions = [
            _LAYA_NOUL[key] if text in (None, "") else text for key, text in zip(keys, descriptions, strict=True)
        ]
    elif isinstance(listed := spec["criteria"], list):
        if any(isinstance(key, dict | list) for key in listed) or len(set(listed)) < len(listed):
            raise ValueError(f'a list of "criteria" must hold distinct texts or numbers, not {show(listed)}.')
        names = [str(key) for key in listed]  # Laya shows true as Python does
    return [
        name if text in (None, "") else f"{name}: {as_text(text)}"
        for name, text in zip(names, descriptions, strict=True)
    ]


def _noul_labels(labels: Any) -> list[str]:
    if isinstance(labels, dict) and without_nulls(labels).keys() == _LAYA_NOUL.keys():
        names = [labels[key].strip() if isinstance(labels[key], str) else "" for key in _LAYA_NOUL]
        if all(names) and names[0] != names[1]:
            return names
    raise ValueError(f'"labels" must give "false" and "true" two different texts, not {show(labels)}.')


def reorder(question: Question, order: Any) -> None:
    """Applies Laya's `option_order`, in which slot `s` shows option `order[s]`. Keys and labels follow."""
    count = len(question.options)
    if not isinstance(order, list) or any(type(x) is not int for x in order) or sorted(order) != list(range(count)):
        raise ValueError(f'"option_order" must hold each of 0 to {count - 1} once, not {show(order)}.')
    question.options, question.keys = [question.options[x] for x in order], [question.keys[x] for x in order]
    if question.soft is not None:
        question.soft = [question.soft[x] for x in order]
    if question.label is not None:
        question.label = order.index(question.label)
