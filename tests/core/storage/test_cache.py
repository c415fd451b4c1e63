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
from datamodules.core.storage.cache import Cache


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
    assert sorted(path.name for path in job.cache.folder.iterdir()) == ["locks", "notes"]
