"""URLs, against fsspec's file system in memory and against servers on the loopback interface."""

import os
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.utilities.model_helpers import is_overridden

from datamodules import DataError, MixedDataModule
from datamodules.core.lightning import ranks
from datamodules.core.storage import remote
from datamodules.core.storage.cache import Cache
from datamodules.core.storage.paths import absolute, check_path, find_files, find_inputs
from tests.core.numbers import Numbers
from tests.core.storage.limits import disk_bytes

FILES = {
    "set/a/2.csv": b"two",
    "set/a/10.csv": b"ten" * 100,
    "set/b/1.csv": b"",
    "set/notes.txt": b"x",
    "set2/3.csv": b"3",
}


@pytest.fixture(scope="module")
def s3_endpoint():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


class Bucket:
    def __init__(self, protocol, folder, monkeypatch):
        self.system = fsspec.filesystem(protocol, skip_instance_cache=True)
        self.url = f"{protocol}://{os.urandom(8).hex()}"
        self.cache, self.fetched = Cache(folder / "cache"), []
        self.system.mkdir(self.url)
        for name, content in FILES.items():
            self.system.pipe_file(f"{self.url}/{name}", content)
        piece = remote._Copy._piece

        def noted(copy, file, start):
            self.fetched.append((Path(file.path).name, start))
            return piece(copy, file, start)

        monkeypatch.setattr(remote._Copy, "_piece", noted)

    def inputs(self, path):
        self.fetched.clear()
        return find_inputs(check_path(path), lambda path: find_files(path, [".csv"]), self.cache)

    def read(self, name="set"):
        return [("/".join(x.path.parts[-3:]), x.path.read_bytes()) for x in self.inputs(f"{self.url}/{name}")]


@pytest.fixture(params=["memory", "s3"])
def bucket(request, tmp_path, monkeypatch):
    if request.param == "s3":
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        settings = {
            "AWS_ENDPOINT_URL": request.getfixturevalue("s3_endpoint"),
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
    return Bucket(request.param, tmp_path, monkeypatch)


def expected(*names):
    return [(name, FILES[name]) for name in names]


def test_a_folder_a_glob_a_file_and_given_splits(bucket):
    assert bucket.read("set") == bucket.read("set/") == expected("set/a/2.csv", "set/a/10.csv", "set/b/1.csv")
    assert bucket.read("set/a*") == bucket.read("*/a/*.csv") == expected("set/a/2.csv", "set/a/10.csv")
    given = bucket.inputs({"train": f"{bucket.url}/set/a/2.csv", "val": [f"{bucket.url}/set2"]})
    assert [(x.path.read_bytes(), x.split) for x in given] == [(b"two", "train"), (b"3", "val")]
    for absent in ("nothing", "se", "*.json"):
        with pytest.raises(DataError, match=f"{bucket.url}/.*: no such file or folder"):
            bucket.read(absent)


def test_prepare_data_copies_and_is_no_hook_for_local_data(tmp_path, monkeypatch):
    bucket = Bucket("memory", tmp_path, monkeypatch)
    local, distant, absent = (
        Numbers(path, cache_dir=bucket.cache.folder) for path in (tmp_path, f"{bucket.url}/set2", f"{bucket.url}/no")
    )
    mixes = MixedDataModule({"a": local}), MixedDataModule({"a": local, "b": distant})
    assert [is_overridden("prepare_data", x) for x in (local, distant, *mixes)] == [False, True, False, True]
    local.prepare_data()
    mixes[1].prepare_data()
    assert bucket.fetched == [("3.csv", 0)]
    with pytest.raises(DataError, match="no such file"):
        absent.prepare_data()
    monkeypatch.setattr(ranks, "is_distributed", lambda: True)
    absent.prepare_data()


def test_only_what_changed_is_copied_again(bucket):
    first = bucket.read()
    assert (bucket.read(), bucket.fetched) == (first, [])
    bucket.system.pipe_file(f"{bucket.url}/set/a/2.csv", b"TWO")
    bucket.system.rm_file(f"{bucket.url}/set/b/1.csv")
    assert (bucket.read(), bucket.fetched) == ([("set/a/2.csv", b"TWO"), first[1]], [("2.csv", 0)])
    next(bucket.cache.folder.rglob("10.csv")).write_bytes(b"damaged")
    assert (bucket.read()[1], bucket.fetched) == (first[1], [("10.csv", 0)])
    assert [(row["owner"], row["in_use"]) for row in bucket.cache.summary()] == [(f"{bucket.url}/set", True)]


@pytest.mark.parametrize("changed", [False, True])
def test_an_interrupted_copy_goes_on_unless_the_file_has_changed(bucket, monkeypatch, changed):
    monkeypatch.setattr(remote, "PIECE_BYTES", 100)
    piece = remote._Copy._piece

    def cut(copy, file, start):
        if start == 200:
            raise ConnectionResetError
        return piece(copy, file, start)

    with monkeypatch.context() as patch:
        patch.setattr(remote._Copy, "_piece", cut)
        with pytest.raises(DataError, match=r"10\.csv: cannot be copied \(ConnectionResetError"):
            bucket.read("set/a/10.csv")
    content = b"new" * 100 if changed else FILES["set/a/10.csv"]
    if changed:
        bucket.system.pipe_file(f"{bucket.url}/set/a/10.csv", content)
    assert bucket.read("set/a/10.csv")[0][1] == content
    assert [start for _, start in bucket.fetched] == ([0, 100, 200] if changed else [200])


def test_a_file_that_changes_between_two_pieces_is_not_kept(bucket, monkeypatch):
    monkeypatch.setattr(remote, "PIECE_BYTES", 100)
    piece = remote._Copy._piece

    def rewriting(copy, file, start):
        if start == 100:
            bucket.system.pipe_file(file.path, b"new" * 100)
        return piece(copy, file, start)

    with monkeypatch.context() as patch:
        patch.setattr(remote._Copy, "_piece", rewriting)
        with pytest.raises(DataError, match=r"10\.csv changed while it was being copied"):
            bucket.read()
    assert bucket.read()[1] == ("set/a/10.csv", b"new" * 100)


def test_data_that_does_not_fit_is_refused_before_any_is_copied(bucket):
    bucket.system.pipe_file(f"{bucket.url}/set2/large.csv", bytes(300_000))
    bucket.cache = Cache(bucket.cache.folder, limit=300_000)
    with pytest.raises(DataError, match=r"needs 0\.4 MB.*mount"):
        bucket.inputs([f"{bucket.url}/set", f"{bucket.url}/set2"])
    assert not bucket.fetched
    assert bucket.read()
    assert disk_bytes(bucket.cache.folder) < 300_000


def test_a_web_server_that_ignores_ranges(tmp_path, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(remote, "PIECE_BYTES", 2)
    (tmp_path / "set/a").mkdir(parents=True)
    (tmp_path / "set/a/x y.csv").write_text("12345")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            for name in ("set", "set/", "set/a/x%20y.csv?key=1"):
                url = f"http://127.0.0.1:{server.server_port}/{name}"
                (found,) = find_inputs([url], lambda path: find_files(path, [".csv"]), Cache(tmp_path / "cache"))
                assert (found.path.name, found.path.read_text()) == ("x y.csv", "12345")
        finally:
            server.shutdown()


def test_a_missing_driver_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(DataError, match="pip install gcsfs"):
        find_inputs(["gs://bucket/set"], list, Cache(tmp_path))
    with pytest.raises(DataError, match="knows no protocol 's4'"):
        find_inputs(["s4://bucket/set"], list, Cache(tmp_path))


def test_a_chain_may_end_in_a_local_path(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("a.csv", "1")
    (found,) = find_inputs([f"zip://*.csv::{tmp_path}/set.zip"], lambda path: [path], Cache(tmp_path / "cache"))
    assert found.path.read_text() == "1"


def test_a_remote_name_cannot_lead_out_of_the_copy(tmp_path):
    MemoryFileSystem().pipe_file("/dots/../../../x.csv", b"x")
    with pytest.raises(DataError, match="outside the copy"):
        find_inputs(["memory://dots"], list, Cache(tmp_path))


def test_a_url_is_never_taken_for_a_local_path():
    assert check_path(["s3://a/b", Path("s3://a/b"), "file:///a/b"]) == ["s3://a/b", "s3://a/b", "/a/b"]
    with pytest.raises(ValueError, match="cache_dir must be a local path"):
        absolute("s3://a/b", "cache_dir")
