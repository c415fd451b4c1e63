import pytest

from datamodules.core.pace import SPELL, Pace


def share_read_ahead(pace, ahead, alone, steps=8000):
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
    assert share_read_ahead(pace, ahead=600, alone=400) < 0.05
    assert share_read_ahead(pace, ahead=300, alone=900) > 0.95
    share_read_ahead(pace, ahead=300, alone=150)
    assert share_read_ahead(pace, ahead=300, alone=150) < 0.05


def test_a_bad_first_trial_is_soon_repeated():
    pace = Pace()
    share_read_ahead(pace, ahead=600, alone=5000, steps=2 * SPELL)
    assert share_read_ahead(pace, ahead=600, alone=400) < 0.05


def test_a_slow_read_calls_the_threads_back_at_once_and_for_one_spell():
    pace = Pace()
    share_read_ahead(pace, ahead=600, alone=400, steps=6 * SPELL)
    assert not pace.reads_ahead
    pace.note(0.05)
    assert share_read_ahead(pace, ahead=600, alone=400, steps=SPELL) == 1
    assert not pace.reads_ahead
