import os
import pickle
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.core.storage.cache import Cache
from datamodules.media import frame_cache
from datamodules.media.images import DepthFiles, ImageFiles
from datamodules.media.store import FrameStore
from datamodules.media.track import Blank, Derived
from datamodules.media.video import Video
from tests.core.storage.limits import disk_bytes
from tests.media.files import SIZE, encoded, picture, played, read, write_images, write_video

FRAME_BYTES = 3 * 64 * 96


@pytest.fixture
def decoded(monkeypatch):
    """The numbers of the frames that have been decoded."""
    frames, decode_each = [], FrameStore._decode_each

    def noted(store, *arguments):
        for frame in decode_each(store, *arguments):
            frames.append(frame)
            yield frame

    monkeypatch.setattr(FrameStore, "_decode_each", noted)
    return frames


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", "mine")


def scenes(folder, count, frames=10, size=SIZE):
    return [
        ImageFiles(folder / str(n), write_images(folder / str(n), frames, size=size, first=n * frames))
        for n in range(count)
    ]


def epoch(store):
    return np.concatenate([read(store, number, range(track.count)) for number, track in enumerate(store.tracks)])


def pictures(count, size=SIZE):
    return np.stack([picture(number, size) for number in range(count)])


def test_frames_are_decoded_when_first_read_and_never_again(tmp_path, cache, decoded):
    tracks = scenes(tmp_path, 2)
    store = FrameStore(tracks, SIZE, cache)
    store.check()
    assert (decoded, store.cached_share(), list(cache.entries())) == ([], 0, [])
    assert np.array_equal(read(store, [1, 0, 1], [3, 4, 3]), pictures(20)[[13, 4, 13]])
    assert (sorted(decoded), store.cached_share()) == ([3, 4], 0.1)
    for same in (store, FrameStore(tracks, SIZE, cache), pickle.loads(pickle.dumps(store))):
        assert np.array_equal(epoch(same), pictures(20))
    assert len(decoded) == 20


def test_a_process_checks_the_frames_of_others_and_not_its_own(tmp_path, cache, monkeypatch):
    tracks, sums = scenes(tmp_path, 1), []
    epoch(store := FrameStore(tracks, SIZE, cache))
    checksum = frame_cache._checksum
    monkeypatch.setattr(frame_cache, "_checksum", lambda *given: sums.append(1) or checksum(*given))
    assert (np.array_equal(epoch(store), pictures(10)), len(sums)) == (True, 0)
    assert (np.array_equal(epoch(FrameStore(tracks, SIZE, cache)), pictures(10)), len(sums)) == (True, 10)


def test_an_entry_that_is_deleted_and_made_anew_is_not_taken_for_the_mapped_one(tmp_path, cache):
    tracks = scenes(tmp_path, 1)
    read(store := FrameStore(tracks, SIZE, cache), 0, [0])
    shutil.rmtree(cache.folder)
    read(FrameStore(tracks, SIZE, cache), 0, [0])
    for _ in range(2):
        assert np.array_equal(epoch(store), pictures(10))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    video = write_video(folder / "a.mp4", options={"g": "8"})
    jpegs = ImageFiles(folder, write_images(folder, 12, ".jpg"))
    return [Video(video, 12, start=0.1), Video(video, 12, start=0.5), jpegs, *scenes(folder, 1, 12, (32, 48))]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    size=st.sampled_from([SIZE, (16, 24), (40, 40), (300, 200)]),
    limit=st.sampled_from([None, 0, 60_000, 150_000, 500_000]),
    reads=st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 11)), max_size=9), max_size=6),
    contiguous=st.booleans(),
    block=st.sampled_from([1, 4, 12]),
)
def test_values_are_the_same_with_no_cache_a_part_and_all(
    mixed, tmp_path_factory, size, limit, reads, contiguous, block
):
    cache, plain = Cache(tmp_path_factory.mktemp("cache"), limit=limit), FrameStore(mixed, size, None)
    store = FrameStore(mixed, size, cache, shared_frames=8)
    for pairs in reads * 2:
        tracks, frames = np.array(pairs, int).reshape(-1, 2).T
        runs = frames // block * block, frames // block * block + block
        assert np.array_equal(
            read(store, tracks, frames, contiguous=contiguous, runs=runs), read(plain, tracks, frames)
        )
        assert limit is None or disk_bytes(cache.folder) <= limit


def test_large_frames_are_views_unless_one_block_is_asked_for(tmp_path, cache):
    store = FrameStore(scenes(tmp_path, 2, 2, (200, 240)), (200, 240), cache)
    store.fill()
    assert [len(block) for block in store.read([0, 1, 0], [1, 0, 0])] == [1, 1, 1]
    (block,) = store.read([0, 1, 0], [1, 0, 0], contiguous=True)
    assert block.zero_().is_contiguous()
    assert np.array_equal(epoch(store), pictures(4, (200, 240)))


def test_depth_of_two_types_and_none_share_a_block(tmp_path, cache):
    np.save(tmp_path / "a.npy", np.full((4, 6), 2.5, np.float32))
    np.save(tmp_path / "b.npy", np.full((2, 3), 7, np.uint16))
    store = FrameStore([DepthFiles(tmp_path, ["a.npy"]), DepthFiles(tmp_path, ["b.npy"]), Blank(1)], (4, 6), cache)
    for _ in range(2):
        assert np.array_equal(epoch(store), np.tile(np.reshape([2.5, 7, 0], (3, 1, 1, 1)), (4, 6, 1)))
    assert read(FrameStore([Blank(3, value=1)], SIZE, cache), 0, [0, 2]).tolist() == [[[[1]]]] * 2


def test_a_new_or_changed_scene_costs_that_scene_and_links_share_an_entry(tmp_path, cache, decoded):
    tracks = scenes(tmp_path, 3)
    FrameStore(tracks[:2], SIZE, cache).fill()
    (tmp_path / "link").symlink_to(tmp_path / "1")
    linked = ImageFiles(tmp_path / "link", tracks[1].names)
    epoch(FrameStore([tracks[2], linked, tracks[0]], (500, 500), Cache(cache.folder, "yours")))
    assert len(decoded) == 30
    time.sleep(0.02)
    (tmp_path / "0/3.png").write_bytes(encoded(picture(99)))
    assert np.array_equal(epoch(FrameStore(tracks, SIZE, cache))[3], picture(99))
    assert (len(decoded), len(list(cache.entries()))) == (40, 3)


class Brighter(Derived):
    def apply(self, frame, picture, size):
        return picture + self._settings[frame]


def test_settings_sizes_and_the_decoders_version_have_their_own_entries(tmp_path, cache, monkeypatch):
    (track,) = scenes(tmp_path, 1, 3)
    for amounts in np.uint8([[1, 2, 3], [1, 9, 3], [1, 2, 3]]):
        expected = pictures(3) + amounts[:, None, None, None]
        assert np.array_equal(epoch(FrameStore([Brighter(track, amounts)], SIZE, cache)), expected)
    epoch(FrameStore([track], SIZE, cache))
    assert FrameStore([track], (32, 32), cache).cached_share() == 0
    assert FrameStore([track], SIZE, cache).cached_share() == 1
    monkeypatch.setattr(frame_cache, "decoder_version", lambda: "newer")
    assert FrameStore([track], SIZE, cache).cached_share() == 0


def test_frames_on_the_way_are_kept_and_a_second_visit_ends_the_group(tmp_path, cache, decoded):
    file = write_video(tmp_path / "a.mp4", options={"x264-params": "keyint=16:scenecut=0"})
    store = FrameStore([Video(file, 30, start=4 / 30)], SIZE, cache)
    read(store, 0, [5, 15])
    assert decoded == [*range(6), *range(12, 16)]
    read(store, 0, [17])
    assert decoded[10:] == list(range(16, 28))
    assert np.array_equal(epoch(store), played(file)[4:34])
    assert len(decoded) == 30


def test_a_run_is_decoded_once_for_all_the_reads_that_want_it(tmp_path, decoded):
    file = write_video(tmp_path / "a.mp4")
    store = FrameStore([Video(file)], SIZE, None, shared_frames=40)
    starts = np.arange(0, 40, 8)
    with ThreadPoolExecutor(3) as pool:
        batches = list(pool.map(lambda step: read(store, 0, starts + step, runs=(starts, starts + 8)), range(8)))
    assert np.array_equal(np.stack(batches, 1).reshape(40, *SIZE, 3), played(file))
    assert sorted(decoded) == list(range(40))


@pytest.mark.parametrize(("count", "frames"), [(1, 100), (20, 5)])
def test_half_the_room_gives_half_the_hits_without_churn(tmp_path, decoded, caplog, count, frames):
    tracks, cache = scenes(tmp_path, count, frames), Cache(tmp_path / "cache", "mine", 54 * FRAME_BYTES)
    misses = []
    for order in (tracks, tracks[::-1], tracks):
        decoded.clear()
        epoch(FrameStore(order, SIZE, cache))
        misses.append(len(decoded))
        assert disk_bytes(cache.folder) <= cache.limit
    assert misses[0] == 100
    assert 46 <= misses[1] == misses[2] <= 54
    assert len(caplog.records) == 1
    lower = FrameStore(tracks, SIZE, Cache(cache.folder, "mine", cache.limit // 2))
    assert np.array_equal(epoch(lower), pictures(100))
    assert disk_bytes(cache.folder) <= cache.limit // 2
    assert 0.15 < lower.cached_share() < 0.27
    higher = FrameStore(tracks, SIZE, Cache(cache.folder, "mine"))
    higher.fill()
    assert higher.cached_share() == 1


def test_other_data_goes_oldest_first_and_never_while_it_is_used(tmp_path):
    tracks = scenes(tmp_path, 5)

    def store(number):
        return FrameStore([tracks[number]], SIZE, Cache(tmp_path / "cache", str(number), 36 * FRAME_BYTES))

    def fill(*numbers):
        for number in numbers:
            epoch(store(number))
            time.sleep(0.01)
        return "".join(row["owner"] for row in Cache(tmp_path / "cache").summary())

    assert fill(0, 1, 2, 0, 3) == "023"
    set_up_but_not_read = store(2)
    assert fill(4, 1) == "124"
    del set_up_but_not_read
    assert fill(0) == "014"


def in_child(work):
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return child


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_processes_fill_together_and_a_killed_one_holds_nothing(tmp_path, cache, decoded):
    tracks = [DepthFiles(tmp_path, [f"{n}.npy" for n in range(12)], size=(8, 8), dtype=np.float32)]
    for number in range(12):
        np.save(tmp_path / f"{number}.npy", np.full((8, 8), number, np.float32))

    def work(rank):
        store = FrameStore(tracks, (8, 8), cache)
        store.read([0] * 4, range(rank, 12, 3))
        os.kill(os.getpid(), signal.SIGSTOP)

    children = [in_child(lambda rank=rank: work(rank)) for rank in range(3)]
    try:
        assert all(os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]) for child in children)
        assert cache.clear() == 0
        assert (epoch(FrameStore(tracks, (8, 8), cache))[:, 0, 0, 0].tolist(), decoded) == (list(range(12)), [])
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    assert cache.clear() > 0


@pytest.mark.parametrize("damage", ["a frame", "cut", "cut in the header"])
def test_a_frame_that_was_not_written_whole_is_decoded_again(tmp_path, cache, decoded, damage):
    tracks = scenes(tmp_path, 1)
    FrameStore(tracks, SIZE, cache).fill()
    (file,) = cache.folder.glob("frames-*")
    content = file.read_bytes()
    file.write_bytes(
        {"a frame": content[:-9] + bytes(9), "cut": content[:-9], "cut in the header": content[:520]}[damage]
    )
    for _ in range(2):
        assert np.array_equal(epoch(FrameStore(tracks, SIZE, cache)), pictures(10))
    assert len(decoded) == (20 if damage == "cut in the header" else 11)


@pytest.mark.parametrize("trouble", ["no folder", "full disk", "nearly full disk", "removed"])
def test_a_cache_that_cannot_be_written_means_decoding_and_one_log_line(tmp_path, cache, monkeypatch, caplog, trouble):
    tracks = scenes(tmp_path, 2)
    if trouble == "no folder":
        cache.folder.write_text("a file")
    elif trouble == "full disk":
        monkeypatch.setattr(os, "pwrite", lambda *_: os.write(-1, b""))
    elif trouble == "nearly full disk":
        usage = shutil.disk_usage(tmp_path)._replace(total=10**11, free=9 * 10**9)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    stores = [FrameStore(tracks, size, cache) for size in (SIZE, (8, 8))]
    if trouble == "removed":
        read(stores[0], 0, [0])
        shutil.rmtree(cache.folder)
    for _ in range(2):
        assert np.array_equal(epoch(stores[0]), pictures(20))
        epoch(stores[1])
    assert stores[0].cached_share() <= 0.05
    assert len(caplog.records) == 1


def test_more_tracks_than_can_be_mapped(tmp_path, cache, decoded, monkeypatch):
    monkeypatch.setattr(frame_cache, "MAX_MAPPED", 2)
    store = FrameStore(scenes(tmp_path, 5, 1), SIZE, cache)
    for _ in range(2):
        assert np.array_equal(read(store, range(5), [0] * 5), pictures(5))
    assert len(decoded) == 5


def test_a_scan_lists_every_bad_frame_whatever_the_cache_holds(tmp_path):
    (images,), video = scenes(tmp_path, 1, 40), write_video(tmp_path / "a.mp4")
    for number in (2, 3, 39):
        os.truncate(tmp_path / f"0/{number}.png", 100)
    store = FrameStore([images, Video(video, 99, size=SIZE)], SIZE, Cache(tmp_path / "cache", limit=200_000))
    with pytest.raises(DataError) as caught:
        store.scan()
    assert [x.split(":")[0].rpartition("/")[2] for x in caught.value.problems] == ["2.png", "3.png", "39.png", "a.mp4"]
