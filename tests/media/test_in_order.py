import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from datamodules import DataError
from datamodules.media.in_order import InOrder
from datamodules.media.store import FrameStore
from datamodules.media.track import Blank
from datamodules.media.video import Video
from tests.media.files import SIZE, played, read, write_video


def test_threads_that_read_in_order_decode_each_frame_once(tmp_path, monkeypatch):
    video = write_video(tmp_path / "a.mp4", 90, options={"g": "40", "sc_threshold": "0"})
    store, decoded, decode = FrameStore([Video(video)] * 3, SIZE, None), Counter(), FrameStore._decode

    def noted(store, track, targets):
        decoded.update((track, frame) for frame in targets)
        decode(store, track, targets)

    monkeypatch.setattr(FrameStore, "_decode", noted)
    order = np.array([0, 2])
    batches = np.split(np.array([(track, frame) for track in order for frame in range(90)]), 45)
    with ThreadPoolExecutor(2) as pool:
        pictures = [
            block
            for start in range(0, 45, 2)
            for block in pool.map(lambda batch: read(store, *batch.T, order=order), batches[start : start + 2])
        ]
    assert np.array_equal(np.concatenate(pictures), np.tile(played(video), (2, 1, 1, 1)))
    assert {track for track, _ in decoded} == {0, 2}
    assert {count for (_, frame), count in decoded.items() if frame < 80} == {1}  # the short last run is not shared
    assert len(store._in_order._runs.held()) <= 3


@pytest.mark.parametrize("damaged", [False, True])
def test_a_thread_decodes_ahead_while_it_waits_and_within_its_room(damaged):
    runs, started, release, decoded = InOrder([Blank(2)] * 4, 4), threading.Event(), threading.Event(), []

    def decode(track, run):
        decoded.append((track, run.start))
        if (track, run.start) == (1, 0):
            started.set()
            assert release.wait(10)
        elif track == 3:
            release.set()
            if damaged:
                raise DataError("damaged")
        return dict.fromkeys(run, track)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(runs.get, 1, range(1), np.array([1, 3]), decode)
        assert started.wait(10)
        assert runs.get(1, range(1), np.array([1, 3]), decode) == first.result() == {0: 1}
    assert decoded == [(1, 0), (1, 1), (3, 0)]
