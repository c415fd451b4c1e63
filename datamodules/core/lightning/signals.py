"""Holds back Ctrl-C and a cluster's signal while the weights are being changed.

Python handles a signal between any two instructions, so a checkpoint could else catch an optimizer halfway
through its parameters. A second signal is handled at once, in case the step hangs.
"""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], Any]


class HeldSignals:
    def __init__(self) -> None:
        self.holding = False
        self._handlers: dict[int, Handler] = {}
        self._held: int | None = None

    def install(self, numbers: list[int]) -> None:
        """Stands in front of the present handlers of these signals."""
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if callable(handler := signal.getsignal(number)) and number not in self._handlers:
                    self._handlers[number] = handler
                    signal.signal(number, self._receive)

    def uninstall(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._receive:
                signal.signal(number, handler)
        self._handlers, self._held, self.holding = {}, None, False

    def release(self) -> None:
        """Stops holding, and handles a signal that came meanwhile."""
        number, self._held, self.holding = self._held, None, False
        if number is not None:
            self._handlers[number](number, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.holding and self._held is None:
            self._held = number
        else:
            self._handlers[number](number, frame)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return HeldSignals, ()
