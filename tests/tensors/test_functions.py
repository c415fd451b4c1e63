import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import transforms
from datamodules.tensors import buffers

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


def test_a_block_is_reused_only_after_its_last_view_has_died():
    def take():
        return buffers.empty_floats((1 << 18,), torch.device("cpu"))

    buffers.release()
    address = (view := take()[5:].numpy()[:9]).ctypes.data - 20
    assert (other := take()).data_ptr() != address
    del view
    assert take().data_ptr() == address != other.data_ptr()
