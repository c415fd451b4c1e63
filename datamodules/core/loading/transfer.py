"""How a batch crosses to a device: as a few dense tensors, without blocking, and on CUDA one batch ahead.

A reading thread makes the batch within `staging` and calls `stage` on it. The training thread takes the
staged batches through `arrive`.
"""

import copy
import dataclasses
from collections import UserList, defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from datamodules.tensors import buffers
from datamodules.tensors.camera import Camera
from datamodules.tensors.devices import copies_without_blocking, is_plain

LARGEST_JOINED = 1 << 18  # bytes; a larger tensor is worth a copy of its own
ALIGNMENT = 16  # elements; kernels that load several values at once expect a tensor to start on such a boundary

T = TypeVar("T")


class Place(NamedTuple):
    """Where a tensor of a batch lies: in which buffer, and from which element, or None if it is the whole buffer."""

    buffer: int
    start: int | None


class Staged(NamedTuple):
    """A batch, the buffers that will cross in its stead, and the place of each of its plain tensors, in order."""

    batch: Any
    buffers: list[Tensor]
    places: list[Place]


def move(batch: Any, device: torch.device) -> Any:
    """The batch with everything in it that has a `to` method on `device`, as Lightning would move it."""
    return _map_movable(batch, lambda value: _move_one(value, device))


@contextmanager
def staging(device: torch.device) -> Iterator[None]:
    """Within this, the calling thread's large outputs are made in memory that `device` can copy from directly."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), buffers.pinned():
        yield


def stage(batch: Any, device: torch.device) -> Staged:
    """Lays the batch's tensors out for the crossing, in pinned memory if `device` is a CUDA device.

    Small tensors of one type are joined into one buffer. A large one is copied only if it has to be.
    """
    if device.type == "cpu":
        return Staged(batch, [], [])
    tensors: list[Tensor] = []

    def collect(value: Any) -> Any:
        if is_plain(value):
            tensors.append(value)
        return value

    _map_movable(batch, collect)
    together: defaultdict[torch.dtype | int, list[int]] = defaultdict(list)
    for number, tensor in enumerate(tensors):
        together[tensor.dtype if tensor.nbytes <= LARGEST_JOINED else number].append(number)

    pin = device.type == "cuda"
    crossing: list[Tensor] = []
    places: dict[int, Place] = {}
    for numbers in together.values():
        if len(numbers) == 1:
            buffer, starts = _dense(tensors[numbers[0]], pin), [None]
        else:
            buffer, starts = _join([tensors[number] for number in numbers], pin)
        places |= {number: Place(len(crossing), start) for number, start in zip(numbers, starts, strict=True)}
        crossing.append(buffer)
    return Staged(batch, crossing, [places[number] for number in range(len(tensors))])


def arrive(staged: Iterator[tuple[Staged, T]], device: torch.device) -> Generator[tuple[Any, T], None, None]:
    """Yields each staged batch on `device`, with whatever came beside it.

    On CUDA, the next batch is copied on a side stream while the caller works on this one.
    """
    if device.type == "cpu":
        for item, extra in staged:
            yield move(item.batch, device), extra
    elif device.type != "cuda":
        for item, extra in staged:
            yield _rebuild(item, [_move_one(buffer, device) for buffer in item.buffers], device), extra
    else:
        stream = CopyStream(device)
        try:
            for started, extra in _one_ahead((stream.start(item), extra) for item, extra in staged):
                yield stream.hand_over(started), extra
        finally:
            stream.close()


class StartedCopy(NamedTuple):
    staged: Staged
    copies: list[Tensor]
    done: "torch.cuda.Event"


class CopyStream:
    """A CUDA stream for copies alone, so that they overlap the model's kernels."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        # Torch holds a pinned buffer back from reuse during a copy only if it recognises the tensor, which it
        # may not for a view that went through NumPy. So each buffer is kept alive here until its copy has ended.
        self._in_flight: deque[tuple[torch.cuda.Event, list[Tensor]]] = deque()

    def start(self, staged: Staged) -> StartedCopy:
        """Queues the copies of a batch, and returns at once."""
        while self._in_flight and self._in_flight[0][0].query():
            self._in_flight.popleft()
        with torch.cuda.stream(self._stream):
            copies = [buffer.to(self.device, non_blocking=True) for buffer in staged.buffers]
        done = self._stream.record_event()
        self._in_flight.append((done, staged.buffers))
        return StartedCopy(staged, copies, done)

    def hand_over(self, started: StartedCopy) -> Any:
        """The batch, safe to use on the caller's stream. That stream waits for the copies; the host does not."""
        current = torch.cuda.current_stream(self.device)
        current.wait_event(started.done)
        for tensor in started.copies:
            tensor.record_stream(current)  # or a later copy could take its memory while kernels still read it
        return _rebuild(started.staged, started.copies, self.device)

    def close(self) -> None:
        """Waits for the copies that are still under way, and only then lets go of their buffers."""
        self._stream.synchronize()
        self._in_flight.clear()


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yields each item once the next has been made. A failure still comes after every item before it."""
    waiting: deque[T] = deque()
    try:
        for item in items:
            waiting.append(item)
            if len(waiting) > 1:
                yield waiting.popleft()
    except Exception:
        yield from waiting
        raise
    yield from waiting


def _dense(tensor: Tensor, pin: bool) -> Tensor:
    """The tensor without gaps or repeats in memory. A channels-last tensor stays so, as it would under `to`."""
    if tensor.is_contiguous() and (not pin or tensor.is_pinned()):
        return tensor
    return torch.empty_like(tensor, pin_memory=pin).copy_(tensor)


def _join(tensors: list[Tensor], pin: bool) -> tuple[Tensor, list[Any]]:
    """One flat buffer that holds the tensors, and the element at which each starts."""
    starts, end = [], 0
    for tensor in tensors:
        starts.append(end)
        end += tensor.numel() + -tensor.numel() % ALIGNMENT
    buffer = torch.empty(end, dtype=tensors[0].dtype, device="cpu", pin_memory=pin)
    for tensor, start in zip(tensors, starts, strict=True):
        _part(buffer, start, tensor).copy_(tensor)
    return buffer, starts


def _part(buffer: Tensor, start: int, like: Tensor) -> Tensor:
    return buffer[start : start + like.numel()].view(like.shape)


def _rebuild(staged: Staged, copies: list[Tensor], device: torch.device) -> Any:
    """The staged batch with each plain tensor taken from the buffers' `copies`, and all else moved by its `to`."""
    places = iter(staged.places)

    def replace(value: Any) -> Any:
        if not is_plain(value):
            return _move_one(value, device)
        buffer, start = next(places)
        # `data` unties the part from its neighbours: autograd would take a change to one for a change to all.
        return copies[buffer] if start is None else _part(copies[buffer], start, value).data

    return _map_movable(staged.batch, replace)


def _move_one(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=copies_without_blocking(device))
    moved = value.to(device)
    return value if moved is None else moved  # some objects move in place


def _map_movable(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of a nested value, with `function` applied to the tensors of cameras and to whatever has a `to`."""
    kind = type(value)
    if kind is str:
        return value
    if kind is Camera:
        return Camera(function(value.K), function(value.Tcw), value.hw)
    if callable(getattr(kind, "to", None)):
        return function(value)
    if dataclasses.is_dataclass(kind) and not isinstance(value, Mapping):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):  # set through `object`, so that frozen classes work too
                object.__setattr__(result, field.name, _map_movable(getattr(value, field.name), function))
        return result
    if isinstance(value, Mapping):
        items = {key: _map_movable(item, function) for key, item in value.items()}
        if isinstance(value, defaultdict):
            return kind(value.default_factory, items)
        return items if kind is dict else kind(items)
    if isinstance(value, list | tuple | deque | UserList):
        members = [_map_movable(item, function) for item in value]
        return kind(*members) if hasattr(value, "_fields") else kind(members)
    return value
