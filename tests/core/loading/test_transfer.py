import gc
import weakref
from collections import OrderedDict, defaultdict, namedtuple
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from datamodules.core.context import Context
from datamodules.core.loading import transfer
from datamodules.core.loading.transfer import arrive, move, stage, staging
from datamodules.tensors.buffers import empty_array
from datamodules.tensors.camera import Camera
from datamodules.tensors.devices import CPU
from tests.devices import META, watch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


class Graph:
    def __init__(self):
        self.x = torch.ones(2)

    def to(self, device):
        self.x = self.x.to(device)


def crossed(batch, device):
    return next(arrive(iter([(stage(batch, device), None)]), device))[0]


def rebuilt_on_the_host(batch):
    staged = stage(batch, META)
    return transfer._rebuild(staged, [buffer.clone() for buffer in staged.buffers], CPU)


@pytest.mark.parametrize("send", [move, crossed])
def test_everything_with_a_to_method_moves_within_any_nesting(send):
    one = torch.ones(2)
    batch = {
        "nested": [(one, {"deep": Pair(one, "text")})],
        "frozen": Frozen(one),
        "ordered": OrderedDict(x=one),
        "default": defaultdict(list, x=one),
        "camera": Camera(torch.eye(3), torch.eye(4), (2, 2)),
        "graph": Graph(),
        "packed": pack_sequence([one]),
        "learned": torch.ones(1, requires_grad=True),
        "other": (range(3), b"bytes", None),
    }
    moved = send(batch, META)
    assert all(type(moved[key]) is type(batch[key]) for key in batch)
    ((first, inner),) = moved["nested"]
    tensors = [first, inner["deep"].x, moved["frozen"].x, moved["ordered"]["x"], moved["default"]["x"]]
    tensors += [moved["camera"].K, moved["camera"].Tcw, moved["graph"].x, moved["packed"].data, moved["learned"]]
    assert all(tensor.is_meta for tensor in tensors)
    assert moved["packed"].batch_sizes.is_cpu
    assert moved["learned"].requires_grad
    assert (inner["deep"].y, moved["other"]) == ("text", batch["other"])
    assert batch["frozen"].x.is_cpu
    assert send(one, META).is_meta


def test_many_small_tensors_cross_in_one_copy_for_each_type():
    batch = {"boxes": [torch.ones(n, 4) for n in range(50)], "labels": [torch.arange(n) for n in range(50)]}
    batch["image"] = torch.zeros(4, 3, 200, 200)
    _, traffic = watch(lambda: crossed(batch, META))
    assert len(traffic.copies) == 3
    assert any(tensor is batch["image"] for tensor in traffic.copies)
    assert not traffic.waits


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.lists(st.integers(0, 5), max_size=3), st.sampled_from("?Bqefd"), st.booleans())))
def test_staging_keeps_every_value(layouts):
    rng, batch = np.random.default_rng(0), []
    for shape, dtype, expanded in layouts:
        tensor = torch.from_numpy(np.asarray(rng.integers(3, size=shape)).astype(dtype))
        batch.append(tensor.expand(2, *shape).transpose(0, -1) if expanded else tensor)
    torch.testing.assert_close(rebuilt_on_the_host(batch), batch, rtol=0, atol=0)


def test_changing_one_tensor_in_place_does_not_spoil_the_gradient_of_its_neighbour():
    x, y = rebuilt_on_the_host([torch.ones(2), torch.ones(2)])
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * x).sum()
    y += 1
    loss.backward()
    assert weight.grad.tolist() == [1, 1]


def test_random_numbers_reach_a_device_without_blocking():
    context = Context("train", 1, 2, np.arange(5), META)
    (uniform, normal), traffic = watch(lambda: (context.random(3), context.normal(3)))
    assert uniform.is_meta
    assert normal.is_meta
    assert not traffic.waits
    on_host = Context("train", 1, 2, np.arange(5))
    torch.testing.assert_close(traffic.copies, [on_host.random(3), on_host.normal(3)], rtol=0, atol=0)


def test_the_watcher_sees_the_usual_stalls():
    x = torch.ones(3, device=META)
    for stall in (lambda: torch.ones(3).to(META), lambda: x.new_tensor([1]), lambda: x[torch.arange(2)]):
        assert watch(stall)[1].waits


class FakeCuda:
    """Streams that write down what is asked of them. A copy ends only when `ended` says so."""

    def __init__(self, monkeypatch):
        self.log, self.ended, self.events = [], 0, 0
        for name in ("Stream", "current_stream"):
            monkeypatch.setattr(torch.cuda, name, lambda device: self)
        monkeypatch.setattr(torch.cuda, "stream", self.on_side_stream)

    @contextmanager
    def on_side_stream(self, stream):
        self.log.append("enter")
        yield
        self.log.append("leave")

    def record_event(self):
        number, self.events = self.events, self.events + 1
        return namedtuple("Event", "number query")(number, lambda: number < self.ended)

    def wait_event(self, event):
        self.log.append(f"wait {event.number}")

    def synchronize(self):
        self.log.append("synchronize")

    def batches(self, count, alive):
        log = self.log

        class Buffer:
            def __init__(self, number):
                self.number = number

            def to(self, device, non_blocking):
                log.append(f"copy {self.number}" if non_blocking else "block")
                return Buffer(self.number)

            def record_stream(self, stream):
                log.append(f"record {self.number}")

        for number in range(count):
            alive.add(buffer := Buffer(number))
            yield transfer.Staged({}, [buffer], []), number
        raise OSError("the next read failed")


def test_on_cuda_the_next_copy_starts_first_and_buffers_outlive_their_copies(monkeypatch):
    cuda, alive = FakeCuda(monkeypatch), weakref.WeakSet()
    batches = arrive(cuda.batches(6, alive), torch.device("cuda"))
    assert next(batches)[1] == 0
    assert cuda.log == ["enter", "copy 0", "leave", "enter", "copy 1", "leave", "wait 0", "record 0"]
    assert [next(batches)[1] for _ in range(3)] == [1, 2, 3]
    gc.collect(0)
    assert {buffer.number for buffer in alive} == {0, 1, 2, 3, 4}
    cuda.ended = 2
    assert [next(batches)[1] for _ in range(2)] == [4, 5]
    assert {buffer.number for buffer in alive} == {2, 3, 4, 5}
    assert "synchronize" not in cuda.log
    with pytest.raises(OSError, match="next read"):
        next(batches)
    assert cuda.log[-1] == "synchronize"


@needs_cuda
def test_batches_reach_a_busy_gpu_intact_and_without_a_wait():
    device = torch.device("cuda", 0)

    def staged():
        for number in range(40):
            with staging(device):
                large = torch.from_numpy(empty_array((1 << 22,), np.float32))[16:].fill_(number)
                item = stage({"large": large, "small": [torch.tensor(number), torch.tensor(-number)]}, device)
            assert all(buffer.is_pinned() for buffer in item.buffers)
            yield item, number

    busy, seen, batches = torch.ones(2048, 2048, device=device), [], arrive(staged(), device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _, (batch, number) in zip(range(38), batches, strict=False):
            busy @ busy
            noise = Context("train", 0, 0, np.arange(4), device).random()
            seen.append((number, batch["large"].min(), batch["large"].max(), *batch["small"], noise))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for number, *values, noise in seen:
        assert [value.item() for value in values] == [number, number, number, -number]
        assert torch.equal(noise.cpu(), Context("train", 0, 0, np.arange(4)).random())
