import os
import resource
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError, Drop7DataModule
from datamodules.drop7 import index
from datamodules.drop7.planes import RECORD, expand_records
from datamodules.testing import DataModuleContract, assert_same
from datamodules.testing.contract import rows_of


class TestContract(DataModuleContract):
    @pytest.fixture
    def make(self, sample):
        return lambda **options: Drop7DataModule(sample("drop7"), **options)


@pytest.fixture(scope="module")
def records(sample):
    return np.fromfile(sample("drop7") / "games.states", RECORD)


def assert_equal_to_reference(oracle, batch, records):
    assert np.array_equal(batch["planes"], oracle.encode(records))
    for name, values in vars(oracle.build_targets(records)).items():
        assert_same(batch[name], torch.from_numpy(values), name)
    assert np.array_equal(batch["log_moves_mask"], 1 - records["censoredGame"])
    assert np.array_equal(batch["legal_mask"], records["board"][:, :7] == 0)
    assert np.array_equal(batch["chosen_column"], records["chosenColumn"])


def test_real_games_have_the_references_split_planes_and_targets(real, reference):
    oracle, module = (
        reference("drop7"),
        Drop7DataModule(real / "drop7/games.states", mirror=False, batch_size=300, split_method="permutation"),
    )
    records = oracle.load_states(real / "drop7/games.states")
    for split, mask in zip(("train", "val", "test"), oracle.split_by_origin(records), strict=True):
        assert np.array_equal(module.indices(split), np.flatnonzero(mask))
        for batch in getattr(module, f"{split}_dataloader")():
            assert_equal_to_reference(oracle, batch, records[batch["index"].numpy()])


@given(st.integers(1, 65535), st.integers(0, 65535), st.integers(0, 255), st.booleans())
def test_targets_equal_the_reference_over_the_whole_range(reference, records, moves, rises, clears, censored):
    row = records[:1].copy()
    row["movesToDeath"], row["risesToDeath"], row["clearsThisMove"], row["censoredGame"] = (
        moves,
        rises,
        clears,
        censored,
    )
    assert_equal_to_reference(reference("drop7"), expand_records(torch.from_numpy(row.view(np.uint8)[None])), row)


def test_mirroring_is_drawn_per_row_and_moves_the_columns_with_the_board(sample):
    mirrored, plain = (Drop7DataModule(sample("drop7"), mirror=mirror) for mirror in (True, False))
    assert_same(list(mirrored.val_dataloader()), list(plain.val_dataloader()))
    (batch,), (expected,) = mirrored.train_dataloader(), plain.train_dataloader()
    flipped = (batch["planes"] != expected["planes"]).flatten(1).any(1) | (
        batch["chosen_column"] != expected["chosen_column"]
    )
    assert 0.4 < flipped.float().mean() < 0.6
    for key in ("planes", "legal_mask"):
        expected[key][flipped] = expected[key][flipped].flip(-1)
    expected["chosen_column"][flipped] = 6 - expected["chosen_column"][flipped]
    assert_same(batch, expected)


def test_many_files_read_as_one_and_a_seed_in_two_files_stays_on_one_side(tmp_path, records):
    cut = np.flatnonzero(records["movesToDeath"] == 1)[3] + 1
    parts = {
        "parts/2.states": records[:cut],
        "parts/10.states": records,
        "joined.states": np.r_[records[:cut], records],
    }
    (tmp_path / "parts").mkdir()
    for name, part in parts.items():
        part.tofile(tmp_path / name)
    many, one = (Drop7DataModule(tmp_path / name, batch_size=50) for name in ("parts", "joined.states"))
    assert_same(list(many.train_dataloader()), list(one.train_dataloader()))
    assert sum(len(many.groups(split)) for split in ("train", "val", "test")) == len(set(records["gameSeed"]))


def test_leaving_out_explored_rows_moves_neither_the_split_nor_the_row_numbers(sample, records):
    every = Drop7DataModule(sample("drop7")).indices("train")
    rows = sorted(rows_of(Drop7DataModule(sample("drop7"), keep_explored=False).train_dataloader()))
    assert rows == every[records["explored"][every] == 0].tolist()
    assert len(rows) < len(every)


def test_the_compact_batch_is_the_records_themselves(sample, records):
    compact = Drop7DataModule(sample("drop7")).source.read(np.array([7, 3]), None)
    assert [value.tobytes() for value in compact.values()] == [records[[7, 3]].tobytes()]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: 72 * 9 + 5], "record 9 has only 5 of its 72 bytes"),
        (lambda data: data[: 72 * 9], "record 8 is the last.*cut short"),
        (lambda data: data[1:] + b"\0", "record 0 has"),
        (lambda data: data[:144] + bytes(72) + data[216:], "record 2 has nextDisc 0"),
        (lambda data: np.random.default_rng(0).bytes(7200), r"record 0 has board cell 2\d\d"),
    ],
)
def test_a_damaged_file_is_named_with_its_record(tmp_path, records, damage, cause):
    (tmp_path / "bad.states").write_bytes(damage(records.tobytes()))
    with pytest.raises(DataError, match=f"bad.states: {cause}"):
        Drop7DataModule(tmp_path).setup()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("board", 10),
        ("nextDisc", 8),
        ("movesRemaining", 0),
        ("legalMask", 128),
        ("legalMask", 0),
        ("chosenColumn", 7),
        ("movesToDeath", 0),
        ("explored", 2),
        ("censoredGame", 2),
        ("occupiedCells", 50),
        ("padding", 1),
    ],
)
def test_a_field_out_of_range_is_found_in_any_chunk(tmp_path, records, field, value):
    long = np.tile(records, 40)
    long[field][17_000] = value
    long.tofile(tmp_path / "bad.states")
    with pytest.raises(DataError, match=f"record 17,000 has {field}"):
        Drop7DataModule(tmp_path).setup()


def test_runs_of_one_game_are_found_across_chunks_and_threads(tmp_path, records):
    long = np.tile(records, 600_000 // len(records))
    long["gameSeed"] = np.arange(len(long)) // 4096
    long.tofile(tmp_path / "long.states")
    source = Drop7DataModule(tmp_path).source
    assert np.array_equal(np.repeat(source.groups, source.run_lengths), long["gameSeed"])


def test_a_file_that_is_cut_while_in_use_gives_an_error_and_not_a_crash(tmp_path, sample):
    module = Drop7DataModule(shutil.copytree(sample("drop7"), tmp_path / "copy"))
    module.setup()
    (tmp_path / "copy/games.states").write_bytes(b"")
    with pytest.raises(DataError, match="changed size"):
        list(module.train_dataloader())


@pytest.mark.parametrize("files", [1, 30])
def test_a_file_that_is_rewritten_after_setup_is_refused(tmp_path, records, files):
    for number in range(files):
        records.tofile(file := tmp_path / f"{number}.states")
    module = Drop7DataModule(tmp_path)
    next(iter(module.train_dataloader()))
    with file.open("r+b") as stream:
        stream.write(records[::-1].tobytes())
    os.utime(file, ns=(0, file.stat().st_mtime_ns + 10**9))
    with pytest.raises(DataError, match=f"{file.name}: changed"):
        next(iter(module.train_dataloader()))


def test_there_can_be_more_files_than_descriptors(tmp_path, records):
    game = records[: np.flatnonzero(records["movesToDeath"] == 1)[0] + 1].copy()
    for number in range(400):
        game["gameSeed"] = number
        game.tofile(tmp_path / f"{number}.states")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        module = Drop7DataModule(tmp_path, fractions=(1, 0, 0))
        assert sum(len(batch["index"]) for batch in module.train_dataloader()) == 400 * len(game)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def scanned(monkeypatch):
    """The names of the files that have been scanned. Every file counts as large."""
    names, scan = [], index.scan_games
    monkeypatch.setattr(index, "scan_games", lambda states: names.append(states.file.name) or scan(states))
    monkeypatch.setattr(index, "CACHED_FROM", 0)
    monkeypatch.setattr(index, "OWN_ENTRY_FROM", 0)
    return names


@pytest.mark.parametrize("keep_explored", [True, False])
def test_only_new_and_changed_files_are_scanned_again(tmp_path, records, scanned, keep_explored):
    def rows():
        return Drop7DataModule(tmp_path, keep_explored=keep_explored).indices("train").tolist()

    records.tofile(tmp_path / "a.states")
    assert rows() == rows()
    records.tofile(tmp_path / "b.states")
    rows()
    assert scanned == ["a.states", "b.states"]
    damaged = records.copy()
    damaged["nextDisc"][5] = 0
    damaged.tofile(tmp_path / "a.states")
    with pytest.raises(DataError, match=r"a\.states: record 5"):
        rows()


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, sample, scanned):
    (tmp_path / "taken").touch()
    assert len(Drop7DataModule(sample("drop7"), cache_dir=tmp_path / "taken").indices("train"))


def test_the_way_taken_on_a_device_gives_the_same_batch(records, monkeypatch):
    content = torch.from_numpy(records[:200].view(np.uint8).reshape(-1, 72))
    mirrored = torch.arange(200) % 3 == 0
    expected = expand_records(content, mirrored)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    assert_same(expand_records(content, mirrored), expected)
