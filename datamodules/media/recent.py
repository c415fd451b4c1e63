"""A bounded store of values that are costly to make and that several threads want."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """Keeps the values used last, up to a total `weight` of `capacity`, and always the newest.

    A pickle of it is empty.
    """

    def __init__(self, capacity: int, weight: Callable[[Value], int]) -> None:
        self.capacity, self.weight = capacity, weight
        self._values: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._total, self.has_overflowed = 0, False
        self._adopt()

    def _adopt(self) -> None:
        """A forked process has the values, but not the threads that held the lock or were making more."""
        self._lock = threading.Lock()
        self._pending: dict[Hashable, Future[Value]] = {}
        self._process = os.getpid()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.capacity, self.weight)

    def is_pending(self, key: Hashable) -> bool:
        """Whether a thread is making this value now."""
        return key in self._pending

    def held(self) -> list[Any]:
        """The keys of the values that are kept now."""
        with self._lock:
            return list(self._values)

    def forget(self, key: Hashable) -> None:
        with self._lock:
            if key in self._values:
                self._total -= self._values.pop(key)[1]

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """The value for `key`. One thread makes it, and the others wait for its result or its exception."""
        if self._process != os.getpid():
            self._adopt()
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key][0]
            mine: Future[Value] = Future()
            future = self._pending.setdefault(key, mine)
        if future is not mine:
            return future.result()
        try:
            value = make()
            self._keep(key, value)
            mine.set_result(value)
            return value
        except BaseException as error:
            mine.set_exception(error)
            raise
        finally:
            del self._pending[key]

    def _keep(self, key: Hashable, value: Value) -> None:
        weight = self.weight(value)
        with self._lock:
            self._values[key] = value, weight
            self._total += weight
            while self._total > self.capacity and len(self._values) > 1:
                self._total -= self._values.popitem(last=False)[1][1]
                self.has_overflowed = True
