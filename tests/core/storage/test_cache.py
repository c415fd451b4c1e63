import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from datamodules import DataError
from datamodules.core.storage.cache import Cache, byte_count
from tests.core.storage.limits import disk_bytes, open_files


class Job:
    def __init__(self, folder):
        self.file, self.cache, self.builds = folder / "input", Cache(folder / "cache", "mine"), 0
        self.file.write_bytes(b"abc")

    def build(self):
        self.builds += 1
        for _ in range(2):
            yield {"bytes": np.frombuffer(self.file.read_bytes(), np.uint8), "nothing": np.zeros((0, 2))}

    def __call__(self, build=None, **options):
        return self.cache.arrays("test", [self.file], build or self.build, **options)["bytes"].tobytes()


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_work_is_done_once_for_each_choice_of_settings(job):
    assert [job(), job(settings=1), job(), job(settings=1)] == [b"abcabc"] * 4
    assert job.builds == 2


def test_an_edit_that_keeps_size_and_date_still_rebuilds_and_replaces_the_old_entry(job):
    job()
    before = job.file.stat()
    time.sleep(0.02)
    job.file.write_bytes(b"xyz")
    os.utime(job.file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert job() == b"xyzxyz"
    assert len(list(job.cache.entries())) == 1


@pytest.mark.parametrize("name", ["bytes.bin", "manifest.json"])
@pytest.mark.parametrize("damage", [None, lambda x: x[:-1], lambda x: x.replace(b"6", b"5").replace(b"c", b"d")])
def test_a_damaged_entry_is_rebuilt(job, name, damage):
    job()
    time.sleep(0.02)
    (file,) = job.cache.folder.glob(f"*/{name}")
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    assert (job(), job.builds) == (b"abcabc", 2)


BUILDER = """
import os, pathlib, signal, sys, time, numpy
from datamodules.core.storage.cache import Cache
folder = pathlib.Path(sys.argv[1])

def build():
    (folder / f"built-by-{os.getpid()}").touch()
    yield {"bytes": numpy.zeros(9, "u1")}
    os.kill(os.getpid(), signal.SIGKILL) if sys.argv[2] == "die" else time.sleep(0.5)

assert len(Cache(folder / "cache", "mine").arrays("test", [folder / "input"], build)["bytes"]) == 9
"""


def test_a_kill_in_mid_build_leaves_nothing_that_is_used(job, tmp_path):
    assert subprocess.run([sys.executable, "-c", BUILDER, tmp_path, "die"]).returncode == -signal.SIGKILL
    assert job() == b"abcabc"
    assert [entry["draft"] for entry in job.cache.entries()] == [False]


def test_processes_that_start_together_build_once(job, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(subprocess.run, [[sys.executable, "-c", BUILDER, tmp_path, "live"]] * 3))
    assert [run.returncode for run in runs] == [0, 0, 0]
    assert len(list(tmp_path.glob("built-by-*"))) == 1


def test_an_input_that_changes_during_the_build_is_not_published(job):
    def build():
        yield from job.build()
        job.file.write_bytes(b"longer")

    with pytest.raises(DataError, match="changed while"):
        job(build)
    assert not list(job.cache.entries())


def test_free_space_is_checked_before_any_work(job, tmp_path):
    with pytest.raises(OSError, match=r"MB are free.*cache_dir"):
        job(size=2 * shutil.disk_usage(tmp_path).total)
    assert not job.builds


def test_clearing_removes_only_our_own_entries(job):
    job()
    (job.cache.folder / "notes").mkdir()
    assert job.cache.clear() > 0
    assert not list(job.cache.entries())
    assert (job.cache.folder / "notes").is_dir()


def test_arrays_that_are_in_use_are_neither_replaced_nor_cleared(job):
    """Two nodes with their own copies of the data under one path, and one cache folder, look like this."""
    in_use = job.cache.arrays("test", [job.file], job.build)["bytes"][1:]
    job.file.write_bytes(b"other")
    job()
    assert sorted(entry["in_use"] for entry in job.cache.entries()) == [False, True]
    job.cache.clear()
    assert [(row["owner"], row["kind"], row["entries"]) for row in job.cache.summary()] == [("mine", "test", 1)]
    del in_use
    job.cache.clear()
    assert not job.cache.summary()


def test_many_entries_hold_one_descriptor(job):
    before = open_files()
    kept = [job.cache.arrays("test", [job.file], job.build, number) for number in range(20)]
    assert open_files() <= before + 1 < before + len(kept)


@pytest.mark.parametrize(("folder", "limit"), [("input/cache", None), ("cache", 0), ("cache", 100_000)])
def test_arrays_that_the_cache_cannot_take_are_built_in_memory(job, tmp_path, caplog, folder, limit):
    job.file.write_bytes(content := os.urandom(100_000))
    job.cache = Cache(tmp_path / folder, "mine", limit)
    assert job() == job() == 2 * content
    assert len(caplog.records) == 1
    assert disk_bytes(job.cache.folder) <= (limit or 0)


def test_the_entry_used_longest_ago_goes_first(job, tmp_path):
    job.file.write_bytes(bytes(100_000))
    job.cache = Cache(tmp_path / "cache", "mine", 800_000)
    for settings in (1, 2, 3, 1, 4, 1, 3, 4):
        job(settings=settings)
        time.sleep(0.01)
        assert disk_bytes(job.cache.folder) <= 800_000
    assert job.builds == 4
    job(settings=2)
    assert job.builds == 5


def test_stored_arrays_are_loaded_until_they_are_replaced(job, tmp_path):
    assert job.cache.load("index") is None
    for value in (1, 2):
        job.cache.store("index", None, {"names": np.array(["a", "bc"]), "x": np.full((2, 3), value)})
        assert {key: x.tolist() for key, x in job.cache.load("index").items()} == {
            "names": ["a", "bc"],
            "x": [[value] * 3] * 2,
        }
    assert len(list(job.cache.entries())) == 1
    assert job.cache.load("index", "other") is Cache(job.cache.folder, "yours").load("index") is None
    Cache(tmp_path / "input/cache").store("index", None, {"x": np.ones(2)})


@pytest.mark.parametrize(
    ("value", "count"),
    [(0, 0), (5e9, 5 * 10**9), ("1e3", 1000), ("50GB", 50 * 10**9), (" 1.5 gib ", 3 << 29), ("2k", 2000), ("7 B", 7)],
)
def test_sizes(value, count):
    assert byte_count("limit", value) == count


@pytest.mark.parametrize("value", [-1, True, "", "GB", "5 apples", "-5GB", "nan", float("inf"), "1,5GB", [1]])
def test_what_is_no_size_is_refused(value):
    with pytest.raises(ValueError, match="limit must be a number of bytes"):
        byte_count("limit", value)
