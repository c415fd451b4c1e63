import colorsys
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from datamodules import Context, LiberoDataModule, MultiViewDataModule, RobotDataModule
from datamodules.core.loading.batches import take_rows
from datamodules.testing import assert_same
from tests.devices import META, watch
from transforms import IMAGENET_MEAN, IMAGENET_STD, Camera, ColorJitter, Compose, RandomResizedCrop
from transforms.picture_hooks import resampling

BOTH = Compose([RandomResizedCrop((18, 20), (0.3, 1), (0.5, 2)), ColorJitter(0.4, 0.4, 0.4, 0.1)])
FRONT, WRIST = "observation.images.front", "observation.images.wrist"
sides = st.integers(1, 40)


def context(rows, split="train", epoch=0):
    return Context(split, epoch, 0, np.arange(rows) if isinstance(rows, int) else np.array(rows))


def noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def numbered(*leading, height=24, width=32):
    """Pictures in which each pixel holds its own number."""
    return torch.arange(height * width).float().view(height, width).repeat(*leading, 1, 1)


def clips(rows=2, height=24, width=32):
    """With K the identity, a cropped K gives the box away."""
    cams = Camera(torch.eye(3).repeat(rows, 2, 2, 1, 1), torch.eye(4).repeat(rows, 2, 2, 1, 1), (height, width))
    depth = numbered(rows, 2, 2, 1, height=height, width=width)
    return {"rgb": noise(rows, 2, 2, 3, height, width), "depth": depth, "cams": cams, "cams_orig": cams}


def masked_clips(rows=2):
    batch = clips(rows)
    return batch | {"mask": batch["depth"] % 32 > 9}


def robot(rows=2):
    return {
        FRONT: noise(rows, 2, 3, 24, 32),
        f"{FRONT}_is_pad": torch.zeros(rows, 2, dtype=torch.bool),
        WRIST: noise(rows, 3, 12, 16),
        "observation.depth.wrist": noise(rows, 1, 6, 8),
    }


def libero(rows=2):
    return {"rgb": noise(rows, 3, 24, 32), "world_to_camera": 30 * noise(rows, 4, 4)}


def boxes_of(camera):
    """(top, left, height, width) on the last axis."""
    scale, centre = camera.K.diagonal(dim1=-2, dim2=-1)[..., [1, 0]], camera.K[..., [1, 0], 2]
    return torch.cat([0.5 - (centre + 0.5) / scale, torch.tensor(camera.hw) / scale], -1).round().int()


# Cropping


@given(sides, sides, sides, sides, st.integers(0, 99), st.sampled_from(["train", "val"]))
def test_a_crop_is_the_antialiased_resize_of_the_box_that_its_camera_states(height, width, h, w, epoch, split):
    batch, size = clips(2, height, width), (h + 1, w + 1)
    out = RandomResizedCrop(size, (0.1, 1), (0.5, 2))(batch, context(2, split, epoch))
    assert_same(out["cams"], out["cams_orig"])
    for at in np.ndindex(2, 2, 2):
        top, left, rows, columns = boxes_of(out["cams"][at]).tolist()
        box = batch["rgb"][at][None, :, top : top + rows, left : left + columns]
        assert box.shape[-2:] == (rows, columns)
        expected = interpolate(box, size, mode="bilinear", antialias=True)[0]
        torch.testing.assert_close(out["rgb"][at], expected, atol=1e-4, rtol=0)
        seen = out["cams"][at].unproject(torch.ones(1, *size))[..., :2]
        taken = torch.stack([out["depth"][at][0] % width, out["depth"][at][0] // width], -1)
        assert (seen - taken).abs().max() <= 0.501


def test_shrinking_does_not_alias_and_white_stays_white():
    stripes = (torch.arange(400) % 2).float().expand(4, 3, 400, 400)
    crop = RandomResizedCrop(23)
    for pictures in (stripes, stripes.mT):
        assert (crop({"rgb": pictures}, context(4))["rgb"] - 0.5).abs().max() < 0.03
    assert (crop({"rgb": torch.ones(4, 3, 77, 90)}, context(4))["rgb"] == 1).all()


def test_boxes_cover_the_ranges_with_one_draw_a_clip_and_view():
    boxes = boxes_of(RandomResizedCrop(4, (0.2, 0.6), (0.8, 1.6))(clips(100, 48, 64), context(100))["cams"])
    assert_same(boxes[:, 0], boxes[:, 1])
    assert (boxes[:, 0, 0] != boxes[:, 0, 1]).any(-1).all()
    top, left, height, width = boxes.flatten(0, 2).T
    area, ratio = height * width / (48 * 64), width / height
    assert (area.min(), area.max(), ratio.min(), ratio.max()) == pytest.approx((0.2, 0.6, 0.8, 1.6), rel=0.07)
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, 48, 64)


@pytest.mark.parametrize(
    ("crop", "box"),
    [
        (RandomResizedCrop(12), [0, 4, 24, 24]),
        (RandomResizedCrop((6, 8), 0.25), [6, 8, 12, 16]),
        (RandomResizedCrop(12, (1, 1), (0.5, 2)), [0, 0, 24, 32]),
    ],
)
def test_outside_training_the_box_is_central_and_colours_stay(crop, box):
    for split in ("val", "test", "predict"):
        out = Compose([crop, ColorJitter(0.5, 0.5, 0.5, 0.5)])(clips(), context(2, split))
        assert (boxes_of(out["cams"]) == torch.tensor(box)).all()
        assert_same(out, crop(clips(), Context("val", 0, 5, np.array([8, 9]))))


def test_the_mask_follows_and_padding_neither_seeps_in_nor_changes():
    batch = masked_clips(8)
    batch["rgb"] = 0.5 * batch["mask"].expand_as(batch["rgb"])
    cropped = RandomResizedCrop(13)(batch, context(8))
    assert_same(cropped["mask"], cropped["depth"] % 32 > 9)
    out = ColorJitter(contrast=(0.2, 0.2))(cropped, context(8))
    valid = out["mask"].expand_as(out["rgb"])
    assert out["rgb"][valid].sub(0.5).abs().max() < 1e-5
    assert_same(out["rgb"][~valid], cropped["rgb"][~valid])


def warp_errors(batch):
    """Median errors in depth and colour when frame 0 is warped onto frame 8."""
    cams, depth, rgb = batch["cams"][0, :, 0], batch["depth"][0, :, 0], batch["rgb"][0, :, 0]
    pixels, z = cams[8].project(cams[0].unproject(depth[0]))
    columns, rows = pixels.round().long().unbind(-1)
    seen = (depth[0, 0] > 0) & (rows >= 0) & (rows < cams.hw[0]) & (columns >= 0) & (columns < cams.hw[1])
    found, colours = depth[8, 0, rows[seen], columns[seen]], rgb[8, :, rows[seen], columns[seen]]
    assert (found > 0).sum() > 1000
    return (found - z[seen])[found > 0].abs().median(), (colours - rgb[0][:, seen]).abs().median()


def test_real_frames_still_warp_onto_each_other(real):
    data = MultiViewDataModule({"test": real / "multiview/rgbd_dataset_freiburg1_rpy"}, num_frames=9)
    batch = next(iter(data.test_dataloader()))
    augment = Compose([RandomResizedCrop((120, 140), (0.4, 0.8), (0.8, 1.6)), ColorJitter(0.2, 0.2, 0.2, 0.05)])
    depth_before, colour_before = warp_errors(batch)
    for epoch in range(3):
        out = augment(batch, context(1, epoch=epoch))
        depth_error, colour_error = warp_errors(out)
        assert depth_error < 1.5 * depth_before < 0.035
        assert colour_error < 1.5 * colour_before
        assert warp_errors(out | {"cams": batch["cams"].resize((120, 140))})[0] > 1.5 * depth_error


def project(batch):
    seen = (batch["world_to_camera"][:, :3, :3] @ batch["current_eef_world"][..., None])[..., 0]
    seen = seen + batch["world_to_camera"][:, :3, 3]
    return seen[:, :2] / seen[:, 2:]


def test_liberos_projection_follows_a_crop(sample):
    batch = next(iter(LiberoDataModule(sample("libero"), image_size=32, batch_size=8).train_dataloader()))
    columns, rows = torch.meshgrid(torch.arange(32) + 0.5, torch.arange(32) + 0.5, indexing="xy")
    batch["rgb"] = torch.stack([columns, rows, rows]).expand(8, -1, -1, -1)
    out = RandomResizedCrop(64, (0.4, 0.9), (0.7, 1.4))(batch, context(8))
    # The pictures hold where each pixel came from, which is linear in between.
    near, far = out["rgb"][:, :2, 10, 10], out["rgb"][:, :2, 50, 50]
    torch.testing.assert_close(near + (project(out) - 10.5) * (far - near) / 40, project(batch), atol=0.01, rtol=0)


def test_a_matrix_that_gives_no_pixels_is_left_alone():
    batch = libero(3) | {"camera_valid": torch.tensor([True, False, True])}
    batch["world_to_camera"][0] = torch.eye(4)
    out = RandomResizedCrop(8)(batch, context(3))
    assert (out["world_to_camera"] == batch["world_to_camera"]).flatten(1).all(1).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("first", "second", "depth", "goes_with"),
    [
        (FRONT, WRIST, "observation.images.wrist_depth", WRIST),
        (FRONT, WRIST, "observation.depth.front", FRONT),
        (FRONT, WRIST, "observation.images.depth", FRONT),
        (FRONT, WRIST, "observation.depth.top", None),
        ("video.ego_view", "agentview_image", "agentview_depth", "agentview_image"),
        (FRONT, WRIST, "observation.images.wrist_depth_aligned", WRIST),
        ("left", "left_wrist", "left_wrist_segmentation_instance", "left_wrist"),
        ("observation.images.image", "observation.images.image2", "observation.depth2", "observation.images.image2"),
    ],
)
def test_robot_cameras_draw_apart_and_depth_goes_with_its_own(first, second, depth, goes_with):
    batch = {first: numbered(4, 3), second: numbered(4, 2, 3), depth: numbered(4, 5, 1)}
    out = RandomResizedCrop((12, 16), 0.25)(batch, context(4))  # copies pixels, since box and size are equal
    corners = {key: value[..., 0, 0].flatten(1) for key, value in out.items()}
    assert all((corner == corner[:, :1]).all() for corner in corners.values())
    same = [key for key in (first, second) if corners[key][:, 0].equal(corners[depth][:, 0])]
    assert same == ([goes_with] if goes_with else [])


@pytest.mark.parametrize("kind", ["depth", "mask", "segmentation"])
def test_depth_and_masks_in_three_channels_follow_their_camera_and_keep_their_values(kind):
    batch = {FRONT: noise(4, 3, 24, 32), WRIST: noise(4, 3, 24, 32), "depth_camera_rgb": noise(4, 3, 24, 32)}
    three, one = (BOTH(batch | {f"{WRIST}_{kind}": numbered(4, n)}, context(4)) for n in (3, 1))
    assert_same(three[f"{WRIST}_{kind}"], one[f"{WRIST}_{kind}"].repeat(1, 3, 1, 1))
    assert not ColorJitter(0.5)(batch, context(4))["depth_camera_rgb"].equal(batch["depth_camera_rgb"])


def test_robot_episodes_with_windows_and_depth(real):
    arguments = {"path": real / "robot/generated_v30_mixed", "windows": {FRONT: [-1, 0], "pose": range(3)}}
    plain, out = (next(iter(RobotDataModule(**arguments, transform=x).train_dataloader())) for x in (None, BOTH))
    for key in (FRONT, WRIST, "observation.images.depth"):
        assert out.pop(key).shape == (*plain.pop(key).shape[:-2], 18, 20)
    assert_same(out, plain)


def test_keys_say_what_goes_together_at_any_resolution():
    batch = {FRONT: numbered(4, 3), WRIST: numbered(4, 3), "range": numbered(4, 2).repeat_interleave(2, -1)}
    out = RandomResizedCrop((12, 16), 0.25, keys={WRIST: ["range"]})(batch, context(4))
    assert_same(out["range"], out[WRIST][:, :2])
    assert out[FRONT] is batch[FRONT]


def test_values_that_only_look_like_pictures_are_left_alone():
    others = {"pose": noise(2, 3, 4, 4), "points": noise(2, 1, 99, 3), "task": ["a", "b"], "touch": noise(2, 3, 8, 8)}
    out = BOTH(robot() | others | {"touch_is_pad": torch.zeros(2, 3, dtype=torch.bool)}, context(2))
    assert all(out[key] is value for key, value in others.items())


# Colour


def grey(pictures):
    return (pictures * torch.tensor([0.299, 0.587, 0.114])[:, None, None]).sum(-3, keepdim=True)


@settings(max_examples=20)
@given(*[st.floats(0, 2)] * 3)
def test_brightness_contrast_and_saturation_are_the_usual_blends(brightness, contrast, saturation):
    batch = clips()
    expected = batch["rgb"] * brightness
    expected = torch.lerp(grey(expected).mean((1, 4, 5), keepdim=True), expected, contrast)
    expected = torch.lerp(grey(expected), expected, saturation).clamp(0, 1)
    out = ColorJitter(*[(x, x) for x in (brightness, contrast, saturation)])(batch, context(2))
    torch.testing.assert_close(out["rgb"], expected, atol=1e-5, rtol=0)
    assert all(out[key] is batch[key] for key in ("depth", "cams"))


@pytest.mark.parametrize("turn", [-0.5, -0.1, 0.05, 1 / 3])
def test_hue_turns_the_colour_wheel(turn):
    pixels = 0.3 + 0.4 * noise(1, 3, 5, 5)
    out = ColorJitter(hue=(turn, turn))({"rgb": pixels}, context(1))["rgb"]
    before, after = (np.array([colorsys.rgb_to_hsv(*x)[0] for x in y[0].flatten(1).T.tolist()]) for y in (pixels, out))
    assert np.abs((after - before - turn + 0.5) % 1 - 0.5).max() < 0.01


def test_a_colour_changes_alike_throughout_a_clip_and_differently_in_each_view():
    batch = clips()
    batch["rgb"][:, 1] *= 0.2
    batch["rgb"][..., 0, 0] = torch.tensor([0.4, 0.5, 0.6])
    changed = ColorJitter(0.3, 0.3, 0.3, 0.1)(batch, context(2))["rgb"][..., 0, 0]
    assert_same(changed[:, 0], changed[:, 1])
    assert len(changed[:, 0].flatten(0, 1).unique(dim=0)) == 4


def test_normalised_pictures_and_bytes_change_as_plain_ones_do():
    mean, std = (torch.tensor(x)[:, None, None] for x in (IMAGENET_MEAN, IMAGENET_STD))
    pixels, amounts = (noise(4, 3, 8, 8) * 255).byte(), (0.9, 0.9, 0.9, 0.3)
    expected = ColorJitter(*amounts)({"rgb": pixels / 255}, context(4))["rgb"]
    normalised = ColorJitter(*amounts)(libero(4) | {"rgb": (pixels / 255 - mean) / std}, context(4))["rgb"]
    torch.testing.assert_close(normalised * std + mean, expected)
    signed = ColorJitter(*amounts, mean=[0.5] * 3, std=[0.5] * 3)({"rgb": pixels / 127.5 - 1}, context(4))["rgb"]
    torch.testing.assert_close(signed / 2 + 0.5, expected)
    assert (ColorJitter(*amounts)({"rgb": pixels}, context(4))["rgb"] - 255 * expected).abs().max() <= 0.501


# All of them

each_kind = pytest.mark.parametrize("make", [clips, masked_clips, robot, libero])


@each_kind
def test_a_row_depends_on_its_number_and_the_epoch_alone(make):
    batch = make(5)
    out = BOTH(batch, context(5))
    assert_same(batch, make(5))
    for rows in (slice(3, 4), slice(1, 4), slice(0, 0)):
        assert_same(BOTH(take_rows(batch, rows), context(range(5)[rows])), take_rows(out, rows))
    assert_same(pickle.loads(pickle.dumps(BOTH))(batch, context(5)), out)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(BOTH(batch, context(5)), out)
    first = next(iter(batch))
    assert not BOTH(batch, context(5, epoch=1))[first].equal(out[first])


@each_kind
def test_on_a_device_nothing_waits_and_more_rows_take_no_more_operations(make):
    def traffic(rows):
        batch = {key: value.to(META) for key, value in make(rows).items()}
        return watch(lambda: BOTH(batch, context(rows)))[1]

    few, many = traffic(2), traffic(9)
    assert (few.waits, few.operations) == ([], many.operations)
    assert len(few.copies) <= 4


def test_the_operations_for_other_devices_give_the_same_pixels(monkeypatch):
    expected = BOTH(clips(), context(2))
    monkeypatch.setattr(resampling, "TUNED_DEVICES", ())
    torch.testing.assert_close(BOTH(clips(), context(2))["rgb"], expected["rgb"])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64])
def test_pictures_keep_their_type(dtype):
    batch = masked_clips()
    assert BOTH(batch | {"rgb": batch["rgb"].to(dtype)}, context(2))["rgb"].dtype == dtype


def test_compose_runs_hooks_in_order_and_repeats_draw_anew():
    crop, jitter = RandomResizedCrop(8), ColorJitter(0.5)
    assert_same(Compose([crop, jitter])(clips(), context(2)), jitter(crop(clips(), context(2)), context(2)))
    batch = {"rgb": torch.full((9, 3, 5, 5), 0.25)}
    twice = Compose([jitter, Compose([lambda batch, _: batch, jitter])])(batch, context(9))
    assert not torch.allclose(twice["rgb"], jitter(jitter(batch, context(9)), context(9))["rgb"])
    with pytest.raises(TypeError, match="returned None"):
        Compose([lambda *_: None, crop])(batch, context(9))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: RandomResizedCrop(0), "size must"),
        (lambda: RandomResizedCrop((1, 2, 3)), "size must"),
        (lambda: RandomResizedCrop(8, (0.9, 0.5)), "scale must"),
        (lambda: RandomResizedCrop(8, (0.5, 1.5)), "scale must"),
        (lambda: RandomResizedCrop(8, ratio=(0, 1)), "ratio must"),
        (lambda: RandomResizedCrop(8, keys=["rgb"]), "keys must"),
        (lambda: RandomResizedCrop(8, keys={"a": ["depth"], "b": ["depth"]}), "depth.*more than once"),
        (lambda: ColorJitter(0.1)({"input": noise(2, 1, 8, 8)}, context(2)), "no colour picture.*input"),
        (lambda: ColorJitter(-0.1), "brightness must"),
        (lambda: ColorJitter(contrast=float("nan")), "contrast must"),
        (lambda: ColorJitter(saturation="0.1"), "saturation must"),
        (lambda: ColorJitter(hue=0.6), "hue must"),
        (lambda: ColorJitter(mean=[0.5] * 3), "mean and std"),
        (lambda: Compose([ColorJitter]), "list of hooks"),
        (lambda: BOTH({"action": noise(2, 7)}, context(2)), "no picture.*action"),
        (lambda: BOTH((noise(2, 3, 8, 8),), context(2)), "not a tuple"),
        (lambda: BOTH(clips(3), context(2)), "has 3 row"),
        (lambda: BOTH(libero() | {"labels": noise(2, 24, 32)}, context(2)), "labels.*keys="),
        (lambda: BOTH(robot() | {"cams": clips()["cams"]}, context(2)), "Cannot tell"),
        (lambda: RandomResizedCrop(8, keys={"rbg": []})(clips(), context(2)), "rbg.*lacks"),
        (lambda: ColorJitter(0.1, keys=["depth"])(clips(), context(2)), "three channels"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
