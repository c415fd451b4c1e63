import bz2
import csv
import gzip
import io
import json
import pickle
import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError, DecisionsDataModule
from datamodules.decisions.records import RecordParser
from datamodules.decisions.tables import text
from datamodules.decisions.tables.files import table_of
from datamodules.testing import assert_same
from tests.decisions.helpers import ROW, batches_of, make_tokenizer, write_rows

TOKENIZER = make_tokenizer(model_max_length=512)
TABLE = [
    {"id": "007", "text": 'my card, "the" card; lost', "intent": "lost card"},
    {"id": "8", "text": "é\ntwo\tlines", "intent": "refund"},
    {"id": "9", "text": "NA", "intent": None},
]
PLAIN = {"columns": {"state": "text", "target": "intent"}, "question": "which?", "options": ["refund", "lost card"]}
FLAT = [
    {"state": row["text"], "question": "which?", "options": PLAIN["options"], "target": target}
    for row, target in zip(TABLE, (1, 0, None), strict=True)
]
DESK = {"type": "choice", "instructions": "desk?", "criteria": {"post": "parcels", "bills": "invoices"}}
VIP = {"type": "noul", "instructions": "vip?", "criteria": {"true": "gold", "false": "free"}}
SEVERAL = [
    {"state": {"plan": "pro"}, "questions": {"desk": DESK}, "gold": {"desk": {"probabilities": {"post": 0.5}}}},
    {"state": {"seats": 3}, "questions": {"vip": VIP}, "gold": {"vip": {"label": "true"}}},
]


def as_csv(rows=TABLE, header=None, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header or rows[0], *(row.values() for row in rows)])
    return out.getvalue()


def written(file, content):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return batches_of(write_rows(tmp_path_factory.mktemp("clean") / "flat.jsonl", FLAT), TOKENIZER)


@pytest.fixture(scope="module")
def datasets():
    return pytest.importorskip("datasets")


LINES = "".join(json.dumps(row) + "\n" for row in TABLE)
FILES = {
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.JSONL.bz2": bz2.compress(LINES.encode()),
    "lines.json": LINES,
    "array.json": json.dumps(TABLE),
    "array.jsonl": json.dumps(TABLE, indent=1),
    "indented.json": "\ufeff" + json.dumps(TABLE, indent=2).replace("\n", "\r\n"),
    "a.csv": as_csv(),
    "a.csv.gz": gzip.compress(as_csv().encode()),
    "a.tsv": as_csv(delimiter="\t"),
    "spreadsheet.csv": "\ufeff" + as_csv(header=["ID", " Text", "INTENT"], delimiter=";") + ";;\r\n\r\n",
    "titled.csv": "sep=;\nTickets, May;;\n;;\n" + as_csv(delimiter=";", lineterminator="\r", quoting=csv.QUOTE_ALL),
    "joined.csv": as_csv(TABLE[:1]) + "\ufeff" + as_csv(TABLE[1:]),
    "wrapped.csv": as_csv([row | {"a\nnote": ""} for row in TABLE]),
    "typed.csv": as_csv().replace("lost card", " Lost_Card "),
}


@pytest.mark.parametrize("name", FILES)
def test_every_text_format_gives_the_same_rows(name, clean, tmp_path):
    written(tmp_path / name, FILES[name])
    module = DecisionsDataModule({"test": tmp_path}, TOKENIZER, **PLAIN)
    assert_same(list(module.test_dataloader()), clean)
    assert module.answers([0], [[0.25, 0.75]])[0]["id"] == "007"


def test_parquet_and_data_in_python_give_the_same_rows(clean, tmp_path, datasets):
    pq.write_table(pa.Table.from_pylist(TABLE), tmp_path / "a.parquet", row_group_size=2)
    frame, before = pd.DataFrame(TABLE).set_index("id"), json.dumps(TABLE)
    shuffled = datasets.Dataset.from_list(TABLE[::-1]).select([2, 1, 0]).with_format("numpy")
    for data in (tmp_path / "a.parquet", TABLE, frame, frame.convert_dtypes(), frame.astype("category"), shuffled):
        module = DecisionsDataModule({"test": data}, TOKENIZER, **PLAIN)
        assert_same(list(module.test_dataloader()), clean)
        assert module.answers([0], [[0.25, 0.75]])[0]["id"] == "007"
    assert json.dumps(TABLE) == before
    assert_same(batches_of(pa.Table.from_pylist(FLAT).to_pandas(), TOKENIZER), clean)  # arrays, floats and NaN
    flat_csv = as_csv([row | {"options": json.dumps(row["options"])} for row in FLAT])
    assert_same(batches_of(written(tmp_path / "flat.csv", flat_csv), TOKENIZER), clean)


def test_the_nulls_that_arrow_pads_nested_records_with_are_absent(tmp_path, datasets):
    records = json.loads(json.dumps(SEVERAL, sort_keys=True))  # older releases of pyarrow sort the fields they infer
    padded = datasets.Dataset.from_list(records)
    assert padded[0]["state"] == {"plan": "pro", "seats": None}
    pq.write_table(padded.data.table, tmp_path / "a.parquet")
    expected = batches_of(records, TOKENIZER)
    for data in (padded, tmp_path / "a.parquet"):
        assert_same(batches_of(data, TOKENIZER), expected)
    exported = [row | {"state": record["state"]} for row, record in zip(padded, records, strict=True)]
    assert_same(batches_of(write_rows(tmp_path / "a.jsonl", exported), TOKENIZER), expected)


def test_arrow_maps_dates_and_json_become_plain_values(tmp_path):
    criteria = pa.array([[("post", "parcels"), ("bills", "invoices")]], pa.map_(pa.string(), pa.string()))
    desk = pa.StructArray.from_arrays([pa.array(["desk?"]), criteria], ["instructions", "criteria"])
    columns = {
        "state": pa.array(['{"a":1}'], pa.json_()),
        "questions": pa.StructArray.from_arrays([desk], ["desk"]),
        "id": pa.array([0], pa.date32()),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    module = DecisionsDataModule({"test": tmp_path}, TOKENIZER)
    assert_same(
        list(module.test_dataloader()), batches_of([{"state": {"a": 1}, "questions": {"desk": DESK}}], TOKENIZER)
    )
    assert module.answers([0], [[1, 0]])[0]["id"] == "1970-01-01"


def test_class_labels_follow_their_names_and_minus_one_is_no_label(clean, tmp_path, datasets):
    rows = [row | {"intent": number} for row, number in zip(TABLE, (0, 1, -1), strict=True)]
    features = {"id": datasets.Value("string"), "text": datasets.Value("string")}
    features["intent"] = datasets.ClassLabel(names=["lost_card", "refund"])
    dataset = datasets.Dataset.from_list(rows, features=datasets.Features(features))
    pq.write_table(dataset.data.table, tmp_path / "a.parquet")
    for data in (dataset, tmp_path / "a.parquet"):
        assert_same(batches_of(data, TOKENIZER, **PLAIN), clean)
    (batch,) = batches_of(dataset, TOKENIZER, **PLAIN | {"options": ["it is gone", "pay me back"]})
    assert batch["labels"].tolist() == [0, 1, -100]


def test_data_in_python_stays_out_of_checkpoints_and_mixes_with_files(tmp_path, datasets):
    rows = [ROW | {"state": f"secret {n}"} for n in range(6)]
    splits = {"validation": datasets.Dataset.from_list(rows[4:5]), "train": rows[:4]}
    module = DecisionsDataModule(splits | {"test": write_rows(tmp_path / "a.jsonl", rows[5:])}, TOKENIZER)
    assert [module.indices(split).tolist() for split in ("train", "val", "test")] == [[0, 1, 2, 3], [4], [5]]
    assert module.locations([1, 5]) == [("<train list>", 2), (str(tmp_path / "a.jsonl"), 1)]
    assert "secret" not in repr(module.hparams)
    assert_same(list(pickle.loads(pickle.dumps(module)).val_dataloader()), list(module.val_dataloader()))


def test_the_cache_follows_the_content_of_data_and_the_order_of_options():
    def labels(rows, **options):
        return batches_of(rows, TOKENIZER, **options)[0]["labels"].tolist()

    assert [labels([ROW]), labels([ROW | {"target": 2}])] == [[1], [2]]
    row, options = {"state": "", "target": "x"}, {"x": "a", "y": "b"}
    assert [labels([row], question="?", options=x) for x in (options, dict(reversed(options.items())))] == [[0], [1]]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "body,intent\nhi,refund\n", "has no 'text', only 'body', 'intent'"),
        ("a.csv", "text,label\nhi,refund\n", "has no 'intent'.*It has 'text', 'label'"),
        ("a.csv", "text,text,intent\na,b,refund\n", "2 columns named 'text'"),
        ("a.csv", 'text,intent\n"a\nb",refund\nhi, there,refund\n', "line 4: has 3 cell"),
        ("a.csv", "text,intent\nhi\nthere,refund\n", "line 2: has 1 cell"),
        ("a.csv", 'text,intent\nhi,refund\n"cut,refund\n', "line 3: is not valid CSV"),
        ("a.csv", "text,intent\nhi,other\n", "line 2: \"target\" must be one of the options.*'other'"),
        ("a.csv", "text,intent\ncafé,refund\n".encode("latin-1"), "line 2: is not UTF-8"),
        ("a.csv", "text,intent\nhi,refund\n".encode("utf-16"), "line 1: is not UTF-8"),
        ("a.csv", "text,intent\n,\n", "holds no rows"),
        ("a.json", json.dumps(TABLE)[:-1], "record 4: .*cut short"),
        ("a.json", json.dumps(TABLE, indent=1).replace('"8"', "'8'"), "record 2: is not valid JSON in line 8"),
        ("a.json", '[{"text": "a"} {"text": "b"}]', "record 2: .*Expecting ','"),
        ("a.json", "[" * 100_000, "nested deeper"),
        ("a.jsonl", '{"body": "a"}', "line 1: has no 'text', only 'body'"),
        ("a.jsonl.gz", FILES["a.jsonl.gz"][:-9], "cannot be read"),
        ("a.parquet", "PAR1", "cannot be read as Parquet"),
        ("a.xlsx", "PK", "is not JSONL"),
        ("a.jsonl.zst", "", "is not JSONL"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(name, content, cause, tmp_path):
    written(tmp_path / name, content)
    with pytest.raises(DataError, match=f"{name}: .*{cause}"):
        batches_of(tmp_path, TOKENIZER, **PLAIN)


def test_bad_data_in_python_is_named_by_its_row():
    with pytest.raises(DataError, match=r"(?s)row 2: holds something.*object.*row 3: must be a JSON object"):
        batches_of([ROW | {"unread": object()}, ROW | {"state": [object()]}, 7], TOKENIZER)


def test_a_folder_is_read_whole_but_for_what_holds_no_records(tmp_path, caplog):
    for name in ("a.csv", "a.jsonl.gz", "array.json"):
        written(tmp_path / name, FILES[name])
    for name in ("README.md", "._a.csv", "~$a.xlsx"):
        written(tmp_path / name, "notes")
    written(tmp_path / "config.json", '{"seed": 1, "train": [1, 2]}')
    assert len(batches_of(tmp_path, TOKENIZER, **PLAIN)[0]["index"]) == 9
    assert "config.json holds no records" in caplog.text
    shutil.copy(tmp_path / "a.csv", tmp_path / "more.feather")
    with pytest.raises(DataError, match=r"more\.feather"):
        batches_of(tmp_path, TOKENIZER, **PLAIN)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.txt", 'ID;"Text";intent\n1;a;b\n'),
        ("b.tab", "text\tintent\na\tb\n"),
        ("b.jsonl.1", '{"text": "a"}\n'),
        ("part-0", "PAR1\x15"),
        ("by_column.json", '{"Text": {"0": "a"}}'),
    ],
)
def test_records_under_an_unknown_name_are_not_skipped(name, content, tmp_path):
    for other in ("a.csv", "a.csv.bak", "a.csv~"):
        written(tmp_path / other, FILES["a.csv"])
    written(tmp_path / "look.ipynb", '{"cells": [{"outputs": [{"text": []}]}]}')
    written(tmp_path / "notes.txt", "The text, and its intent\n")
    assert len(batches_of(tmp_path, TOKENIZER, **PLAIN)[0]["index"]) == 3
    written(tmp_path / name, content)
    with pytest.raises(DataError, match=name):
        batches_of(tmp_path, TOKENIZER, **PLAIN)


def test_lists_that_pandas_wrote_to_a_csv_file_are_named_as_such(tmp_path):
    file = written(tmp_path / "a.csv", "state,question,options\na,which?,\"['a', 'b']\"\n")
    with pytest.raises(DataError, match=r"line 2.*to_csv"):
        batches_of(file, TOKENIZER)


def test_a_table_with_no_target_column_can_only_be_predicted(tmp_path):
    needs = {"group_by": "user", "require_teacher": True}
    module = DecisionsDataModule(written(tmp_path / "a.csv", "text\na\nb\nc\n"), TOKENIZER, **PLAIN, **needs)
    module.setup("predict")
    assert next(iter(module.predict_dataloader()))["labels"].tolist() == [-100] * 3
    with pytest.raises(DataError, match=r"(?s)has no 'intent'.*require_teacher.*'user' to group by"):
        module.source.scan()
    with pytest.raises(DataError, match="has no 'intent'"):
        DecisionsDataModule(tmp_path, TOKENIZER, **PLAIN).setup("fit")


def test_quotes_in_a_tsv_that_does_not_quote_stay_text(tmp_path):
    file = written(tmp_path / "a.tsv", 'text\tintent\n"hi" she said\trefund\n"so\trefund\n')
    rows = [{"text": state, "intent": "refund"} for state in ('"hi" she said', '"so')]
    assert_same(batches_of(file, TOKENIZER, **PLAIN), batches_of(rows, TOKENIZER, **PLAIN))


values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text('[]{},"\\ é😀'), lambda inner: st.lists(inner, max_size=3)
)


@settings(max_examples=40)
@given(st.lists(st.fixed_dictionaries({"state": values}), max_size=5), st.integers(1, 40), st.sampled_from([None, 1]))
def test_a_json_array_is_divided_alike_wherever_its_buffer_ends(tmp_path_factory, records, size, indent):
    file = written(tmp_path_factory.mktemp("array") / "a.json", json.dumps(records, indent=indent))
    table = table_of(file, RecordParser(), None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BUFFER_CHARACTERS", size)
        assert json.dumps([json.loads(entry[1]) for entry in table.entries(int)]) == json.dumps(records)
