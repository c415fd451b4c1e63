"""Whether threads should read ahead, or the consumer should do each task itself."""

from math import inf
from statistics import fmean

SHORT_SECONDS = 0.0015  # a loop whose steps take longer on average always has its tasks read ahead
STALL_SECONDS = 0.02  # one step this long calls the threads back at once
SPELL = 32  # steps between two decisions; the first half is not counted, since it still shows the last decision
MOST_SPELLS_BETWEEN_TRIALS = 128
MOST_RISE = 1.1  # a cost grows by at most this factor in one spell, so that a hiccup decides nothing
LEAST_GAIN = 1.1  # threads must be quicker by this factor, since their timings vary more


class Pace:
    """Decides from the times of a loop's steps whether threads read ahead. They do, unless the loop is very quick.

    In such a loop, handing a task to a thread is a good part of a step, and results that wait leave the processor's
    cache. Whether threads still pay depends on the machine and the work. So both ways are timed, a spell of steps at a
    time, and the quicker is used. The other gets a trial now and then, more often at first.
    """

    def __init__(self) -> None:
        self.reads_ahead = True
        self._steps: list[float] = []
        self._spells, self._next_trial = 0, 1
        self._costs = {True: inf, False: inf}
        """The seconds a step takes, with and without reading ahead."""

    def note(self, step_seconds: float) -> None:
        """Takes the time from the consumer's asking for one result to its asking for the next."""
        self._steps.append(step_seconds)
        if step_seconds > STALL_SECONDS:
            self.reads_ahead, self._steps = True, []
        elif len(self._steps) >= SPELL:
            mean, self._steps = fmean(self._steps[SPELL // 2 :]), []
            self._costs[self.reads_ahead] = min(mean, self._costs[self.reads_ahead] * MOST_RISE)
            self.reads_ahead = mean > SHORT_SECONDS or self._reads_ahead_in_a_quick_loop()

    def _reads_ahead_in_a_quick_loop(self) -> bool:
        threads_are_quicker = self._costs[True] * LEAST_GAIN <= self._costs[False]
        self._spells += 1
        if self._spells < self._next_trial:
            return threads_are_quicker
        self._next_trial += min(3 * self._spells, MOST_SPELLS_BETWEEN_TRIALS)
        return not threads_are_quicker
