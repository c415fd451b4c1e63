"""Output memory that is reused once nothing refers to it.

Writing to freshly allocated memory is up to ten times slower than writing to memory that has been
touched before, because every page faults. A block returns to the pool only when the last tensor,
array or view on it has died, so a batch that someone still holds is never overwritten.
"""

import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np
import torch
from numpy.typing import DTypeLike

SMALLEST_POOLED = 1 << 17
IDLE_BYTES_PER_SIZE = 1 << 30
FEWEST_IDLE, MOST_IDLE = 8, 64  # blocks of one size; a pass uses a few more than it has threads, for each camera
MOST_ROOM_PER_BYTE = 16  # an output that is kept holds its whole block
ALIGNMENT = 64
POOLED_TYPES = {torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool}

_pinned: ContextVar[bool] = ContextVar("pinned", default=False)
_idle: dict[int, deque[memoryview]] = {}
Loan = tuple[object, deque[memoryview], memoryview]
_lent: dict[int, Loan] = {}
"""For each block in use, the weak reference that will give it back, and where to. `weakref.finalize` is slower."""


@contextmanager
def pinned() -> Iterator[None]:
    """Within this, the calling thread's large outputs come from torch's pool of page-locked memory."""
    token = _pinned.set(True)
    try:
        yield
    finally:
        _pinned.reset(token)


def empty_array(shape: Sequence[int], dtype: DTypeLike, room: int = 0) -> np.ndarray:
    """Like `np.empty`, on reused memory.

    Outputs of varying size take turns on the same blocks, which are still in the processor's cache, if they all ask
    for the same `room`, in bytes. One that is far smaller than that gets a block of its own size.
    """
    dtype = np.dtype(dtype)
    count = int(math.prod(shape))
    size = count * dtype.itemsize
    if size < SMALLEST_POOLED:
        return np.empty(shape, dtype)
    if _pinned.get():
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().view(dtype).reshape(shape)
    wanted = room if size < room <= size * MOST_ROOM_PER_BYTE else size
    capacity = 1 << (wanted - 1).bit_length()
    if (idle := _idle.get(capacity)) is None:
        idle = _idle[capacity] = deque(maxlen=min(MOST_IDLE, max(FEWEST_IDLE, IDLE_BYTES_PER_SIZE // capacity)))
    try:
        block = idle.pop()
    except IndexError:
        memory = np.empty(capacity + ALIGNMENT, np.uint8)
        block = memory[-memory.ctypes.data % ALIGNMENT :].data
    # The base of `lease` is not an array, so NumPy makes `lease` the base of every view on it.
    lease = np.frombuffer(block, dtype, count)
    watcher = weakref.ref(lease, _give_back)
    _lent[id(watcher)] = watcher, idle, block
    return lease.reshape(shape)


def _give_back(watcher: object, lent: dict[int, Loan] = _lent) -> None:  # an argument, since globals go at exit
    _, idle, block = lent.pop(id(watcher))
    idle.append(block)


def empty_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An uninitialised tensor; on reused memory if `device` is the CPU."""
    if device.type == "cpu":
        return torch.from_numpy(empty_array(shape, _numpy_type(dtype)))
    return torch.empty(tuple(shape), dtype=dtype, device=device)


def empty_floats(shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """`empty_tensor` of float32."""
    return empty_tensor(shape, torch.float32, device)


@cache
def _numpy_type(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def release() -> None:
    """Gives the idle blocks back to the system."""
    for idle in list(_idle.values()):
        idle.clear()  # a block that is still in use refers to this, and would keep them all
    _idle.clear()
