"""How batches travel from a worker process.

Torch would put each tensor into new shared memory, which has a high fixed cost and faults on every page. Here small
tensors go through the pipe, and large ones through a few shared blocks that are used over and over.
"""

import io
import pickle
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.tensors.buffers import ALIGNMENT, POOLED_TYPES, empty_array
from datamodules.tensors.devices import is_plain

LARGEST_PIPED = 1 << 15  # bytes


class Parcel(NamedTuple):
    pickled: bytes
    block: Tensor | None
    """The bytes of the large tensors. They must be unpacked before the packer comes round to this block again."""
    others: list[Tensor]
    """The tensors that are shared already, or of an unusual kind. Torch sends those in its own way."""


class Packer:
    """Packs values into parcels, with so many shared `blocks` in turn."""

    def __init__(self, blocks: int) -> None:
        self._blocks: deque[Tensor | None] = deque([None] * blocks)

    def pack(self, value: Any) -> Parcel:
        stream = io.BytesIO()
        pickler = _Pickler(stream)
        pickler.dump(value)
        block = self._next_block(pickler.block_size) if pickler.large else None
        for start, array in pickler.large:
            np.ndarray(array.shape, array.dtype, block.numpy(), start)[...] = array  # type: ignore[union-attr]
        return Parcel(stream.getvalue(), block, pickler.others)

    def _next_block(self, size: int) -> Tensor:
        block = self._blocks.popleft()
        if block is None or len(block) < size:
            block = torch.empty(size, dtype=torch.uint8).share_memory_()
        self._blocks.append(block)
        return block


def unpack(parcel: Parcel) -> Any:
    """The packed value, in memory of its own."""
    return _Unpickler(parcel).load()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.large: list[tuple[int, np.ndarray]] = []
        self.others: list[Tensor] = []
        self.block_size = 0

    def persistent_id(self, value: Any) -> Any:
        """An ordinary tensor becomes its bytes or its place in the block, with its type and shape."""
        if type(value) is not Tensor:
            return None
        if not (is_plain(value) and value.dtype in POOLED_TYPES and value.is_contiguous()) or _is_large_and_shared(
            value
        ):
            self.others.append(value)
            return len(self.others) - 1
        array = value.numpy()
        if array.nbytes <= LARGEST_PIPED:
            return array.tobytes(), array.dtype.str, array.shape
        start = self.block_size
        self.large.append((start, array))
        self.block_size += array.nbytes + -array.nbytes % ALIGNMENT
        return start, array.dtype.str, array.shape


def _is_large_and_shared(tensor: Tensor) -> bool:
    return tensor.nbytes > LARGEST_PIPED and tensor.is_shared()


class _Unpickler(pickle.Unpickler):
    def __init__(self, parcel: Parcel) -> None:
        super().__init__(io.BytesIO(parcel.pickled))
        self.parcel = parcel

    def persistent_load(self, saved: Any) -> Tensor:
        if isinstance(saved, int):
            return self.parcel.others[saved]
        place, dtype, shape = saved
        out = empty_array(shape, dtype)
        if isinstance(place, bytes):
            out[...] = np.ndarray(shape, dtype, place)
        else:
            out[...] = np.ndarray(shape, dtype, self.parcel.block.numpy(), place)  # type: ignore[union-attr]
        return torch.from_numpy(out)
