import json
import math
import shutil

import cv2
import numpy as np
import pytest
import torch

from datamodules import DataError, MultiViewDataModule
from datamodules.testing.probes import tensors
from tests.multiview.formats import SIZE, edit_json, save, shoot, write_nerf, write_tum, write_unified

SHOT = shoot()


def clip(path, **options):
    return next(iter(MultiViewDataModule({"test": path}, batch_size=99, **options).test_dataloader()))


def assert_close(actual, expected):
    torch.testing.assert_close(dict(tensors(actual)), dict(tensors(expected)), atol=1e-4, rtol=1e-5)


def warp_error(batch, a, b, views=(0, 0)):
    """The median difference between frame b's depth and that of frame a's points seen from b."""
    (source, target), depth = ((batch["cams"][0, t, v] for t, v in zip((a, b), views, strict=True)), batch["depth"][0])
    pixels, z = target.project(source.unproject(depth[a, views[0]]))
    x, y = pixels.round().long().unbind(-1)
    inside = (depth[a, views[0], 0] > 0) & (x >= 0) & (y >= 0) & (x < target.hw[1]) & (y < target.hw[0])
    seen = depth[b, views[1], 0, y[inside], x[inside]]
    return (seen - z[inside])[seen > 0].abs().median().item()


@pytest.mark.parametrize("size", [None, (120, 200), (600, 700)])
def test_real_depth_and_cameras_agree_within_20_mm(real, size):
    batch = clip(real / "multiview/rgbd_dataset_freiburg1_rpy", image_size=size, reference_camera=0)
    assert np.median([warp_error(batch, frame, frame + 8) for frame in range(5)]) < 0.02
    assert batch["fps"].item() == pytest.approx(30, abs=1.5)


def test_real_blender_files_are_one_scene_on_white(real):
    module = MultiViewDataModule({"test": real / "multiview/lego_test"}, num_frames=1)
    (batch,) = module.test_dataloader()
    focal, camera = 25 / math.tan(0.6911112070083618 / 2), batch["cams"][0, 0, 0]
    assert (len(batch["index"]), len(module.groups("test"))) == (2, 1)
    assert np.allclose(camera.K, [[focal, 0, 24.5], [0, focal, 24.5], [0, 0, 1]])
    assert np.allclose(camera.project(torch.zeros(3))[0], 24.5, atol=0.01)
    assert (batch["rgb"][..., 0, 0] == 1).all()
    assert not batch["depth"].any()


def test_generated_depth_agrees_between_views(sample):
    assert warp_error(clip(sample("multiview") / "scene_0"), 0, 3, (0, 1)) < 0.03


@pytest.mark.parametrize("size", [None, (12, 40)])
def test_one_scene_gives_the_same_batch_in_every_format(tmp_path, size):
    expected = clip(write_unified(tmp_path / "unified", SHOT), image_size=size)
    if size is None:
        assert np.array_equal((255 * expected["rgb"][0, :, 0].permute(0, 2, 3, 1)).round(), SHOT.rgb)
        assert np.allclose(expected["depth"][0, :, 0, 0], SHOT.millimetres / 1000)
        assert np.allclose(expected["cams"].Tcw[0, :, 0], SHOT.poses)
    others = [
        write_nerf(tmp_path / "nerf", SHOT),
        write_tum(tmp_path / "tum", SHOT),
        write_unified(tmp_path / "w2c", SHOT, inverted=True),
    ]
    for folder in others:
        assert_close(clip(folder, image_size=size), expected)
        assert_close(clip(folder, image_size=size, cache_frames=False), expected)


@pytest.mark.parametrize("cache_frames", [True, False])
def test_video_frames_go_with_their_poses(tmp_path, cache_frames):
    shot = shoot(90)
    shot.rgb[:] = 20 + 2 * np.arange(90)[:, None, None, None]
    shot.rgb[1::2, :, :, 0] = 255
    batch = clip(write_unified(tmp_path, shot, video=True), num_frames=5, frame_stride=11, cache_frames=cache_frames)
    frames = batch["frame_indices"].flatten()
    assert np.abs(255 * batch["rgb"].mean((2, 4, 5)).flatten(0, 1).numpy() - shot.rgb[frames].mean((1, 2))).max() < 9
    assert np.allclose(batch["cams"].Tcw.flatten(0, 2), shot.poses[frames], atol=1e-6)


def test_the_instant_ngp_dialect(tmp_path):
    expected = clip(write_nerf(tmp_path, SHOT))
    content = json.loads((tmp_path / "transforms.json").read_text())
    for frame in content["frames"]:
        frame |= {
            "file_path": frame["file_path"].replace("/", "\\"),
            "depth_path": frame.pop("depth_file_path"),
            "fl_y": 56,
        }
    doubled = {
        "w": 64.0,
        "h": 48.0,
        "cx": 31,
        "cy": 25.5,
        "fl_y": 1,
        "x_fov": math.degrees(2 * math.atan(16 / 30)),
        "fl_x": None,
    }
    text = json.dumps(content | doubled | {"integer_depth_scale": 0.002}, indent=1)
    (tmp_path / "transforms.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_close(clip(tmp_path, scale_depth=0.5), expected)


def test_tum_lists_as_people_save_them(tmp_path):
    expected = clip(write_tum(tmp_path, SHOT))
    for file in tmp_path.glob("*.txt"):
        lines = file.read_text().replace(" ", ",\t").splitlines()[::-1]
        file.write_text("\n\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    assert_close(clip(tmp_path), expected)


def test_tum_frames_with_no_pose_or_depth_nearby_are_marked_and_not_shifted(tmp_path):
    expected = clip(write_tum(tmp_path, SHOT))
    for name, line in (("depth.txt", 2), ("groundtruth.txt", 5)):
        lines = (tmp_path / name).read_text().splitlines()
        (tmp_path / name).write_text("\n".join(lines[:line] + lines[line + 1 :]))
    expected["depth"][0, 2], expected["pose_valid"][0, 4] = 0, False
    expected["cams"].Tcw[0, 4] = expected["cams_orig"].Tcw[0, 4] = torch.eye(4)
    assert_close(clip(tmp_path), expected)
    (tmp_path / "calibration.txt").unlink()
    assert not clip(tmp_path)["intrinsics_valid"].any()


@pytest.mark.parametrize("fisheye", [False, True])
def test_lens_distortion_is_removed(tmp_path, fisheye):
    write_nerf(tmp_path, SHOT)
    point, zero, lens = np.array([[[0.4, 0.3, 1.0]]]), np.zeros(3), np.array([-0.6, 0.1, 0, 0])
    x, y = (cv2.fisheye if fisheye else cv2).projectPoints(point, zero, zero, SHOT.K, lens)[0].ravel()
    rows, columns = np.indices(SIZE)
    save(tmp_path / "images/0.png", (255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 2)).astype(np.uint8))
    clip(tmp_path)  # cached without the lens, which must not survive the edit
    edit_json(tmp_path / "transforms.json", k1=-0.6, k2=0.1, camera_model="OPENCV_FISHEYE" if fisheye else "OPENCV")
    found = np.unravel_index(clip(tmp_path)["rgb"][0, 0, 0, 0].argmax().item(), SIZE)[::-1]
    straight = (SHOT.K @ point.ravel())[:2]
    assert np.abs(found - straight).max() < 0.8 < np.abs([x, y] - straight).max()


def test_unusable_depth_is_unknown_and_small_depth_is_enlarged(tmp_path):
    write_unified(tmp_path, SHOT)
    for file in (tmp_path / "depth/cam").iterdir():
        np.savez(file, depth=np.array([[np.nan, np.inf], [-1, 30]], np.float32))
    depth = clip(tmp_path, clip_depth=10, scale_depth=2)["depth"][0, 0, 0, 0]
    assert np.array_equal(depth, np.kron([[0, 0], [0, 20]], np.ones((12, 16))))
    for file in (tmp_path / "depth/cam").iterdir():
        np.savez(file, depth=np.array([[65535, 1500]], np.uint16))
    assert clip(tmp_path)["depth"].unique().tolist() == pytest.approx([0, 1.5])


def test_listed_frames_with_no_image_can_be_skipped(tmp_path):
    (write_nerf(tmp_path, SHOT) / "images/1.png").unlink()
    batch = clip(tmp_path, num_frames=9, skip_missing=True)
    assert np.allclose(batch["cams"].Tcw[0, :2, 0], SHOT.poses[[0, 2]])


@pytest.mark.parametrize(
    ("write", "damage", "cause"),
    [
        (write_nerf, lambda x: (x / "images/1.png").unlink(), "transforms.json: lists images/1.png.*skip_missing"),
        (write_nerf, lambda x: (x / "depths/1.png").unlink(), "depths/1.png: is missing"),
        (write_nerf, lambda x: save(x / "depths/1.png", SHOT.rgb[0]), "depths/1.png: .*one channel"),
        (write_nerf, lambda x: (x / "transforms.json").write_text("[" * 99_999), "transforms.json: cannot be read"),
        (write_nerf, lambda x: edit_json(x / "transforms.json", frames=[{}]), "transforms.json: frame 0 needs"),
        (write_nerf, lambda x: edit_json(x / "transforms.json", fl_x="wide"), "transforms.json: .*'wide'"),
        (
            write_nerf,
            lambda x: edit_json(x / "transforms.json", camera_model="EQUIRECTANGULAR"),
            "transforms.json: .*Undistort",
        ),
        (write_tum, lambda x: (x / "groundtruth.txt").write_text("#\n1 2 3"), "groundtruth.txt: line 2"),
        (write_tum, lambda x: (x / "rgb/3.png").unlink(), "rgb/3.png: is missing"),
        (write_unified, lambda x: (x / "lowdim/0000000000.pkl").touch(), "lowdim/0000000000.pkl: is a pickle"),
        (
            write_unified,
            lambda x: np.savez(x / "lowdim/cam/0000000002.npz", intrinsics=[{}], extrinsics=0),
            ".*2.npz: .*pickled",
        ),
        (
            write_unified,
            lambda x: edit_json(x / "metadata.json", num_frames=14),
            "lowdim/cam/0000000013.npz: is missing",
        ),
        (write_unified, lambda x: edit_json(x / "metadata.json", cameras=None), "metadata.json: needs"),
        (
            write_unified,
            lambda x: edit_json(x / "metadata.json", intrinsics={"model": "fisheye"}),
            "metadata.json: .*Undistort",
        ),
        (write_unified, lambda x: shutil.rmtree(x / "rgb/cam"), "rgb: holds images for none"),
    ],
)
def test_a_damaged_scene_is_named_with_its_file(tmp_path, write, damage, cause):
    damage(write(tmp_path / "scene", SHOT))
    with pytest.raises(DataError, match=f"scene/{cause}"):
        clip(tmp_path)
