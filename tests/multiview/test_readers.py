import json
import math
import os
import shutil

import cv2
import numpy as np
import pytest
import torch

from datamodules import DataError, MultiViewDataModule
from datamodules.multiview import Scene, View, pinhole
from datamodules.multiview.formats import npz
from tests.multiview.formats import (
    SIZE,
    as_uint8,
    assert_close,
    clip,
    edit_json,
    save,
    save_matrix,
    shoot,
    warp_error,
    write_nerf,
    write_scannet,
    write_seven_scenes,
    write_tum,
    write_unified,
)

SHOT = shoot()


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
        assert np.array_equal(expected["depth"][0, :, 0, 0], np.float32(SHOT.millimetres / 1000))
        assert np.allclose(expected["cams"].Tcw[0, :, 0], SHOT.poses)
    others = [
        write_nerf(tmp_path / "nerf", SHOT),
        write_tum(tmp_path / "tum", SHOT),
        write_unified(tmp_path / "w2c", SHOT, inverted=True),
        write_unified(tmp_path / os.fsdecode(b"caf\xe9"), SHOT),
    ]
    for folder in others:
        assert_close(clip(folder, image_size=size), expected)
        assert_close(clip(folder, image_size=size, cache_frames=False), expected)
    expected["fps"] *= 0
    assert_close(clip(write_scannet(tmp_path / "scannet", SHOT, step=5), image_size=size), expected)
    assert_close(clip(write_seven_scenes(tmp_path / "room/seq-01", SHOT), image_size=size), expected)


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
            "rgb/cam/0000000013.png: is missing.*num_frames 14",
        ),
        (write_unified, lambda x: edit_json(x / "metadata.json", num_frames=10**7), "rgb/.*num_frames 10,000,000"),
        (write_unified, lambda x: (x / "lowdim/cam/0000000003.npz").unlink(), "lowdim/cam/0000000003.npz: is missing"),
        (write_unified, lambda x: edit_json(x / "metadata.json", resolution=[0, 32]), "metadata.json: .*above 0"),
        (write_unified, lambda x: edit_json(x / "metadata.json", resolution=[32, 24]), "rgb/.*turned"),
        (write_nerf, lambda x: edit_json(x / "transforms.json", w=-32, h=-24), "transforms.json: .*above 0"),
        (write_nerf, lambda x: edit_json(x / "transforms.json", w=0), "transforms.json: .*above 0"),
        (write_nerf, lambda x: edit_json(x / "transforms.json", w=24, h=32), "images/0.png: is 24 high.* 32 high"),
        (write_nerf, lambda x: edit_json(x / "transforms.json", val_filenames=["a.png"]), "transforms.json: .*a.png"),
        (write_nerf, lambda x: (x / "images/4.png").write_bytes(b""), "images/4.png: is empty"),
        (write_nerf, lambda x: save(x / "depths/0.png", SHOT.millimetres[0].T), "depths/0.png: is 32 high"),
        (write_scannet, lambda x: (x / "pose/2.txt").write_text("1 2 3"), "pose/2.txt: holds 3 numbers"),
        (write_scannet, lambda x: (x / "pose/2.txt").write_text("a"), "pose/2.txt: cannot be read"),
        (write_scannet, lambda x: shutil.rmtree(x / "intrinsic"), "intrinsic/intrinsic_color.txt: is missing"),
        (
            write_scannet,
            lambda x: save_matrix(x / "intrinsic/extrinsic_depth.txt", SHOT.poses[0]),
            "intrinsic/extrinsic_depth.txt: differs",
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


def test_a_video_with_another_number_of_frames_is_refused_in_setup(tmp_path):
    write_unified(tmp_path / "a", SHOT, video=True)
    shutil.copy(write_unified(tmp_path / "b", shoot(9), video=True) / "rgb/cam.mp4", tmp_path / "a/rgb")
    with pytest.raises(DataError, match=r"cam.mp4: has 9 frames.*13"):
        MultiViewDataModule({"test": tmp_path / "a"}).setup()


def test_camera_files_of_one_episode_may_differ_in_type_and_compression(tmp_path):
    expected = clip(write_unified(tmp_path, SHOT))
    for frame, write, change in [
        (2, np.savez_compressed, np.array),
        (4, np.savez, np.float32),
        (5, np.savez, np.asfortranarray),
        (6, np.savez, np.asfortranarray),
    ]:
        write(tmp_path / f"lowdim/cam/{frame:010}.npz", extrinsics=change(SHOT.poses[frame]), intrinsics=SHOT.K)
    assert_close(clip(tmp_path), expected)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_similar_archives_are_parsed_once_and_damage_is_still_refused(tmp_path, monkeypatch, write):
    parsed, load = [], npz.load_npz
    monkeypatch.setattr(npz, "load_npz", lambda file, *names, **more: parsed.append(file) or load(file, *names, **more))
    archives, file = npz.SimilarArchives(["pose"], ["absent"]), tmp_path / "a.npz"
    for pose in SHOT.poses:
        write(file, name="cam", pose=pose)
        assert np.array_equal(archives.load(str(file)), [pose])
    assert len(parsed) == 1
    content = file.read_bytes()
    at = content.index(b"PK\x01\x02") - 20
    for damaged in (content[:-1], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
        file.write_bytes(damaged)
        with pytest.raises(DataError, match=r"a.npz"):
            archives.load(str(file))


def test_a_release_with_only_downscaled_folders(tmp_path):
    expected = clip(write_nerf(tmp_path, SHOT))
    for old, new in (("images", "images_4"), ("depths", "depths_4")):
        (tmp_path / old).rename(tmp_path / new)
    save(tmp_path / "images_16/0.png", SHOT.rgb[0, :6, :8])
    edit_json(tmp_path / "transforms.json", w=128, h=96, fl_x=None, fl_y=None, fx=120, fy=112, cx=62, cy=51)
    assert_close(clip(tmp_path), expected)


def test_a_part_whose_images_were_never_written_is_left_out_if_asked(tmp_path):
    text = (write_nerf(tmp_path, SHOT) / "transforms.json").rename(tmp_path / "transforms_train.json").read_text()
    (tmp_path / "transforms_test.json").write_text(text.replace("images/", "test/"))
    assert len(MultiViewDataModule(tmp_path, skip_missing=True, fractions=(1, 0, 0)).indices("train")) == 1
    with pytest.raises(DataError, match=r"transforms_test.json: lists test/0.png.*skip_missing"):
        clip(tmp_path)


@pytest.mark.parametrize(
    ("depth", "top", "options", "metres"),
    [
        (np.float32(2.5), {}, {}, 2.5),
        (np.float32(2.5), {"integer_depth_scale": 0.002}, {}, 2.5),
        (np.float32(250), {}, {"depth_unit": 0.01}, 2.5),
        (np.int32(2500), {}, {}, 2.5),
    ],
)
def test_float_depth_is_in_metres_unless_told_otherwise(tmp_path, depth, top, options, metres):
    file = write_nerf(tmp_path, shoot(1)) / "transforms.json"
    file.write_text(file.read_text().replace("depths/0.png", "depth.npy"))
    edit_json(file, **top)
    np.save(tmp_path / "depth.npy", np.full(SIZE, depth))
    assert clip(tmp_path, num_frames=1, **options)["depth"].unique().tolist() == pytest.approx([metres])


@pytest.mark.parametrize(
    ("name", "focal"), [("freiburg1_xyz", 525), ("freiburg2_xyz", 525), ("freiburg3_cabinet", 535.4)]
)
def test_tum_intrinsics_are_those_that_go_with_no_distortion(tmp_path, name, focal):
    (write_tum(tmp_path / name, shoot(1)) / "calibration.txt").unlink()
    assert clip(tmp_path, num_frames=1)["cams"].K[0, 0, 0, 0, 0] == pytest.approx(focal * 32 / 640)


def test_scannet_depth_of_another_size_and_camera_is_registered_to_colour(tmp_path):
    colour = shoot(5, K=pinhole(60, 56, 31, 24.5), size=(48, 64))
    depth_K = pinhole(75, 80, 43, 32)
    write_scannet(tmp_path, colour)
    save_matrix(tmp_path / "intrinsic/intrinsic_depth.txt", depth_K)
    for frame, depth in enumerate(shoot(5, K=depth_K, size=(66, 88)).millimetres):
        save(tmp_path / f"depth/{frame}.png", depth)
    save_matrix(tmp_path / "pose/3.txt", np.full((4, 4), -np.inf))
    batch = clip(tmp_path, num_frames=5)
    depth = batch["depth"][0, :, 0, 0].numpy()
    assert np.median(np.abs(depth - colour.millimetres / 1000)[depth > 0]) < 0.015
    assert not depth[:, 0].any()  # above the depth camera's view
    assert depth[:, 3:-3].all()
    assert batch["pose_valid"].flatten().tolist() == [True, True, True, False, True]
    assert np.array_equal(as_uint8(batch), colour.rgb)


def test_a_resized_scannet_export_keeps_the_sensors_intrinsics(tmp_path):
    write_scannet(tmp_path, shoot(1))
    save_matrix(tmp_path / "intrinsic/intrinsic_color.txt", pinhole(1170, 1170, 647.5, 483.5))
    save_matrix(tmp_path / "intrinsic/intrinsic_depth.txt", pinhole(577.8, 580.2, 319.5, 239.5))
    batch = clip(tmp_path, num_frames=1)
    assert np.allclose(batch["cams"].K[0, 0, 0], pinhole(1170 * 32 / 1296, 1170 * 24 / 968, 15.5, 11.5))
    assert np.allclose(batch["depth"][0, :, 0, 0], shoot(1).millimetres / 1000)


def test_seven_scenes_without_intrinsics_and_as_windows_saves_them(tmp_path):
    write_seven_scenes(tmp_path / "seq-01", SHOT)
    (tmp_path / "camera-intrinsics.txt").unlink()
    (tmp_path / "seq-01/Thumbs.db").touch()
    (tmp_path / "seq-01/._frame-000000.color.png").touch()
    for file in tmp_path.rglob("*.pose.txt"):
        file.write_text(file.read_text().replace(" ", "\t ") + "\n", encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "seq-01/frame-000001.pose.txt").unlink()
    with pytest.raises(DataError, match=r"frame-000001.pose.txt.*skip_missing"):
        clip(tmp_path)
    batch = clip(tmp_path, num_frames=9, skip_missing=True)
    assert np.allclose(batch["cams"].Tcw[0, :3, 0], SHOT.poses[[0, 2, 3]], atol=1e-6)
    assert batch["cams"].K[0, 0, 0, 0, 0] == 585 / 20
    assert not batch["intrinsics_valid"].any()


def read_arrays(path):
    return Scene([View(SHOT.rgb, SHOT.poses, SHOT.K, depth=SHOT.millimetres)], fps=10)


def read_files(folder):
    images, depth = ([f"{kind}/{frame}.png" for frame in range(13)] for kind in ("images", "depths"))
    return Scene([View(images, SHOT.poses[:, :3], SHOT.K, depth=depth)], fps=10)


@pytest.mark.parametrize("reader", [read_arrays, read_files])
def test_a_reader_hands_over_any_other_format(tmp_path, reader):
    expected = clip(write_nerf(tmp_path, SHOT))
    module = MultiViewDataModule({"test": tmp_path}, reader=reader)
    restored = MultiViewDataModule(**module.hparams)
    assert_close(next(iter(restored.test_dataloader())), expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"poses": SHOT.poses[:5]}, "5 poses, but 13 frames of colour"),
        ({"K": np.eye(4)}, r"K has shape \(4, 4\)"),
        ({"images": SHOT.rgb / 255}, "uint8"),
        ({"distortion": [0.1]}, "4, 5 or 8"),
        ({"masks": ["absent.png"] * 13}, "absent.png: is missing"),
    ],
)
def test_a_readers_mistakes_are_named(tmp_path, changes, cause):
    view = View(**{"images": SHOT.rgb, "poses": SHOT.poses, "K": SHOT.K} | changes)
    with pytest.raises(DataError, match=cause):
        clip(tmp_path, reader=lambda path: Scene([view]))
