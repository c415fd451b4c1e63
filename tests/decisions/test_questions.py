import json

import pytest

from datamodules.decisions.records import Cells, RecordParser


def questions_in(record, rendering="julia", **options):
    parser = RecordParser(rendering, **options)
    return parser(parser.fields(record))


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


@pytest.mark.parametrize(
    ("spec", "probabilities", "soft"),
    [
        (NOUL, {"true": 0.1}, [0.9, 0.1]),
        (NOUL, {"false": 0.25, "true": None}, [0.25, 0.75]),
        (NOUL, {"Yes": 0}, [1, 0]),
        (NOUL, {"true": "0.25"}, [0.75, 0.25]),
        ({"criteria": ["yes", "no"]}, {"yes": 0.25}, [0.25, 0.75]),
        (CHOICE, {"a": 0.25}, [1, 0]),
        (NOUL, {"true": None, "false": None}, None),
    ],
)
def test_a_lone_probability_of_yes_or_no_implies_the_other(spec, probabilities, soft):
    assert one(spec, gold={"probabilities": probabilities, "label": None}).soft == soft
    assert one(spec, gold=probabilities).soft == soft


@pytest.mark.parametrize(
    ("spec", "answer", "label"),
    [
        (NOUL, " Yes ", 1),
        (NOUL, "no", 0),
        (NOUL, 1.0, 1),
        (NOUL, " ", None),
        (SCORE, "1.75", 2),
        ({"criteria": [2, 1]}, 1.0, 1),
        ({"criteria": [2, 1]}, "2", 0),
        ({"criteria": [False, True]}, "True", 1),
        ({"criteria": ["only"]}, "only", 0),
    ],
)
def test_the_answers_that_laya_takes(spec, answer, label):
    assert one(spec, "laya", expected=answer).label == label


def test_laya_shows_structured_instructions_bare_keys_labels_and_a_given_order_as_it_serves_them():
    assert one(NOUL | {"instructions": {"ask": "é?"}}, "laya").text == '{"ask": "é?"}'
    assert one({"criteria": [True, 2.5]}, "laya").options == ["True", "2.5"]
    assert one({"criteria": {"a": 0, "b": False, "c": ""}}, "laya").options == ["a: 0", "b: false", "c"]
    assert one(NOUL | {"labels": {"true": " A ", "false": "B"}}, "laya").options[1].startswith("A: yes")
    question = one(SCORE | {"option_order": [2, 0, 1]}, "laya", expected=1.75)
    assert (question.keys, question.options[0]) == (["2", "0", "1"], "level 2: high")
    assert (question.label, question.soft) == (0, [0.75, 0, 0.25])


@pytest.mark.parametrize(
    ("spec", "answers", "cause"),
    [
        (NOUL | {"instructions": " "}, {}, "must say what"),
        (NOUL | {"instructions": []}, {}, "must say what"),
        (NOUL | {"labels": {"true": "A"}}, {}, "two different texts"),
        (NOUL | {"labels": {"true": "A", "false": "A "}}, {}, "two different texts"),
        (CHOICE | {"labels": {"true": "A", "false": "B"}}, {}, "only a noul"),
        (CHOICE | {"option_order": [0, 0]}, {}, "each of 0 to 1 once"),
        ({"criteria": [1, 1.0]}, {}, "distinct"),
        ({"criteria": ["a", ["b"]]}, {}, "distinct texts or numbers"),
        (SCORE | {"criteria": ["low", None]}, {}, "is null"),
        (NOUL, {"expected": 0.5}, "not one of"),
        (SCORE, {"expected": True}, "not one of"),
        (NOUL, {"gold": {"probabilities": {"true": 80}}}, "at most 1"),
        (NOUL, {"gold": {"probabilities": {"true": float("nan")}}}, "at least 0"),
        (NOUL, {"gold": {"p": 0.8}}, '"probabilities" or "label"'),
    ],
)
def test_what_laya_would_refuse_is_refused(spec, answers, cause):
    with pytest.raises(ValueError, match=cause):
        one(spec, "laya", **answers)


def test_only_laya_keeps_the_end_of_a_state_and_only_of_a_list():
    def keeps_end(state, rendering):
        return questions_in({"state": state, "question": "?", "options": ["a", "b"]}, rendering)[0].keep_end

    assert [keeps_end(["a"], "laya"), keeps_end(["a"], "julia"), keeps_end('["a"]', "laya")] == [True, False, False]


STARS = ["1", "2", "3"]


@pytest.mark.parametrize(
    ("record", "shared", "label"),
    [
        ({"options": ["a", "b"], "target": "b"}, None, 1),
        ({"options": ["a", "b"], "target": " 1.0"}, None, 1),
        ({"options": ["US", "us"], "target": "us"}, None, 1),
        ({"options": STARS, "target": 1}, None, 1),
        ({"options": STARS, "target": "1"}, None, 0),
        ({"options": ["off", "on"], "type": " Noul ", "target": "yes"}, None, 1),
        ({"target": 1}, ["a", "b"], 1),
        ({"target": 1}, STARS, 0),
        ({"target": "3.0"}, range(1, 4), 2),
        ({"target": True}, ["yes", "no"], 0),
        ({"target": "k", "type": "email"}, {"j": "first", "k": "second"}, 1),
        ({"target": float("nan")}, ["a", "b"], None),
    ],
)
def test_a_target_is_an_options_text_or_its_number(record, shared, label):
    assert questions_in({"state": ""} | record, question="?", options=shared)[0].label == label


def test_a_target_that_could_mean_two_options_is_refused():
    with pytest.raises(ValueError, match="text of option 0 and the number of option 1"):
        questions_in(Cells(state="", options=json.dumps(STARS), target="1"), question="?")
    with pytest.raises(ValueError, match="since these are numbers"):
        questions_in({"state": "", "target": 0}, question="?", options=STARS)


def test_a_column_is_read_only_as_the_field_that_names_it():
    record = {"question": "my card", "state": "Ohio", "options": 3, "answer": "b"}
    columns = {"state": "question", "target": "answer", "options": None}
    (question,) = questions_in(record, columns=columns, question="?", options=["a", "b"])
    assert (question.state, question.text, question.label) == ("my card", "?", 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"columns": {"text": "state"}}, "a key of columns must be one of 'state'"),
        ({"options": {"a", "b"}}, "must be a list"),
        ({"options": "ab"}, "must be a list"),
        ({"options": range(21)}, "Pass max_options=21"),
        ({"keep": ["answer"]}, "under another name"),
        ({"question": ""}, "not blank"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        RecordParser(**arguments)
