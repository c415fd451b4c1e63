import os
import re
import resource
import shutil
import struct

import av
import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.media import video_decoder
from datamodules.media.store import FrameStore
from datamodules.media.video import Video, video_index
from tests.core.storage.limits import capped, open_files
from tests.media.files import SIZE, frames_of, played, read, write_video

X265 = "log-level=none:pools=none:frame-threads=1:"
B_FRAMES = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}
OPEN_GOP = {"x264-params": "keyint=10:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
UNEVEN = np.cumsum(np.random.default_rng(0).integers(1, 9, 40))
KINDS = {
    "long.mp4": {},
    "b_frames.mp4": {"options": B_FRAMES},
    "open_gop.mp4": {"options": OPEN_GOP},
    "intra_refresh.mp4": {"options": {"x264-params": "keyint=10:intra-refresh=1:bframes=0"}},
    "short.mp4": {"options": {"g": "2"}},
    "uneven.mp4": {"options": B_FRAMES, "ticks": UNEVEN},
    "late.mp4": {"options": B_FRAMES, "ticks": range(100, 140)},
    "trimmed.mp4": {"options": B_FRAMES, "ticks": range(-5, 35)},
    "fragments.mp4": {"options": B_FRAMES, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": X265 + "keyint=10:bframes=3:b-adapt=0:open-gop=1"}},
    "av1.mp4": {"codec": "libsvtav1", "options": {"g": "16", "preset": "12"}},
    "mpeg4.mp4": {"codec": "mpeg4", "options": {"g": "9", "bf": "2"}},
    "open_gop.mkv": {"options": OPEN_GOP, "ticks": UNEVEN},
    "b_frames.ts": {"options": B_FRAMES},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8"}},
    "mjpeg.avi": {"codec": "mjpeg"},
}


@pytest.fixture(scope="module", params=KINDS)
def video(request, tmp_path_factory):
    file = write_video(tmp_path_factory.mktemp("video") / request.param, **KINDS[request.param])
    return file, played(file)


def test_each_frame_alone_is_the_one_that_is_played(video):
    file, expected = video
    track = Video(file)
    assert (track.count, track.size) == (len(expected), SIZE)
    for frame in reversed(range(track.count)):
        assert np.array_equal(frames_of(track, [frame])[0], expected[frame]), frame


@settings(max_examples=10, derandomize=True, deadline=None)
@given(reads=st.lists(st.lists(st.integers(0, 34), min_size=1, max_size=8), min_size=1, max_size=5))
def test_frames_do_not_depend_on_what_was_read_before(video, reads):
    file, expected = video
    for frames in reads:
        assert np.array_equal(frames_of(Video(file, len(expected), size=SIZE), frames), expected[frames])


def test_a_range_is_found_by_its_time(tmp_path):
    file = write_video(tmp_path / "a.mp4", options=B_FRAMES, ticks=UNEVEN + 50)
    start = (UNEVEN[17] - UNEVEN[0]) / 30
    assert np.array_equal(frames_of(Video(file, 9, start=start + 0.004)), played(file)[17:26])
    assert Video(file, start=start).count == 23


@pytest.mark.parametrize(("count", "start"), [(39, None), (41, None), (11, 1.0), (1, 2.0), (1, -1.0), (1, np.nan)])
def test_frames_that_the_file_does_not_hold_are_refused(tmp_path, count, start):
    with pytest.raises(DataError, match=r"a\.mp4: has 40 frames"):
        frames_of(Video(write_video(tmp_path / "a.mp4"), count, start=start))


def test_a_subclass_pairs_frames_in_its_own_way(tmp_path):
    class Slow(Video):
        def locate(self, index):
            return index.nearest(np.arange(self.count) / 90)

    file = write_video(tmp_path / "a.mp4", options=B_FRAMES)
    assert np.array_equal(frames_of(Slow(file, 60)), played(file)[np.rint(np.arange(60) / 3).astype(int)])


def test_a_known_size_and_count_open_nothing(tmp_path):
    store = FrameStore([Video(tmp_path / "absent.mp4", 5, start=1.0, size=SIZE)], SIZE, None)
    with pytest.raises(DataError, match=r"absent\.mp4: is missing"):
        store.check()


def test_a_wrong_declared_size_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"a\.mp4: frame 0 has size \(64, 96\)"):
        frames_of(Video(write_video(tmp_path / "a.mp4"), 40, size=(96, 64)))


def test_shrinking_averages(tmp_path):
    stripes = np.zeros((80, 160, 3), np.uint8)
    stripes[:, ::2] = 255
    file = write_video(tmp_path / "a.mp4", 1, options={"qp": "0"}, pictures=[stripes], size=(80, 160))
    assert np.abs(frames_of(Video(file), size=(16, 32)) / 255 - 0.5).max() < 0.12
    file = write_video(tmp_path / "b.mp4", 1)
    expected = cv2.resize(played(file)[0], (40, 30), interpolation=cv2.INTER_AREA)
    assert np.abs(frames_of(Video(file), size=(30, 40))[0] - expected.astype(int)).mean() < 3
    assert np.array_equal(next(Video(file).read([0], (30, 40))), frames_of(Video(file), size=(30, 40))[0])


@pytest.mark.parametrize(("corner", "turns"), [((0, 1, -1, 0), -1), ((-1, 0, 0, -1), 2), ((0, -1, 1, 0), 1)])
def test_the_rotation_flag_is_followed_when_asked(tmp_path, corner, turns):
    file = write_video(tmp_path / "a.mp4", 3)
    content, (a, b, c, d) = bytearray(file.read_bytes()), (x << 16 for x in corner)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)
    file.write_bytes(content)
    with av.open(str(file)) as container:
        assert next(container.decode(video=0)).rotation % 360 == 90 * turns % 360
    assert np.array_equal(frames_of(Video(file)), played(file))
    assert np.array_equal(frames_of(Video(file, upright=True)), np.rot90(played(file), turns, (1, 2)))


def test_depth_video_gives_its_codes(tmp_path):
    codes = np.random.default_rng(0).integers(4096, size=(4, *SIZE), dtype=np.uint16)
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx265", 30, options={"x265-params": X265 + "lossless=1"})
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *SIZE, "gray12le"
        for values in codes:
            frame = av.VideoFrame(SIZE[1], SIZE[0], "gray12le")
            np.frombuffer(frame.planes[0], np.uint16).reshape(SIZE[0], -1)[:, : SIZE[1]] = values
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    assert np.array_equal(frames_of(Video(tmp_path / "a.mp4", depth=True))[..., 0], codes)
    with pytest.raises(DataError, match=r"b\.mp4: has yuv420p pixels"):
        frames_of(Video(write_video(tmp_path / "b.mp4", 2), depth=True))


@pytest.mark.parametrize("kind", ["b_frames.mp4", "open_gop.mp4", "hevc.mp4", "av1.mp4"])
def test_damage_names_the_file_and_the_frame(tmp_path, kind):
    file = write_video(tmp_path / kind, **KINDS[kind])
    index, expected, content = video_index(file), played(file), bytearray(file.read_bytes())
    packet = index.start_of[19]
    start, size = index.positions[packet], index.sizes[packet]
    content[start : start + size] = bytes(int(size))
    file.write_bytes(content)
    with pytest.raises(DataError, match=f"{kind}: frame 1[0-9] cannot be decoded"):
        frames_of(Video(file), [19])
    assert np.array_equal(frames_of(Video(file), [38])[0], expected[38])


@pytest.mark.parametrize("kept", [0, 0.1, 0.8])
@pytest.mark.parametrize("muxer", [{}, {"movflags": "faststart"}])
def test_a_file_that_is_cut_short_is_refused(tmp_path, kept, muxer):
    file = write_video(tmp_path / "a.mp4", muxer=muxer)
    os.truncate(file, int(file.stat().st_size * kept))
    with pytest.raises(DataError, match=r"a\.mp4"):
        frames_of(Video(file, 40, size=SIZE))


def test_a_video_that_is_rewritten_while_in_use_is_refused(tmp_path):
    track = Video(write_video(tmp_path / "a.mp4"))
    frames_of(track, [0])
    write_video(tmp_path / "a.mp4", options=B_FRAMES)
    with pytest.raises(DataError, match=r"a\.mp4: changed while in use"):
        frames_of(track, [1])


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_open_files_and_decoders_are_bounded(tmp_path, suffix):
    first = write_video(tmp_path / f"first.{suffix}", 8)
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    tracks = [Video(shutil.copy(first, folder / f"{number}.{suffix}"), 8, size=SIZE) for number in range(150)]
    with capped(resource.RLIMIT_NOFILE, open_files() + 50):
        frames = read(FrameStore(tracks, SIZE, None), range(150), [6] * 150)
    assert (frames == played(first)[6]).all()
    assert len(video_decoder._pool._idle) <= video_decoder.MAX_IDLE_DECODERS


def test_b_frames_in_a_stream_that_does_not_say_how_far_it_reorders(tmp_path):
    """Cameras often leave that part of H.264's sequence parameter set out. Here it is cut from x264's."""
    file = write_video(tmp_path / "a.mp4", options=B_FRAMES)
    expected, content = played(file), bytearray(file.read_bytes())
    start = content.index(b"avcC") + 12
    length = int.from_bytes(content[start - 2 : start])
    bits = f"{int.from_bytes(content[start : start + length]):0{8 * length}b}"
    restriction = re.search(r"1111(000\d{4}|0000\d{5}){2}011(00101|00110)10*$", bits)
    content[start : start + length] = int((bits[: restriction.start()] + "01").ljust(len(bits), "0"), 2).to_bytes(
        length
    )
    file.write_bytes(content)
    for frame in (1, 14, 2, 39):
        assert np.array_equal(frames_of(Video(file), [frame])[0], expected[frame])
    assert np.array_equal(frames_of(Video(file)), expected)


@pytest.mark.parametrize("options", [{}, {"colorspace": "bt709", "color_range": "pc"}])
def test_colours_follow_the_stream_at_any_width(tmp_path, options):
    file = write_video(tmp_path / "a.mp4", 3, options=options, size=(50, 70))
    assert np.array_equal(frames_of(Video(file)), played(file))
    assert np.abs(frames_of(Video(file), size=(25, 35)).mean((1, 2)) - played(file).mean((1, 2))).max() < 2
