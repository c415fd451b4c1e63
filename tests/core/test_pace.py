import pytest

from datamodules.core.pace import Pace


def share_read_ahead(pace, ahead, alone, steps=4000):
    """Plays a loop whose step takes `ahead` microseconds with threads, and `alone` without."""
    count = 0
    for _ in range(steps):
        count += pace.reads_ahead
        pace.note((ahead if pace.reads_ahead else alone) * 1e-6)
    return count / steps


@pytest.mark.parametrize("step", [2_000, 50_000])
def test_threads_always_read_ahead_in_a_slow_loop(step):
    assert share_read_ahead(Pace(), step, step / 2) == 1


def test_a_quick_loop_goes_the_quicker_way_and_notices_when_that_changes():
    pace = Pace()
    assert share_read_ahead(pace, ahead=600, alone=400) < 0.1
    assert share_read_ahead(pace, ahead=300, alone=900) > 0.8
    assert share_read_ahead(pace, ahead=300, alone=150, steps=40_000) < 0.5


def test_a_slow_read_calls_the_threads_back_at_once_and_a_hiccup_is_soon_forgotten():
    pace = Pace()
    share_read_ahead(pace, ahead=600, alone=400, steps=100)
    assert not pace.reads_ahead
    pace.note(0.05)
    assert pace.reads_ahead
    assert share_read_ahead(pace, ahead=600, alone=400, steps=320) <= 0.1
