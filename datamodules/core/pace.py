"""Whether threads should read ahead, or the consumer should do each task itself."""

from statistics import fmean

SHORT_SECONDS = 0.0015
STALL_SECONDS = 0.02
SPELL = 32  # steps between two decisions; in the first half, the change of way is still under way
MOST_RISE = 1.1  # of a measured cost in one spell, so that one hiccup decides nothing
LEAST_GAIN = 1.1  # from threads, whose timings vary more
BENEFIT_OF_DOUBT = 0.998  # in each spell, for the way that is not in use, so that it is tried again in time


class Pace:
    """Threads read ahead, unless the loop is very quick.

    A hand-over is then a good part of a step, and results that wait leave the processor's cache. Whether that
    outweighs the threads depends on the machine and the work, so both ways are timed and the quicker is used.
    """

    def __init__(self) -> None:
        self.reads_ahead = True
        self._steps: list[float] = []
        self._costs = {True: 0.0, False: 0.0}

    def note(self, step_seconds: float) -> None:
        """Takes the time from the consumer's asking for one result to its asking for the next."""
        self._steps.append(step_seconds)
        if step_seconds > STALL_SECONDS:
            self.reads_ahead, self._steps = True, []
        elif len(self._steps) >= SPELL:
            self._decide(fmean(self._steps[SPELL // 2 :]))
            self._steps = []

    def _decide(self, step_seconds: float) -> None:
        before = self._costs[self.reads_ahead]
        self._costs[self.reads_ahead] = min(step_seconds, before * MOST_RISE) if before else step_seconds
        self._costs[not self.reads_ahead] *= BENEFIT_OF_DOUBT
        self.reads_ahead = step_seconds > SHORT_SECONDS or self._costs[True] * LEAST_GAIN <= self._costs[False]
