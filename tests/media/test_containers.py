"""Frames inside HDF5 and Parquet files."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import simplejpeg

from datamodules import DataError
from datamodules.core.storage.cache import Cache
from datamodules.media import parquet
from datamodules.media.hdf5 import hdf5_track, open_hdf5, read_dataset
from datamodules.media.parquet import ParquetImages
from datamodules.media.store import FrameStore
from tests.core.storage.limits import little_memory
from tests.media.files import encoded, frames_of, picture, read

PICTURES = np.stack([picture(number) for number in range(7)])


def track_of(file, values, storage=None, **options):
    with h5py.File(file, "w") as content:
        content.create_dataset("frames", data=values, **storage or {})
    with open_hdf5(file) as content:
        return hdf5_track(content["frames"], **options)


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"chunks": (1, 64, 96, 3)},
        {"chunks": (3, 64, 96, 3)},
        {"chunks": (1, 64, 96, 3), "compression": "gzip"},
        {"chunks": (2, 16, 24, 1), "compression": "gzip"},
        {"compression": "lzf"},
    ],
)
def test_arrays_in_any_storage(tmp_path, storage):
    track = track_of(tmp_path / "a.h5", PICTURES, storage, first=2, count=4)
    assert np.array_equal(frames_of(track, [3, 0, 1, 3]), PICTURES[[5, 2, 3, 5]])
    store = FrameStore([track], track.size, Cache(tmp_path / "cache"))
    for frame in (1, 0, 3, 2):
        assert np.array_equal(read(store, 0, [frame])[0], PICTURES[2 + frame])


@pytest.mark.parametrize(("option", "axis"), [("flip_vertical", 1), ("flip_horizontal", 2), ("swap_red_blue", 3)])
def test_flips(tmp_path, option, axis):
    assert np.array_equal(frames_of(track_of(tmp_path / "a.h5", PICTURES, **{option: True})), np.flip(PICTURES, axis))


def test_depth_arrays(tmp_path):
    depth = PICTURES[..., :1] / 100
    assert np.array_equal(frames_of(track_of(tmp_path / "a.h5", depth)), depth.astype(np.float32))


@pytest.mark.parametrize("padded", [True, False])
def test_one_jpeg_a_row(tmp_path, padded):
    files = [encoded(frame, ".jpg") for frame in PICTURES]
    rows = np.array([np.frombuffer(content, np.uint8).copy() for content in files], h5py.vlen_dtype(np.uint8))
    if padded:
        rows = np.stack([np.pad(row, (0, 9000 - len(row))) for row in rows])
    track = track_of(tmp_path / "a.h5", rows, swap_red_blue=True)
    assert np.array_equal(frames_of(track), [simplejpeg.decode_jpeg(content, "BGR") for content in files])
    rows[4][900:] = 0
    with pytest.raises(DataError, match=r"a\.h5: /frames: frame 4: "):
        frames_of(track_of(tmp_path / "a.h5", rows))


@pytest.mark.parametrize("options", [{"mode": "r"}, {"mode": "r+"}, {"mode": "r", "locking": True}])
def test_the_user_may_have_the_file_open_before_and_after(tmp_path, options):
    track = track_of(tmp_path / "a.h5", PICTURES)
    for _ in range(2):
        with h5py.File(tmp_path / "a.h5", **options) as own:
            assert np.array_equal(frames_of(track), own["frames"])


@pytest.mark.parametrize("chunks", [None, True])
@pytest.mark.parametrize("shape", [(10**9, 64, 64, 3), (10**5, 8, 8, 3), (0, 8, 8, 3), (5, 0, 8, 3)])
def test_a_declared_shape_that_is_not_stored_is_refused(tmp_path, shape, chunks):
    with h5py.File(tmp_path / "a.h5", "w") as content:
        content.create_dataset("frames", shape, np.uint8, chunks=chunks)
    for load in (hdf5_track, read_dataset) if all(shape) else (hdf5_track,):
        with (
            little_memory(),
            pytest.raises(DataError, match=r"a\.h5: /frames: "),
            open_hdf5(tmp_path / "a.h5") as content,
        ):
            load(content["frames"])


@pytest.mark.parametrize("wrap", [lambda content: {"bytes": content, "path": None}, bytes])
def test_parquet_cells(tmp_path, wrap):
    cells = [*(wrap(encoded(frame)) for frame in PICTURES), None]
    pq.write_table(pa.table({"a.b": cells}), file := tmp_path / "a.parquet", row_group_size=3)
    assert np.array_equal(frames_of(ParquetImages(file, "a.b", 5, first=2), [4, 0, 1]), PICTURES[[6, 2, 3]])
    with pytest.raises(DataError, match=r"a\.parquet: a\.b: row 7: holds no image"):
        frames_of(ParquetImages(file, "a.b", 8))
    with pytest.raises(DataError, match=r"a\.parquet: has 8 rows"):
        frames_of(ParquetImages(file, "a.b", 9), [8])
    with pytest.raises(DataError, match=r"a\.parquet: c: "):
        ParquetImages(file, "c", 9)


def test_row_groups_that_do_not_fit_in_memory_are_cached_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_row_groups", parquet.Recent(1, len))
    pq.write_table(pa.table({"a": list(map(encoded, PICTURES))}), file := tmp_path / "a.parquet", row_group_size=3)
    store = FrameStore([ParquetImages(file, "a", 6, first=1)], (64, 96), Cache(tmp_path / "cache"))
    for frame in (5, 2, 3):
        assert np.array_equal(read(store, 0, [frame])[0], PICTURES[1 + frame])
    assert store.cached_share() == 4 / 6
