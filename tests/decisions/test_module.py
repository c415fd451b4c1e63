import json
import re
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import Context, DataError, DecisionsDataModule
from datamodules.decisions import build
from datamodules.decisions.tables import text
from datamodules.testing import DataModuleContract, assert_same
from tests.decisions.helpers import ROW, WORDS, batches_of, make_tokenizer, write_rows
from tests.devices import META, watch

TOKENIZER = make_tokenizer(model_max_length=512)


class TestContract(DataModuleContract):
    @pytest.fixture
    def make(self, sample):
        return lambda **options: DecisionsDataModule(sample("decisions"), TOKENIZER, shuffle_options=True, **options)


@pytest.fixture
def make(tmp_path):
    def make(rows, split="test", **options):
        return DecisionsDataModule({split: write_rows(tmp_path / "rows.jsonl", rows)}, TOKENIZER, **options)

    return make


def test_real_batches_equal_the_references_collator(real, reference, tmp_path):
    lines = (real / "decisions/banking77_flat.jsonl").read_text(encoding="utf-8").splitlines()[:300]
    oracle, file = reference("decisions"), write_rows(tmp_path / "rows.jsonl", lines)
    rows, collate = oracle.Decisions(file), oracle.Collator(TOKENIZER, 301, 256)
    for batch in DecisionsDataModule(file, TOKENIZER, 301).train_dataloader():
        expected = collate([rows[row] for row in batch["index"].tolist()])
        assert_same({key: batch[key] for key in expected}, expected)


def test_no_real_state_is_in_two_splits(real):
    file = real / "decisions/nlupp_banking_multi.jsonl"
    records = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    states = np.array([record["state"] for record in records for _ in record["questions"]])
    module = DecisionsDataModule(file, TOKENIZER)
    parts = [set(states[module.indices(split)]) for split in ("train", "val", "test")]
    assert sum(map(len, parts)) == len(set(states))
    assert sum(len(module.indices(split)) for split in ("train", "val", "test")) == len(states) == 4176


def test_a_state_is_one_group_whatever_its_key_order_or_spelling(make):
    states = [
        {"a": 1, "b": [{"c": 2, "d": 3}]},
        {"b": [{"d": 3, "c": 2}], "a": 1},
        '{"b":[{"c":2,"d":3}],"a":1}',
        "{no",
    ]
    assert len(make([ROW | {"state": state} for state in states]).groups("test")) == 2


def test_group_by_takes_a_field_that_every_row_must_have(make):
    rows = [ROW | {"user": user} for user in (7, "7", 7.0, "ann", "x" * 99)]
    assert make(rows, group_by="user").groups("test").tolist()[:2] == ["7", "ann"]
    with pytest.raises(DataError, match="line 6: has no 'user'"):
        make([*rows, ROW], group_by="user").setup()
    assert len(make([ROW], "predict", group_by="user").indices("predict")) == 1


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(make, tmp_path, newline):
    clean = [ROW | {"state": ""}, ROW | {"state": "é\u2028😀"}]
    messy = [
        clean[0] | {"target": 1.0, "type": None, "teacher_logits": None, "extra": [1]},
        clean[1] | {"type": "Choice"},
    ]
    content = "\n".join(["# made by hand", json.dumps(messy[0]), "  ", json.dumps(messy[1], ensure_ascii=False)])
    (tmp_path / "messy.jsonl").write_text(content, encoding="utf-8-sig", newline=newline)
    module = DecisionsDataModule({"test": tmp_path / "messy.jsonl"}, TOKENIZER)
    assert_same(list(module.test_dataloader()), list(make(clean).test_dataloader()))
    assert [line for _, line in module.locations([0, 1])] == [2, 4]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("{", "not valid JSON"),
        ("[1]", "JSON object"),
        ('{"state": "a", "state": "b"}', "'state' twice"),
        ("[" * 102 + "]" * 102, "nested deeper"),
        ("[" * 100_000, "nested deeper"),
        (ROW | {"state": "\ud83d"}, "surrogate"),
        (ROW | {"state": 3}, '"state" must be'),
        (ROW | {"state": [float("nan")]}, "NaN"),
        (ROW | {"question": None}, '"question" must be'),
        (ROW | {"options": ["a"]}, "2 to 20 options"),
        (ROW | {"options": list("abcdefghijklmnopqrstu")}, "2 to 20 options"),
        (ROW | {"options": ["a", " "]}, "not blank"),
        (ROW | {"options": ["a", "[MASK]"]}, "option 1.*no tokens"),
        (ROW | {"type": ["choice"]}, '"type" must be'),
        (ROW | {"qtype": "score"}, 'no "type"'),
        (ROW | {"type": "noul"}, "ordered"),
        (ROW | {"type": "noul", "options": ["true", "false"]}, "ordered"),
        *((ROW | {"target": target}, '"target" must be') for target in (3, -1, 0.5, True, "3", "d", [1])),
        *(
            (ROW | {"teacher_logits": x}, "3 finite numbers")
            for x in ([1, 2], [1, 2, 1e39], [1, 2, 10**400], [1, 2, None])
        ),
        (ROW | {"teacher_logits": [1, 2, 3]}, 'line 1: has no "teacher_logits", which line 2'),
        ({"state": "", "questions": {"q": {}}, "expected": {"other": 1}}, "'other'"),
        ({"state": "", "questions": "{"}, '"questions" is a string that is not valid'),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "row",
)
def test_every_error_names_the_file_and_the_line(make, row, cause):
    with pytest.raises(DataError, match=rf"rows\.jsonl: (line 2: .*)?{cause}") as caught:
        make([ROW, row]).setup()
    assert "line 2" in str(caught.value)


def test_files_that_cannot_be_text_rows_are_refused(make, tmp_path, monkeypatch):
    with pytest.raises(DataError, match="holds no rows"):
        make(["# nothing"]).setup()
    module = make([ROW])
    for encoding in ("utf-16", "latin-1"):
        (tmp_path / "rows.jsonl").write_text(json.dumps(ROW | {"state": "café"}, ensure_ascii=False), encoding=encoding)
        with pytest.raises(DataError, match="line 1: is not UTF-8"):
            module.setup()
    monkeypatch.setattr(text, "MAX_RECORD", 50)
    with pytest.raises(DataError, match="line 1 is longer than the limit"):
        module.setup()


def test_teacher_padding_gets_no_probability_and_a_teacher_can_be_required(make):
    rows = [ROW | {"options": ["a", "b"], "teacher_logits": [-5, -3]}, ROW | {"teacher_logits": [1, 2, 3]}]
    (batch,) = make(rows).test_dataloader()
    assert_same(batch["teacher_logits"], torch.tensor([[-5, -3, -1e4], [1, 2, 3]]))
    with pytest.raises(DataError, match=r"line 1.*require_teacher"):
        make([ROW], "train", require_teacher=True).setup()


def test_labels_stay_in_a_batch_that_has_unlabelled_and_soft_rows(make):
    soft = {
        "state": "",
        "questions": {"q": {"type": "noul", "instructions": "?"}},
        "gold": {"q": {"probabilities": [3, 1]}},
    }
    (batch,) = make([ROW, ROW | {"target": None}, soft]).test_dataloader()
    assert batch["labels"].tolist() == [1, -100, 0]
    assert_same(batch["soft_labels"], torch.tensor([[0, 1, 0], [0, 0, 0], [0.75, 0.25, 0]]))
    with pytest.raises(DataError, match="nor has any training row"):
        make([ROW | {"target": None}], "train", fractions=(1, 0, 0)).setup("fit")


def test_truncation_is_flagged_and_logged_from_a_warm_cache_too(make, caplog):
    module = make([ROW, ROW | {"question": "a " * 300}, ROW | {"state": "a " * 600}])
    module.setup()
    (batch,) = DecisionsDataModule(module.path, TOKENIZER).test_dataloader()
    assert batch["truncated"].tolist() == [False, True, True]
    assert caplog.text.count("2 of 3 rows were truncated") == 2


def test_the_cache_follows_the_tokenizers_content_and_not_its_use(make, tmp_path):
    def ids(tokenizer):
        return next(iter(DecisionsDataModule(path, tokenizer, 300, cache_dir=tmp_path / "c").test_dataloader()))[
            "input_ids"
        ]

    path, used = make([ROW]).path, make_tokenizer()
    used("a b", truncation=True, max_length=1)
    assert torch.equal(ids(used), ids(TOKENIZER))
    assert len(list((tmp_path / "c").glob("decisions-*"))) == 1
    assert not torch.equal(ids(make_tokenizer(WORDS[::-1])), ids(TOKENIZER))


def test_chunks_and_files_join_without_a_seam(make, tmp_path, monkeypatch):
    rows = [ROW | {"state": f"{n} " * n, "options": list("abcde"[: 2 + n % 4])} for n in range(40)]
    expected = list(make(rows).test_dataloader())
    monkeypatch.setattr(build, "CHUNK_CHARACTERS", 300)
    files = [write_rows(tmp_path / "a.jsonl", rows[:7]), write_rows(tmp_path / "b.jsonl", rows[7:])]
    assert_same(list(DecisionsDataModule({"test": files}, TOKENIZER).test_dataloader()), expected)


def test_bucketing_leaves_little_padding_and_does_not_sort_the_epoch(make):
    rows = [ROW | {"state": "a " * min(450, 60 + int(n))} for n in np.random.default_rng(0).lognormal(4, 0.8, 2000)]
    padding = {}
    for bucket in (False, True):
        module = make(rows, "train", bucket_by_length=bucket, batch_size=16, fractions=(1, 0, 0))
        masks = [batch["attention_mask"] for batch in module.train_dataloader()]
        padding[bucket] = 1 - sum(mask.sum() for mask in masks) / sum(mask.numel() for mask in masks)
    assert padding[True] < 0.05 < 0.3 < padding[False]
    assert abs(np.corrcoef(range(len(masks)), [mask.shape[1] for mask in masks])[0, 1]) < 0.3


@settings(max_examples=20)
@given(st.lists(st.tuples(st.lists(st.integers(0, 9), min_size=2, max_size=6), st.booleans()), min_size=1, max_size=5))
def test_shuffled_options_equal_encoding_the_reordered_row(tmp_path_factory, shapes):
    rows = [
        ROW
        | {
            "options": [f"{n} " + "a " * size for n, size in enumerate(sizes)],
            "teacher_logits": list(range(len(sizes))),
            "type": "choice" if choice else "score",
        }
        for sizes, choice in shapes
    ]
    file = write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)
    module = DecisionsDataModule(file, TOKENIZER, head_length=40, shuffle_options=True, fractions=(1, 0, 0))
    orders = set()
    for batch in (batch for _ in range(12) for batch in module.train_dataloader()):
        for at, index in enumerate(batch["index"].tolist()):
            row, real = rows[index], batch["marker_mask"][at]
            order = batch["teacher_logits"][at][real].long().tolist()
            expected = module.encoder(row | {"options": [row["options"][n] for n in order]})
            assert batch["input_ids"][at][batch["attention_mask"][at] > 0].tolist() == expected.ids
            assert batch["marker_pos"][at][real].tolist() == expected.markers
            assert order[batch["labels"][at]] == row["target"]
            assert order == batch["option_order"][at][real].tolist()
            orders.add((index, *order))
    assert [sum(order[0] == n for order in orders) > 1 for n in range(len(rows))] == [choice for _, choice in shapes]


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 39), max_size=4), min_size=1, max_size=5), st.booleans())
def test_steps_that_are_read_together_equal_those_read_alone(steps, training):
    rows = [
        ROW | {"state": "a " * n, "options": list("abcde"[: 2 + n % 4]), "teacher_logits": list(range(2 + n % 4))}
        for n in range(40)
    ]
    source = DecisionsDataModule({"test": rows}, TOKENIZER, 45, 30, shuffle_options=True).source

    def read(steps):
        context = Context("train" if training else "val", 1, 0, np.array([*chain(*steps)], np.int64))
        return list(source.read_steps(context, [len(step) for step in steps]))

    together = read(steps)
    assert_same(together, [read([step])[0] for step in steps])
    assert all(value.is_contiguous() for batch in together for value in batch.values())


def test_a_batch_crosses_to_a_device_without_a_wait(make):
    loader = make([ROW, ROW], num_workers=0, shuffle_options=True).test_dataloader().to(META)
    batch, traffic = watch(lambda: next(iter(loader)))
    assert batch["input_ids"].device == META
    assert not traffic.waits


def desk(**criteria):
    return {"state": str(criteria), "questions": {"desk": {"instructions": "?", "criteria": criteria}}}


def test_a_null_criterion_that_could_be_padding_is_refused_until_the_user_says(make, caplog):
    def counts(rows, **options):
        return next(iter(make(rows, **options).test_dataloader()))["marker_mask"].sum(1).tolist()

    padded = [desk(a="x", b="y", c=None), desk(a=None, b="y", c="z")]
    for rendering in ("julia", "laya"):
        with pytest.raises(DataError, match=r"line \d: question 'desk'.*null.*either.*null_criteria"):
            counts(padded, rendering=rendering)
        assert counts(padded, rendering=rendering, null_criteria="padding") == [2, 2]
        assert counts(padded, rendering=rendering, null_criteria="option") == [3, 3]
    assert "null criterion" not in caplog.text
    assert counts([padded[0], padded[0], desk(a="x", c="z")], rendering="laya") == [3, 3, 2]
    assert "read as an option with no description" in caplog.text


@pytest.mark.parametrize("limit", [2048, 512])
@pytest.mark.parametrize("form", ["the card is my {:02}", "{:02} is the card"])
def test_many_options_load_with_the_head_length_that_the_error_gives(limit, form):
    options = [form.format(number) for number in range(77 if limit > 512 or form[0] == "{" else 60)]
    rows, tokenizer = (
        [{"state": f"{n}", "target": options[n]} for n in range(30)],
        make_tokenizer(model_max_length=limit),
    )
    table = {"question": "?", "options": options, "max_options": 77}
    with pytest.raises(DataError, match=r"head_length=\d+") as caught:
        batches_of(rows, tokenizer, **table)
    (problem,) = caught.value.problems
    length = int(re.search(r"head_length=(\d+)", problem)[1])
    if "a model that takes more" in problem:
        assert length > limit - 5
    else:
        (batch,) = batches_of(rows, tokenizer, head_length=length, **table)
        assert batch["labels"].tolist() == list(range(30))
        assert limit == 512 or not batch["truncated"].any()


def test_names_that_only_fit_without_their_underscores_load_as_the_error_says():
    names = [f"my_a_the_{letter}_{digit}" for letter in "bcdefg" for digit in range(10)]
    rows, table = [{"state": "a", "target": names[7]}], {"question": "?", "max_options": 77}
    with pytest.raises(DataError, match=r"underscores, \d+ would do") as caught:
        batches_of(rows, TOKENIZER, options=names, **table)
    length, spaced = int(re.search(r"(\d+) would", str(caught.value))[1]), {x: x.replace("_", " ") for x in names}
    (batch,) = batches_of(rows, TOKENIZER, options=spaced, head_length=length, **table)
    assert (batch["labels"].item(), batch["truncated"].item()) == (7, False)


def test_all_of_banking77s_intents_load(real):
    rows = [json.loads(line) for line in (real / "decisions/banking77_flat.jsonl").read_text("utf-8").splitlines()]
    table = [{"state": row["state"], "target": row["options"][row["target"]]} for row in rows[:64]]
    intents, tokenizer = (
        sorted({text for row in rows for text in row["options"]}),
        make_tokenizer(model_max_length=4096),
    )
    batch = batches_of(table, tokenizer, head_length=2048, question="?", options=intents, max_options=77)[0]
    assert batch["marker_pos"].shape == (32, 77)
    assert [intents[label] for label in batch["labels"]] == [row["target"] for row in table[:32]]


def test_answers_carry_kept_fields_names_and_keys_across_chunks(make, monkeypatch, caplog):
    monkeypatch.setattr(build, "CHUNK_ROWS", 2)
    questions = {name: {"type": "noul", "instructions": "?"} for name in ("vip", "new", "é")}
    rows = [{"state": "a", "no": 7, "tags": ["x"], "questions": questions}, ROW, desk(p="x", q="y") | {"no": "z"}]
    module = make(rows, columns={"id": "no"}, keep=["id", "tags", "typo"])
    answers = module.answers(range(5), torch.tensor([[0.25, 0.75, 0]] * 5))
    assert [(x.get("id"), x["question"], x["answer"], x["line"]) for x in answers] == [
        *((7, name, "true", 1) for name in questions),
        (None, "which?", "b", 2),
        ("z", "desk", "q", 3),
    ]
    assert (answers[2]["tags"], answers[4]["probabilities"]) == (["x"], {"p": 0.25, "q": 0.75})
    assert "No record has 'typo'" in caplog.text
