import ast
import io
import os
import time
import zipfile

import numpy as np
import pytest

from datamodules import DataError
from datamodules.core.storage.mapped import load_npy, load_npz, map_npy
from datamodules.core.threads import map_ahead
from tests.core.storage.limits import little_memory, open_files


@pytest.fixture
def file(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(6).reshape(2, 3))
    return tmp_path / "a.npy"


@pytest.mark.parametrize("array", [np.eye(3, 2, order="F"), np.zeros((0, 4)), np.array(5), np.ones(3, "i2,f4")])
def test_arrays_come_back_as_saved(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", a=array)
    for loaded in (map_npy(tmp_path / "a.npy").array, *load_npz(tmp_path / "a.npz", "a", optional=["b"])):
        np.testing.assert_array_equal(loaded, array, strict=True)


def test_a_mapping_holds_no_descriptor_and_outlives_its_owner(file):
    before = open_files()
    rows = [map_npy(file).array[1] for _ in range(10)]
    assert open_files() <= before
    assert np.sum(rows) == 120
    assert not rows[0].flags.writeable


@pytest.mark.parametrize("how", ["in place", "with its date put back", "replaced"])
def test_a_rewritten_file_is_noticed(file, how):
    mapped, before = map_npy(file), file.stat()
    time.sleep(0.02)
    if how == "replaced":
        file.unlink()
    np.save(file, np.zeros((2, 3), int))
    if how == "with its date put back":
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DataError, match=r"a\.npy: changed while in use"):
        mapped.check()


def test_a_cut_file_is_not_touched(file):
    mapped = map_npy(file)
    os.truncate(file, 0)
    with pytest.raises(DataError, match=r"a\.npy: changed size"):
        _ = mapped.array


def test_permissions_links_and_moves_change_nothing(file, tmp_path):
    mapped = map_npy(file)
    for change in (
        lambda: file.chmod(0o400),
        lambda: os.link(file, tmp_path / "b"),
        lambda: file.rename(tmp_path / "c"),
    ):
        time.sleep(0.01)
        change()
        mapped.check()
    assert mapped.array.sum() == 15


@pytest.mark.parametrize("shape", [(10**12,), (10**5, 10**4), (-1, 4), (2**62, 4)])
def test_a_declared_shape_is_checked_before_it_is_allocated(tmp_path, shape):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": shape}
    )
    (tmp_path / "a.npy").write_bytes(content := header.getvalue() + bytes(64))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", content)
    with little_memory(), pytest.raises(DataError, match=r"a\.npy: declares shape"):
        load_npy(tmp_path / "a.npy")
    with little_memory(), pytest.raises(DataError, match=r"a\.npz: x: declares shape"):
        load_npz(tmp_path / "a.npz", "x")


def test_a_compressed_array_past_the_limit_is_refused(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(1000))
    with pytest.raises(DataError, match="The limit is 7,999"):
        load_npz(tmp_path / "a.npz", "x", most_bytes=7999)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(), (0, 3), (700, 401)])
def test_members_of_any_size_and_order_come_back_as_saved(tmp_path, save, order, shape):
    array = np.asarray(np.random.default_rng(0).integers(9, size=shape), ">f4", order)
    save(tmp_path / "a.npz", x=array)
    np.testing.assert_array_equal(load_npz(tmp_path / "a.npz", "x")[0], array, strict=True)


def test_threads_never_parse_two_headers_at_once(tmp_path, monkeypatch):
    """Python 3.11.7 raises a SystemError if they do."""
    parse, parsing, most = ast.literal_eval, [], []

    def slowly(text):
        parsing.append(text)
        time.sleep(0.005)
        most.append(len(parsing))
        parsing.pop()
        return parse(text)

    for number in range(8):
        np.savez(tmp_path / f"{number}.npz", x=np.zeros((number, 977), np.int16))
    monkeypatch.setattr(ast, "literal_eval", slowly)
    assert [len(x) for (x,) in map_ahead(lambda n: load_npz(tmp_path / f"{n}.npz", "x"), range(8), 4)] == [*range(8)]
    assert most == [1] * 8
