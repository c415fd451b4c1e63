import json

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from datamodules import DataError
from datamodules.multiview import Scene, View, pinhole
from tests.multiview.formats import SIZE, as_uint8, assert_close, clip, edit_json, save, shoot, warp_error, write_nerf

SIDES = st.tuples(st.integers(20, 60), st.integers(20, 60))


def edit_frames(folder, change):
    content = json.loads((folder / "transforms.json").read_text())
    frames = [frame | change(number) for number, frame in enumerate(content["frames"][::-1])]
    edit_json(folder / "transforms.json", frames=frames)


@settings(max_examples=40)
@given(native=SIDES, size=SIDES, fit=st.sampled_from(["stretch", "crop", "pad"]), k1=st.sampled_from([0, 0.3]))
def test_colour_depth_and_mask_follow_the_camera_under_any_fit(tmp_path_factory, native, size, fit, k1):
    """Each picture's values are its own pixel coordinates, so they show where a pixel came from."""
    rows, columns = np.indices(native)
    rgb = np.dstack([4 * columns, 4 * rows, np.full(native, 255)]).astype(np.uint8)
    K, lens = pinhole(50, 50, (native[1] - 1) / 2, (native[0] - 1) / 2), np.array([k1, 0, 0, 0.0])
    view = View(rgb[None], np.eye(4)[None], K, depth=1.0 + columns[None], distortion=lens)
    options = {"num_frames": 1, "image_size": size, "fit": fit, "cache_frames": False}
    batch = clip(tmp_path_factory.getbasetemp(), reader=lambda path: Scene([view]), **options)

    camera, seen, depth = (
        batch["cams"][0, 0, 0],
        255 * batch["rgb"][0, 0, 0].numpy(),
        batch["depth"][0, 0, 0, 0].numpy(),
    )
    rays = camera.unproject(torch.ones(1, *size)).double().numpy().reshape(-1, 3)
    x, y = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), K, lens)[0].reshape(*size, 2).transpose(2, 0, 1)
    margin = np.minimum(np.minimum(x, native[1] - 1 - x), np.minimum(y, native[0] - 1 - y)) + 0.5
    mask = batch["mask"][0, 0, 0, 0].numpy() if "mask" in batch else np.ones(size, bool)
    assert np.array_equal(mask[np.abs(margin) > 0.01], margin[np.abs(margin) > 0.01] > 0)
    assert np.allclose(seen[2], 255 * mask, atol=0.01)
    assert not depth[~mask].any()
    inner = margin > 4
    assert np.abs(seen[:2] / 4 - [x, y])[:, inner].max() < 0.4
    assert np.abs(depth - 1 - x)[inner].max() < 0.52
    if fit != "stretch":
        assert camera.K[0, 0] / camera.K[1, 1] == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("fit", ["crop", "pad"])
def test_real_depth_and_cameras_agree_after_a_fit(real, fit):
    batch = clip(real / "multiview/rgbd_dataset_freiburg1_rpy", image_size=(300, 260), fit=fit)
    assert np.median([warp_error(batch, frame, frame + 8) for frame in range(5)]) < 0.02


def test_portrait_and_landscape_frames_share_a_clip(tmp_path):
    wide, tall = shoot(2), shoot(2, K=pinhole(30, 30, 11.5, 15.5), size=SIZE[::-1])
    write_nerf(tmp_path, wide)
    save(tmp_path / "images/1.png", tall.rgb[1])
    save(tmp_path / "depths/1.png", tall.millimetres[1])
    edit_frames(tmp_path, lambda n: {"w": 24, "h": 32, "fl_x": 30, "fl_y": 30, "cx": 12, "cy": 16} if n else {})
    with pytest.raises(DataError, match=r"\(24, 32\) and of \(32, 24\). Pass image_size"):
        clip(tmp_path, num_frames=1)
    padded, cropped = (clip(tmp_path, num_frames=1, image_size=n, fit=fit) for n, fit in ((32, "pad"), (24, "crop")))
    assert np.array_equal(as_uint8(padded)[0, 4:28], wide.rgb[0])
    assert np.array_equal(as_uint8(padded)[1, :, 4:28], tall.rgb[1])
    assert torch.equal(padded["mask"], padded["depth"] > 0)
    assert np.array_equal(as_uint8(cropped), [wide.rgb[0, :, 4:28], tall.rgb[1, 4:28]])
    assert np.allclose(cropped["depth"][1, 0, 0, 0], tall.millimetres[1, 4:28] / 1000)
    assert np.allclose(cropped["cams"].K[1, 0, 0], pinhole(30, 30, 11.5, 11.5))
    assert "mask" not in cropped


@pytest.mark.parametrize("size", [SIZE, (12, 16), (48, 64)])
def test_a_files_mask_reaches_the_batch_and_scenes_without_one_are_all_valid(tmp_path, size):
    write_nerf(tmp_path / "a", shoot(2))
    write_nerf(tmp_path / "b", shoot(1, 1))
    save(tmp_path / "a/mask.png", np.tile(np.uint8(255) * (np.arange(32) < 8), (24, 1)))
    edit_frames(tmp_path / "a", lambda n: {"mask_path": "mask.png"} if n else {})
    mask = clip(tmp_path, num_frames=1, image_size=size)["mask"]
    assert (mask.dtype, mask.shape) == (torch.bool, (3, 1, 1, 1, *size))
    assert mask.flatten(1).float().mean(1).tolist() == [1, 0.25, 1]
    assert mask[1, ..., 0].all()


def test_a_lens_that_turns_back_on_itself_is_masked_there(tmp_path):
    edit_json(write_nerf(tmp_path, shoot(1)) / "transforms.json", k1=-1.5)
    mask = clip(tmp_path, num_frames=1)["mask"][0, 0, 0, 0]
    assert mask[12, 15]
    assert not mask[0, 0]


@pytest.mark.parametrize("stated", [{}, {"w": None, "h": None}])
def test_a_rotation_flag_is_followed_only_where_the_calibration_is_for_the_upright_picture(tmp_path, stated):
    shot, exif = shoot(1), Image.Exif()
    exif[0x0112] = 6
    edit_json(write_nerf(tmp_path, shot) / "transforms.json", **stated)
    expected = clip(tmp_path, num_frames=1)
    for stored in (np.rot90(shot.rgb[0]), shot.rgb[0]):
        Image.fromarray(stored).save(tmp_path / "images/0.png", exif=exif)
        assert_close(clip(tmp_path, num_frames=1), expected)
    Image.fromarray(np.rot90(shot.rgb[0])).save(tmp_path / "images/0.png")
    with pytest.raises(DataError, match=r"0.png: is 32 high and 24 wide.*24 high and 32 wide"):
        clip(tmp_path, num_frames=1)


@pytest.mark.parametrize(("suffix", "notes"), [("png", 0), ("jpg", 0), ("jpg", 9000)])
def test_each_frame_has_its_own_rotation_flag(tmp_path, suffix, notes):
    """All three are stored as landscape, and the second is calibrated and flagged as portrait."""
    shot, exif = shoot(3), Image.Exif()
    exif[0x0112], exif[0x010E] = 6, "x" * notes
    names = [f"{frame}.{suffix}" for frame in range(3)]
    for frame, name in enumerate(names):
        Image.fromarray(shot.rgb[frame]).save(tmp_path / name, quality=100, exif=exif if frame == 1 else b"")
    view = View(names, shot.poses, shot.K, size=[SIZE, SIZE[::-1], SIZE])
    seen = as_uint8(clip(tmp_path, num_frames=1, image_size=32, fit="pad", reader=lambda path: Scene([view])))
    assert np.abs(seen[1, :, 4:28].astype(int) - np.rot90(shot.rgb[1], -1)).mean() < 5
    assert np.abs(seen[2, 4:28].astype(int) - shot.rgb[2]).mean() < 5


def test_a_videos_rotation_flag_is_followed_likewise(tmp_path):
    shot = shoot(1, size=(32, 48))
    writer = cv2.VideoWriter(str(tmp_path / "a.mp4"), cv2.VideoWriter_fourcc(*"mp4v"), 10, (48, 32))
    writer.write(shot.rgb[0, ..., ::-1].copy())
    writer.release()
    content = bytearray((tmp_path / "a.mp4").read_bytes())
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = np.array([0, 1 << 16, 0, -1 << 16, 0], ">i4").tobytes()  # a quarter turn clockwise
    (tmp_path / "a.mp4").write_bytes(content)
    for size, expected in (((32, 48), shot.rgb[0]), ((48, 32), np.rot90(shot.rgb[0], -1))):
        view = View("a.mp4", shot.poses, shot.K, size=size)
        batch = clip(tmp_path, num_frames=1, reader=lambda path, view=view: Scene([view]))
        assert np.abs(as_uint8(batch)[0].astype(int) - expected).mean() < 8
