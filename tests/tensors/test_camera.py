import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.fabric.utilities import move_data_to_device
from scipy.spatial.transform import Rotation

from datamodules.testing import assert_same
from transforms import Camera, clip_depth, sanitize_intrinsics, sanitize_poses, scale_depth, scale_scene

shapes, seeds = st.lists(st.integers(1, 3), max_size=3).map(tuple), st.integers(0, 999)


def random_camera(shape, seed=0):
    rng, count = np.random.default_rng(seed), int(np.prod(shape))
    poses = np.tile(np.eye(4), (count, 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = (
        Rotation.from_rotvec(rng.normal(size=(count, 3))).as_matrix(),
        rng.normal(size=(count, 3)),
    )
    K = np.array([[5, 0.1, 2], [0, -4, 1], [0, 0, 1]]) + rng.random((count, 1, 1)) * np.diag([1, -1, 0])
    return Camera(torch.tensor(K).float().view(*shape, 3, 3), torch.tensor(poses).float().view(*shape, 4, 4), (3, 4))


@given(shapes, seeds)
def test_project_undoes_unproject_and_plucker_rays_pass_through_the_points(shape, seed):
    camera, depth = random_camera(shape, seed), 1 + torch.arange(12.0).view(1, 3, 4).expand(*shape, 1, 3, 4)
    points = camera.unproject(depth)
    pixels, z = camera.project(points)
    assert torch.allclose(pixels, torch.tensor(np.indices((3, 4))[::-1].copy()).movedim(0, -1).float(), atol=1e-4)
    assert torch.allclose(z, depth[..., 0, :, :], atol=1e-4)
    direction, moment = camera.plucker().movedim(-3, -1).chunk(2, -1)
    away = points - camera.position[..., None, None, :]
    assert torch.allclose(direction, away / away.norm(dim=-1, keepdim=True), atol=1e-5)
    assert torch.allclose(moment, torch.linalg.cross(points, direction), atol=1e-4)


def test_resizing_keeps_the_edges_of_the_image():
    camera = random_camera(())
    point = camera.unproject(torch.ones(1, 3, 4))[0, 0]
    assert camera.resize((9, 8)).project(point)[0].tolist() == pytest.approx([0.5, 1], abs=1e-5)


def test_a_cropped_camera_sees_the_points_of_the_sliced_depth():
    camera, depth = random_camera((2,)), 1 + torch.arange(24.0).view(2, 1, 3, 4)
    cropped = camera.crop(1, 1, 2, 3)
    assert cropped.hw == (2, 3)
    torch.testing.assert_close(cropped.unproject(depth[..., 1:, 1:]), camera.unproject(depth)[:, 1:, 1:])
    torch.testing.assert_close(cropped.crop(-1, -1, 3, 4).K, camera.K)


@given(seeds)
def test_each_camera_can_have_its_own_box(seed):
    camera = Camera(random_camera((), seed).K, random_camera((2, 3), seed).Tcw, (3, 4))
    boxes = 0.5 + torch.rand(4, 3, generator=torch.Generator().manual_seed(seed))
    cropped = camera.crop(*boxes, size=(6, 5))
    assert (cropped.shape, cropped.hw) == ((2, 3), (6, 5))
    for view, (top, left, height, width) in enumerate(boxes.T.tolist()):
        corners = torch.tensor([[left - 0.5, top - 0.5, 1], [left + width - 0.5, top + height - 0.5, 1]])
        seen = corners @ camera.K.inverse().T @ cropped.K[view].T
        torch.testing.assert_close(seen, torch.tensor([[-0.5, -0.5, 1], [4.5, 5.5, 1]]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("height", "message"), [(0, "above 0"), (1.5, "size="), (torch.ones(1), "size=")])
def test_a_crop_without_a_clear_size_is_refused(height, message):
    with pytest.raises(ValueError, match=message):
        random_camera(()).crop(0, 0, height, 2)


def test_anchoring_and_scaling_move_the_world_and_not_what_is_seen():
    cameras, depth = random_camera((2, 3)), torch.ones(2, 3, 1, 3, 4)
    scaled_depth, moved = scale_scene(depth, cameras.relative_to(cameras[:, :1]), 4)
    assert torch.allclose(moved.Tcw[:, 0], torch.eye(4), atol=1e-6)
    before, after = (c[:, 1].project(c[:, 2].unproject(d[:, 2])) for c, d in ((cameras, depth), (moved, scaled_depth)))
    torch.testing.assert_close(after, (before[0], 4 * before[1]), atol=1e-2, rtol=1e-3)


def test_indexing_broadcasts_shared_intrinsics_and_stacking_undoes_it():
    camera = Camera(torch.eye(3), random_camera((2, 3)).Tcw, (3, 4))
    assert (camera[1].shape, camera[..., 0].shape, camera[:, None].shape, len(camera)) == ((3,), (2,), (2, 1, 3), 2)
    assert_same(Camera.stack([camera[:, view] for view in range(3)], -1), camera[...])
    assert_same(torch.utils.data.default_collate([camera[0], camera[1]]), camera[...])


def test_mixed_precision_does_not_degrade_a_camera():
    camera = random_camera((2,))
    expected = [camera.plucker(), camera.project(torch.ones(2, 3)), camera.resize((5, 5))]
    with torch.autocast("cpu", torch.bfloat16):
        half = camera.to(torch.bfloat16)
        assert_same([half.plucker(), half.project(torch.ones(2, 3).bfloat16()), half.resize((5, 5))], expected)
    assert camera.to(torch.float64).K.dtype == torch.float64
    assert move_data_to_device({"cams": camera}, "meta")["cams"].Tcw.is_meta


def test_sanitising_marks_what_it_replaces_at_any_scale():
    poses = torch.stack(
        [torch.diag(torch.tensor(x)) for x in ([1e-4] * 3 + [1], [1.0, 1, 0, 1], [np.nan] * 4, [0.0] * 4)]
    )
    clean, valid = sanitize_poses(poses)
    assert valid.tolist() == [True, False, False, False]
    assert_same(clean, torch.stack([poses[0], *[torch.eye(4)] * 3]))
    K, valid = sanitize_intrinsics(torch.tensor([[[481, 0, 319], [0, -480, 239], [0, 0, 1.0]], [[0] * 3] * 3]), (4, 6))
    assert (valid.tolist(), K[1].tolist()) == ([True, False], [[6, 0, 3], [0, 6, 2], [0, 0, 1]])


def test_unknown_depth_never_becomes_a_surface():
    depth = torch.tensor([np.inf, -np.inf, np.nan, -1, 0, 3, 50])
    assert clip_depth(depth, 10).tolist() == [0, 0, 0, 0, 0, 3, 10]
    assert scale_depth(depth.double(), 2).tolist() == [0, 0, 0, 0, 0, 6, 100]
    assert depth[0] == np.inf
