"""The one parser of records, whatever format they came in.

Faults are plain `ValueError`s, to which the caller adds the file and the line.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from datamodules.core.errors import DataError, listed, one_of, whole
from datamodules.decisions.answers import label_question, place_by_name, target_place
from datamodules.decisions.questions import CHOICE, MAX_OPTIONS, MIN_OPTIONS, NOUL, QTYPES, Question
from datamodules.decisions.rendering import NULL_CRITERIA, RENDERINGS, render, reorder
from datamodules.decisions.values import as_text, is_absent, is_number, parse, show

FIELDS = ("state", "question", "options", "target", "type", "qtype", "teacher_logits", "questions", "expected", "gold")
"""The fields of a record that the parser reads."""
PREDICTED = ("index", "split", "file", "line", "question", "type", "answer", "probabilities", "truncated")
"""The keys that a prediction has of its own, so that no kept field may have them."""

_state_text = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode

Options = Sequence[str | int | float] | Mapping[str | int, str]


class Cells(dict[str, Any]):
    """A record from a CSV file, in which every value is text."""


class RecordParser:
    """Turns a record, flat or with several questions, into validated questions.

    `DecisionsDataModule` describes the arguments.
    """

    def __init__(
        self,
        rendering: str = "julia",
        columns: Mapping[str, str | None] | None = None,
        question: str | None = None,
        options: Options | None = None,
        max_options: int = MAX_OPTIONS,
        keep: str | Sequence[str] | None = "id",
        null_criteria: str | None = None,
    ) -> None:
        self.rendering = one_of("rendering", rendering, RENDERINGS)
        self.max_options = whole("max_options", max_options, MIN_OPTIONS)
        self.null_criteria = None if null_criteria is None else one_of("null_criteria", null_criteria, NULL_CRITERIA)
        self.keep = _checked_keep(keep)
        self.columns = _checked_columns(columns, self.keep)
        if question is not None and (not isinstance(question, str) or not question.strip()):
            raise ValueError(f"question must be text that is not blank, not {question!r}.")
        self.question, self.options = question, None if options is None else _checked_options(options)
        self._shared = None if self.options is None else self._shared_question(self.options)
        taken = set(self.columns.values())
        self._column_of = {field: self.columns.get(field, None if field in taken else field) for field in FIELDS}

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments, as plain values."""
        names = ("rendering", "columns", "question", "options", "max_options", "keep", "null_criteria")
        return {name: getattr(self, name) for name in names}

    def column(self, field: str) -> str | None:
        """The column that holds a field of ours, or one that is kept or grouped by."""
        return self._column_of[field] if field in FIELDS else self.columns.get(field, field)

    def wanted(self, *more: str) -> list[str]:
        """The columns that are read: those of our fields, the kept ones and `more`, under either name."""
        fields = [*FIELDS, *self.keep, *more]
        return [name for name in dict.fromkeys([*map(self.column, fields), *fields]) if name is not None]

    def class_targets(self, names: list[str]) -> list[Any]:
        """The target that each number of a Hugging Face `ClassLabel` stands for.

        It is the class's name if the options are the names, so that they may be in any order, and else the number.
        """
        places = [place_by_name(name, self._shared.keys) if self._shared else None for name in names]
        by_name = None not in places or any(place not in (None, number) for number, place in enumerate(places))
        return names if by_name else list(range(len(names)))

    def fields(self, record: Any) -> dict[str, Any]:
        """The record under our names. One that lacks a mapped column may use our name for it."""
        if not isinstance(record, dict):
            raise ValueError(f"must be a JSON object, not {show(record)}.")
        if not self.columns:
            return record
        fields = type(record)(record)
        for column in self.columns.values():
            if column in FIELDS and self._column_of[column] != column:
                fields.pop(column, None)
        for field, column in self.columns.items():
            if column is None:
                fields.pop(field, None)
            elif column in record:
                fields[field] = record[column]
        return fields

    def kept(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The fields to carry into predictions, of those that are present."""
        return {name: fields[name] for name in self.keep if name in fields and not is_absent(fields[name])}

    def __call__(self, fields: dict[str, Any]) -> list[Question]:
        """The questions of one record, in order, given its `fields`."""
        state = fields.get("state")
        text = state if isinstance(state, str) else self._serialized(fields)
        several = fields.get("questions")
        padding = is_absent(several) and (self._shared is not None or not isinstance(several, dict))
        if padding or not is_absent(fields.get("options")):
            questions = [self._flat(fields, text)]
        else:
            questions = self._several(fields, text)
        if self.rendering == "laya" and isinstance(state, list):  # a conversation, whose last turn matters most
            for question in questions:
                question.keep_end = True
        return questions

    def _serialized(self, fields: dict[str, Any]) -> str:
        if "state" not in fields:
            raise ValueError(missing_state(self.column("state"), [name for name in fields if name not in self.columns]))
        if not isinstance(state := fields["state"], dict | list):
            raise ValueError(f'"state" must be text, an object or a list, not {show(state)}.')
        try:
            return _state_text(state)
        except ValueError:
            raise ValueError('"state" holds NaN or an infinite number, which JSON does not allow.') from None

    def _shared_question(self, options: list[str] | dict[str, str]) -> Question:
        try:
            shared = render("", "", {"criteria": options, "instructions": "?"}, CHOICE, self.rendering, "option")
            self._check_options(shared.options, CHOICE)
        except ValueError as error:
            raise DataError(f"The options argument {error}") from None
        return shared

    def _flat(self, fields: dict[str, Any], state: str) -> Question:
        text, options = fields.get("question"), fields.get("options")
        if self.question is not None and is_absent(text):
            text = self.question
        if not isinstance(text, str):
            advice = " Pass question= to ask every row the same." * (text is None)
            raise ValueError(f'"question" must be text, not {show(text)}.{advice}')
        shared = self._shared if self._shared is not None and is_absent(options) else None
        if shared is not None:
            # A plain table may well have a column "type" that means something else.
            stated = "type" in self.columns or str(fields.get("type")).strip().lower() in QTYPES
            question = Question(state, None, text, _qtype(fields) if stated else CHOICE, shared.options, shared.keys)
            if question.qtype == NOUL:
                self._check_options(shared.keys, NOUL)
        else:
            qtype, options = _qtype(fields), _unpacked(options, "options")
            self._check_options(options, qtype)
            question = Question(state, None, text, qtype, options, options)
        if not is_absent(target := fields.get("target")):
            untyped = isinstance(fields, Cells)
            question.label = target_place(target, question, shared_options=shared is not None, untyped=untyped)
        if (teacher := _unpacked(fields.get("teacher_logits"), "teacher_logits")) is not None:
            count = len(question.options)
            if not isinstance(teacher, list) or len(teacher) != count or not all(map(is_number, teacher)):
                raise ValueError(
                    f'"teacher_logits" must be {count} finite numbers, one an option, not {show(teacher)}.'
                )
            question.teacher = teacher
        return question

    def _several(self, fields: dict[str, Any], state: str) -> list[Question]:
        specs, expected, gold = (_by_question(fields, field) for field in ("questions", "expected", "gold"))
        if unknown := (expected.keys() | gold.keys()) - specs.keys():
            raise ValueError(f'has an answer for {show(min(unknown))}, which is not among its "questions".')
        if not specs:
            raise ValueError('"questions" is empty.')
        laya, questions = self.rendering == "laya", []
        for name, spec in specs.items():
            try:
                if not isinstance(spec, dict):
                    raise ValueError(f"must be an object with a type and instructions, not {show(spec)}.")
                question = render(state, name, spec, _qtype(spec), self.rendering, self.null_criteria)
                self._check_options(question.options, question.qtype, 1 if laya else MIN_OPTIONS)
                label_question(question, expected.get(name), gold.get(name))
                if laya and spec.get("option_order") is not None:
                    reorder(question, spec["option_order"])
            except ValueError as error:
                raise ValueError(f"question {show(name)}: {error}") from None
            questions.append(question)
        return questions

    def _check_options(self, options: Any, qtype: int, least: int = MIN_OPTIONS) -> None:
        if not isinstance(options, list) or not least <= len(options) <= self.max_options:
            wanted = f"needs a list of {least} to {self.max_options} options"
            if isinstance(options, list) and len(options) > least:
                raise ValueError(f"{wanted}, and has {len(options)}. Pass max_options={len(options)}.")
            advice = " Pass options= to give every row the same." * (options is None)
            raise ValueError(f"{wanted}, not {show(options)}.{advice}")
        try:
            all_text = all(map(str.strip, options))
        except TypeError:
            all_text = False
        if not all_text:
            wrong = next(option for option in options if not isinstance(option, str) or not option.strip())
            raise ValueError(f"needs options of text that is not blank, not {show(wrong)}.")
        if qtype == NOUL and (len(options) != 2 or [x.strip().lower() for x in options] == ["true", "false"]):
            raise ValueError(f"noul options must be two, ordered [false, true], not {show(options)}.")


def missing_state(column: str | None, present: list[str]) -> str:
    return (
        f"has no {column or 'state'!r}, only {show_names(present)}. "
        "Name the one that holds the text, as in columns={'state': 'text'}."
    )


def show_names(names: list[str]) -> str:
    return ", ".join(map(show, names[:20])) + ", ..." * (len(names) > 20) or "nothing"


def _unpacked(value: Any, field: str) -> Any:
    """A list or an object may come as a string of JSON, as it must in a CSV file."""
    if value is None or type(value) in (list, dict):
        return value
    if is_absent(value):
        return None
    try:
        return parse(value) if isinstance(value, str) else value
    except ValueError as error:
        cause = str(error).removesuffix(" Each record takes one line.")
        if value.startswith(("['", "{'")):
            cause = "is Python's notation, as pandas' to_csv writes it, not JSON. Save the table as Parquet or JSONL."
        raise ValueError(f'"{field}" is a string that {cause}') from None


def _by_question(fields: dict[str, Any], field: str) -> dict[str, Any]:
    value = _unpacked(fields.get(field), field) or {}
    if not isinstance(value, dict):
        raise ValueError(f'"{field}" must be an object keyed by question, not {show(value)}.')
    return {name: entry for name, entry in value.items() if not is_absent(entry)}


def _qtype(fields: Mapping[str, Any]) -> int:
    name = fields.get("type")
    if isinstance(name, str) and (word := name.strip().lower()) in QTYPES:
        return QTYPES.index(word)
    if not is_absent(name):
        raise ValueError(f'"type" must be one of {", ".join(QTYPES)}, not {show(name)}.')
    if not is_absent(qtype := fields.get("qtype")) and qtype not in ("choice", CHOICE, str(CHOICE)):
        raise ValueError(f'has "qtype" but no "type". Name the field "type", with one of {", ".join(QTYPES)}.')
    return CHOICE


def _checked_keep(keep: Any) -> list[str]:
    names = [] if keep is None else listed(keep)
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"keep must be the names of fields, not {keep!r}.")
    if taken := [name for name in names if name in PREDICTED]:
        raise ValueError(
            f"keep names {taken[0]!r}, which a prediction has of its own. Keep it under another name, as in "
            f"columns={{'my_{taken[0]}': {taken[0]!r}}}, keep='my_{taken[0]}'."
        )
    return names


def _checked_columns(columns: Any, keep: list[str]) -> dict[str, str | None]:
    if columns is None:
        return {}
    if not isinstance(columns, Mapping) or not all(isinstance(name, str | None) for name in columns.values()):
        raise ValueError(f"columns must map our fields to a table's, as in {{'state': 'text'}}, not {columns!r}.")
    for field in columns:
        one_of("a key of columns", field, [*FIELDS, *keep])
    return dict(columns)


def _checked_options(options: Any) -> list[str] | dict[str, str]:
    """As plain text. A set is refused, since its order changes from run to run."""
    options = options.tolist() if hasattr(options, "tolist") else options
    if isinstance(options, Mapping) and all(isinstance(text, str) for text in options.values()):
        return {_key_text(key): str(text) for key, text in options.items()}
    if isinstance(options, list | tuple | range):
        return [_key_text(key) for key in options]
    raise ValueError(f"options must be a list of texts, or a dict from each key to its text, not {show(options)}.")


def _key_text(key: Any) -> str:
    key = key.item() if hasattr(key, "item") else key  # a NumPy scalar
    if not isinstance(key, str | int | float) or key != key:
        raise ValueError(f"Each of options must be text or a number, not {show(key)}.")
    return as_text(key)
