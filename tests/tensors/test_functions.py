import math
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import transforms
from datamodules.tensors import buffers
from datamodules.tensors.depth import depth_in_metres
from tests.devices import META, watch

sides = st.tuples(st.integers(1, 20), st.integers(1, 20))


@given(st.integers(1, 60), st.integers(1, 5), st.integers(0, 30), st.floats(0, 1), st.integers(1, 5))
def test_a_window_is_the_longest_valid_one_within_its_limits(frames, stride, trim, offset, ratio):
    window, strided = (transforms.temporal_window(frames, stride, trim, offset, ratio), range(0, frames, stride))
    assert set(window) <= set(strided)
    assert (len(window) - 1) % ratio == 0
    assert len(window) <= min(trim or frames, len(strided)) < len(window) + ratio


@given(sides, sides, st.lists(st.integers(0, 3), max_size=2), st.booleans())
def test_images_equal_plain_bilinear_interpolation(old, new, leading, standardise):
    images = torch.from_numpy(np.random.default_rng(0).integers(256, size=(*leading, 3, *old), dtype=np.uint8))
    mean, std = (transforms.IMAGENET_MEAN, transforms.IMAGENET_STD) if standardise else (None, None)
    expected = torch.nn.functional.interpolate(images.view(-1, 3, *old) / 255, new, mode="bilinear")
    if standardise:
        expected = (expected - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    actual = transforms.normalize_images(images, new, mean, std)
    torch.testing.assert_close(actual, expected.view(*leading, 3, *new), atol=1e-4, rtol=0)


@given(st.tuples(*[st.integers(1, 9)] * 3))
def test_voxel_functions_invert_each_other_in_the_stated_order(grid):
    bounds, index = [[-1, 0, 2], [1, 0.5, 5]], torch.arange(int(np.prod(grid)))
    centres = transforms.voxel_center(index, bounds, grid)
    assert torch.equal(transforms.voxel_index(centres, bounds, grid), index)
    assert centres.tolist() == sorted(centres.tolist())
    outside = torch.tensor([[-9.0, -9, -9], [1, 0.5, 5], [9, 9, 9]])
    assert transforms.voxel_index(outside, bounds, grid).tolist() == [0, index[-1], index[-1]]
    assert transforms.in_volume(outside, bounds).tolist() == [False, True, False]


@given(st.tuples(*[st.floats(-4, 4)] * 3), st.floats(0.1, 9), st.floats(-2, 2))
def test_six_numbers_give_back_the_rotation_even_when_stretched_and_sheared(vector, stretch, shear):
    matrix = torch.from_numpy(Rotation.from_rotvec(vector).as_matrix())
    x, y = transforms.rotation_to_6d(matrix).chunk(2)
    assert torch.allclose(transforms.rotation_from_6d(torch.cat([stretch * x, y + shear * x])), matrix)


def test_outputs_that_ask_for_the_same_room_take_turns_on_one_block():
    buffers.release()
    assert len({buffers.empty_array((n << 17,), np.uint8, room=1 << 21).ctypes.data for n in (1, 9, 3, 16)}) == 1


def test_a_small_output_does_not_hold_a_huge_block():
    assert buffers.empty_array((1 << 17,), np.uint8, room=1 << 25).base.base.nbytes < 1 << 18


def test_idle_blocks_are_released_although_another_of_their_size_is_still_in_use():
    held, dropped = (buffers.empty_array((1 << 17,), np.uint8) for _ in range(2))
    memory = weakref.ref(dropped.base.base.obj.base)
    del dropped
    assert memory() is not None
    buffers.release()
    assert memory() is None
    del held


def test_pinned_outputs_are_on_the_host_whatever_the_default_device(monkeypatch):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory, **options: empty(*size, **options))  # it needs CUDA
    with META, buffers.pinned():
        assert buffers.empty_array((2, 1 << 17), np.float32).shape == (2, 1 << 17)


def test_a_block_is_reused_only_after_its_last_view_has_died():
    def take():
        return buffers.empty_floats((1 << 18,), torch.device("cpu"))

    buffers.release()
    address = (view := take()[5:].numpy()[:9]).ctypes.data - 20
    assert (other := take()).data_ptr() != address
    del view
    assert take().data_ptr() == address != other.data_ptr()


@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (4, 1, 1, 1), (2, 3, 17, 31), (0, 3, 4, 4)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_every_stored_value_is_converted_exactly_wherever_it_lies(shape, channels_last):
    for first in range(0, 256, 3):
        images = (torch.arange(math.prod(shape)) + first).to(torch.uint8).view(shape)
        images = images.contiguous(memory_format=torch.channels_last) if channels_last else images
        assert torch.equal(transforms.normalize_images(images), images / 255)
        whole = transforms.normalize_images(images, mean=[0.4], std=[0.3])
        assert torch.equal(transforms.normalize_images(images.split(1), mean=[0.4], std=[0.3]), whole)
        torch.testing.assert_close(transforms.normalize_images(images.float(), mean=[0.4], std=[0.3]), whole)


@pytest.mark.parametrize("size", [(3, 4), (400, 401)])
@pytest.mark.parametrize("limits", [None, torch.tensor([5, math.inf, 0.3])])
def test_depth_is_scaled_and_capped_frame_by_frame(size, limits):
    stored = torch.from_numpy(np.random.default_rng(0).integers(1 << 16, size=(3, 1, *size), dtype=np.uint16))
    units = torch.tensor([0.001, 0.0002, 1])
    expected = stored.float() * units.view(3, 1, 1, 1)
    expected = expected if limits is None else expected.minimum(limits.view(3, 1, 1, 1))
    assert torch.equal(depth_in_metres(stored.split(2), size, units, limits), expected)


@pytest.mark.parametrize("steps", [1000, 5000, 256, 333.33])
@pytest.mark.parametrize("side", [16, 256])
def test_depth_can_be_divided_exactly(steps, side):
    stored = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16)).view(-1, 1, side, side)
    units = torch.full((len(stored),), float(steps))
    actual = depth_in_metres([stored], (side, side), units, None, divide=True)
    assert torch.equal(actual, stored.float() / units.view(-1, 1, 1, 1))


@given(st.lists(st.integers(0, 4), max_size=5), st.integers(0, 2))
def test_padding_keeps_each_rows_items_in_order(counts, spare):
    values, longest = torch.arange(2.0 * sum(counts)).view(-1, 2) + 1, max(counts, default=0) + spare
    padded, mask = transforms.pad_packed(values, torch.tensor([0, *counts]).cumsum(0), longest if spare else None)
    assert padded.shape == (len(counts), longest, 2)
    assert mask.sum(1).tolist() == counts
    assert torch.equal(padded[mask], values)
    assert not padded[~mask].any()


def test_no_function_waits_for_a_device():
    images, points = torch.zeros(2, 3, 4, 4, dtype=torch.uint8, device=META), torch.zeros(5, 3, device=META)
    bounds, grid = [[0, 0, 0], [1, 1, 1]], (2, 2, 2)

    def work():
        transforms.normalize_images(images, (8, 8), transforms.IMAGENET_MEAN, transforms.IMAGENET_STD)
        depth_in_metres([images[:, :1]], (8, 8), points[:2, 0], points[:2, 0])
        transforms.voxel_center(transforms.voxel_index(points, bounds, grid), bounds, grid)
        transforms.pad_packed(points, torch.zeros(3, dtype=torch.int64, device=META), 4)

    assert not watch(work)[1].waits
