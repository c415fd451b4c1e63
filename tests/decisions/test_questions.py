import json

import pytest

from datamodules.decisions.questions import questions_in


def one(spec, rendering="julia", **answers):
    answers = {field: {"q": answer} for field, answer in answers.items()}
    (question,) = questions_in({"state": "", "questions": {"q": {"instructions": "?", **spec}}, **answers}, rendering)
    return question


CHOICE = {"type": "choice", "criteria": {"a": "first", "b": "second"}}
SCORE = {"type": "score", "criteria": ["low", "mid", "high"]}
NOUL = {"type": "noul"}


@pytest.mark.parametrize(
    ("spec", "julia", "laya"),
    [
        (CHOICE, ["first", "second"], ["a: first", "b: second"]),
        ({"criteria": ["a", "b"]}, ["a", "b"], ["a", "b"]),
        ({"criteria": {"a": None, "b": {"k": "é"}}}, None, ["a", 'b: {"k": "é"}']),
        (SCORE, ["low", "mid", "high"], ["level 0: low", "level 1: mid", "level 2: high"]),
        (NOUL, ["false", "true"], ["false: no, the statement does not hold", "true: yes, the statement holds"]),
        (
            NOUL | {"criteria": {"true": "y", "false": "n"}, "labels": {"true": "A", "false": "B"}},
            ["n", "y"],
            ["B: n", "A: y"],
        ),
        (NOUL | {"criteria": {"true": "y"}}, None, ["false: no, the statement does not hold", "true: y"]),
    ],
)
def test_each_rendering(spec, julia, laya):
    assert one(spec, "laya").options == laya
    if julia is None:
        with pytest.raises(ValueError, match="rendering='laya'"):
            one(spec)
    else:
        assert one(spec).options == julia


@pytest.mark.parametrize(
    ("spec", "answers", "label", "soft"),
    [
        (CHOICE, {}, None, None),
        (CHOICE, {"expected": "b"}, 1, None),
        (NOUL, {"expected": False}, 0, None),
        (NOUL, {"expected": "True"}, 1, None),
        (SCORE, {"expected": 2.0}, 2, None),
        (SCORE, {"expected": 0.75}, 1, [0.25, 0.75, 0]),
        (CHOICE, {"gold": {"probabilities": {"b": 3, "a": 1}}}, 1, [0.25, 0.75]),
        (CHOICE, {"gold": {"probabilities": {"b": 3, "a": 1}, "label": "a"}}, 0, [0.25, 0.75]),
        (NOUL, {"gold": {"probabilities": {"true": 0, "false": 0}}}, 0, [0.5, 0.5]),
        (SCORE, {"gold": {"probabilities": {"2": 0.5, "0": None}, "label": "2"}}, 2, [0, 0, 1]),
    ],
)
def test_hard_and_soft_labels(spec, answers, label, soft):
    question = one(spec, **answers)
    assert (question.label, question.soft) == (label, soft)


@pytest.mark.parametrize(
    ("spec", "answers", "cause"),
    [
        (CHOICE, {"expected": "c"}, "not one of"),
        (SCORE, {"expected": 2.5}, "not one of"),
        (NOUL | {"criteria": {"yes": "praise", "no": "complaint"}}, {}, "only have the keys"),
        (CHOICE, {"gold": {"probabilities": {"a": -1}}}, "at least 0"),
        (CHOICE, {"gold": {"probabilities": {"z": 1}}}, "not one of"),
        ({"type": "score", "criteria": {"a": "b"}}, {}, "list of levels"),
    ],
)
def test_a_bad_question_is_named(spec, answers, cause):
    with pytest.raises(ValueError, match=f"question 'q': .*{cause}"):
        one(spec, **answers)


def test_fields_may_be_json_strings():
    record = {"state": {"k": 1}, "questions": {"q": CHOICE | {"instructions": "?"}}, "gold": {"q": {"label": "b"}}}
    assert questions_in({key: json.dumps(x) for key, x in record.items()}, "laya") == questions_in(record, "laya")
