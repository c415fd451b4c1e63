import fsspec
import numpy as np
import pytest
import torch

from datamodules import Context, DataError, MultiViewDataModule, write_sample
from datamodules.media import images
from datamodules.multiview import Scene, View
from datamodules.testing import DataModuleContract, Probe, assert_same, quiet_trainer
from tests.devices import META, watch
from tests.multiview.formats import clip, edit_json, shoot, warp_error, write_nerf, write_tum
from train.multiview import MultiViewModel


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for scene in range(6):
        write_nerf(folder / f"scene_{scene}", shoot(17, scene))
    return folder


class TestContract(DataModuleContract):
    @pytest.fixture
    def make(self, scenes):
        return lambda **options: MultiViewDataModule(scenes, 5, reference_camera=0, clip_depth=4, **options)


def test_training_reaches_every_start_and_evaluation_windows_are_fixed(tmp_path):
    shot = shoot(21)
    module = MultiViewDataModule(write_nerf(tmp_path, shot), 5, 2, fractions=(1, 0, 0))
    batches = [batch for _ in range(60) for batch in module.train_dataloader()]
    assert {start for batch in batches for start in batch["frame_indices"][:, 0].tolist()} == set(range(13))
    for batch in batches[:5]:
        frames = batch["frame_indices"]
        assert np.array_equal((255 * batch["rgb"][:, :, 0].movedim(2, -1)).round(), shot.rgb[frames])
        assert np.allclose(batch["cams"].Tcw[:, :, 0], shot.poses[frames], atol=1e-6)
    fixed = clip(tmp_path, num_frames=5, frame_stride=2)
    assert fixed["frame_indices"].tolist() == [[0, 2, 4, 6, 8], [9, 11, 13, 15, 17]]
    assert fixed["fps"].tolist() == [5, 5]


def decoded_files(monkeypatch):
    """The names of the colour images that are decoded from now on."""
    decode, names = images.decode_colour, []

    def noted(file, *arguments, **options):
        names.append(file.rpartition("/")[2])
        return decode(file, *arguments, **options)

    monkeypatch.setattr(images, "decode_colour", noted)
    return names


def test_dropped_frames_are_never_decoded(tmp_path, monkeypatch):
    names = decoded_files(monkeypatch)
    clip(write_nerf(tmp_path, shoot()), num_frames=5, frame_stride=3, cache_frames=False)
    assert names == [f"{frame}.png" for frame in (0, 3, 6, 9, 12)]


def test_setup_and_the_cameras_decode_nothing_and_a_filled_cache_leaves_nothing_to_decode(tmp_path, monkeypatch):
    names, shot = decoded_files(monkeypatch), shoot()
    module = MultiViewDataModule({"test": write_nerf(tmp_path, shot)})
    cameras = module.scene_cameras(0)
    assert not names
    assert np.allclose(cameras["cams"].Tcw[:, 0], shot.poses, atol=1e-6)
    assert np.allclose(cameras["cams"].K[:, 0], shot.K)
    assert cameras["pose_valid"].shape == (13, 1)
    module.source.fill_cache()
    assert len(names) == 13
    clip(tmp_path)
    assert len(names) == 13


def test_a_batch_crosses_to_a_device_as_a_few_tensors_and_the_hook_never_waits(tmp_path):
    edit_json(write_nerf(tmp_path, shoot(26)) / "transforms.json", k1=0.1)
    options = {"image_size": (240, 320), "clip_depth": 3, "reference_camera": 0, "num_workers": 0}
    loader = MultiViewDataModule({"test": tmp_path}, **options).test_dataloader()
    list(loader)  # so that the frames come from the cache
    batch, traffic = watch(lambda: next(iter(loader.to(META))))
    assert batch["mask"].shape == (2, 13, 1, 1, 240, 320)
    assert batch["mask"].is_meta
    assert not traffic.waits
    assert len(traffic.copies) <= 6
    assert len(traffic.operations) <= 12


def test_the_reference_model_ignores_masked_pixels_and_the_plot_shows_them(tmp_path):
    module = MultiViewDataModule({"test": write_nerf(tmp_path, shoot(1))}, 1, image_size=32, fit="pad")
    (batch,), model = module.test_dataloader(), MultiViewModel(4)
    batch["mask"][..., :16] = False
    changed = batch | {key: batch[key].where(batch["mask"], 0.7) for key in ("rgb", "depth")}
    losses = [model.losses(x, model(x))["log_depth"] for x in (batch, changed)]
    assert len(losses[0]) == 24 * 16
    assert torch.equal(*losses)
    shown = next(axes.images[0] for axes in module.plot(batch).axes if axes.images).get_array()
    assert np.allclose(shown[0, 0], [0.6, 0, 0.6])
    assert np.allclose(shown[16, 20], batch["rgb"][0, 0, 0, :, 16, 20])


def test_colour_travels_as_uint8_and_depth_as_stored(sample):
    module = MultiViewDataModule(sample("multiview"), cameras=["right", 0])
    compact = module.source.read(np.arange(2), Context("predict", 0, 0, np.arange(2), will_move=True))
    assert {block.dtype for block in compact["rgb"]} == {torch.uint8}
    assert {block.dtype for block in compact["depth"]} == {torch.uint16}
    chosen, every = (clip(sample("multiview") / "scene_0", cameras=cameras) for cameras in (["right", 0], None))
    assert_same([chosen["rgb"], chosen["cams"]], [every["rgb"][:, :, [2, 0]], every["cams"][:, :, [2, 0]]])


def test_anchoring_comes_after_windowing_in_float64_and_passes_over_invalid_poses(tmp_path):
    near, far = shoot(10), shoot(10)
    far.poses[:, :3, 3] += 5e6
    far.poses[5] = -np.inf
    batch = clip(write_nerf(tmp_path, far), num_frames=5, reference_camera=0)
    expected = np.stack([np.linalg.inv(near.poses[0]) @ near.poses[:5], np.linalg.inv(near.poses[6]) @ near.poses[5:]])
    expected[1, 0] = np.eye(4)
    assert np.allclose(batch["cams"].Tcw[:, :, 0], expected, atol=1e-6)
    assert (~batch["pose_valid"]).nonzero().tolist() == [[1, 0, 0]]
    assert batch["cams_orig"].position[0].min() > 4e6


def test_scale_scene_keeps_depth_and_cameras_in_agreement(tmp_path):
    plain, scaled = (clip(write_nerf(tmp_path, shoot()), scale_scene=scale) for scale in (None, 0.25))
    torch.testing.assert_close(4 * scaled["depth"], plain["depth"])
    assert 4 * warp_error(scaled, 0, 8) == pytest.approx(warp_error(plain, 0, 8), abs=1e-4)


def test_each_dataset_has_its_own_settings(tmp_path):
    write_nerf(tmp_path / "a/scene", shoot(9))
    write_tum(tmp_path / "b/scene", shoot(9, 1))
    own = {"frame_stride": 2, "clip_depth": 2.0, "scale_depth": 3.0, "reference_camera": 0}
    both = clip([tmp_path / "a", tmp_path / "b"], num_frames=5, overrides={str(tmp_path / "b"): own})
    for row, alone in enumerate([clip(tmp_path / "a", num_frames=5), clip(tmp_path / "b", num_frames=5, **own)]):
        for key in ("rgb", "depth", "cams", "fps", "frame_indices"):
            assert_same(both[key][row], alone[key][0], key)
    assert both["depth"][1].max() == 6
    with pytest.raises(DataError, match="no scene of path lies in it"):
        clip(tmp_path / "a", overrides={str(tmp_path / "b"): own})


def test_scenes_of_one_name_overlap_only_if_they_are_the_same_recording(tmp_path):
    for split, start in (("train", 0), ("val", 1), ("test", 0)):
        write_nerf(tmp_path / split / "scene_0", shoot(1, start))
    with pytest.raises(DataError, match="train and test share") as caught:
        MultiViewDataModule({split: tmp_path / split for split in ("train", "val", "test")}, 1).setup()
    assert len(caught.value.problems) == 1


def test_a_blender_scene_keeps_its_key_when_a_part_is_added(tmp_path):
    (write_nerf(tmp_path, shoot(2)) / "transforms.json").rename(tmp_path / "transforms_train.json")
    before = MultiViewDataModule({"test": tmp_path}, 1).groups("test")
    (write_nerf(tmp_path, shoot(1)) / "transforms.json").rename(tmp_path / "transforms_test.json")
    assert np.array_equal(MultiViewDataModule({"test": tmp_path}, 1).groups("test"), before)


def test_the_reference_camera_is_numbered_as_in_the_scene(sample):
    poses = clip(sample("multiview") / "scene_0", cameras=[1, 0], reference_camera=1)["cams"].Tcw
    assert torch.allclose(poses[0, 0, 0], torch.eye(4), atol=1e-6)


def test_short_scenes_are_counted_and_none_long_enough_is_an_error(tmp_path, caplog):
    write_nerf(tmp_path / "long", shoot(5))
    write_nerf(tmp_path / "short", shoot(4))
    assert len(clip(tmp_path, num_frames=5)["index"]) == 1
    assert "1 of 2 scene(s) are too short" in caplog.text
    with pytest.raises(DataError, match=r"long.*has 5 frame.*num_frames=9"):
        clip(tmp_path, num_frames=9)


def test_scenes_that_cannot_share_a_batch_say_what_to_pass(tmp_path):
    write_nerf(write_sample("multiview", tmp_path, 0.01) / "other", shoot())
    with pytest.raises(DataError, match=r"cameras=\[0\]"):
        clip(tmp_path)
    with pytest.raises(DataError, match="Pass image_size"):
        clip(tmp_path, cameras=[0])
    assert clip(tmp_path, cameras=[0], image_size=(30, 30))["rgb"].shape == (7, 13, 1, 3, 30, 30)


def test_half_precision_training_leaves_cameras_in_float32(tmp_path):
    class Watcher(Probe):
        def test_step(self, batch):
            self.batch = batch

    quiet_trainer(precision="bf16-true").test(
        model := Watcher(), MultiViewDataModule({"test": write_nerf(tmp_path, shoot())}), verbose=False
    )
    assert model.batch["rgb"].dtype == torch.bfloat16
    assert_same(model.batch["cams"], clip(tmp_path)["cams"])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"num_frames": 12}, "9 and 13"),
        ({"frame_stride": 0}, "frame_stride"),
        ({"frame_stride": (3, 2)}, r"\(low, high\)"),
        ({"clips_per_scene": 0}, "clips_per_scene"),
        ({"select_frames": "nearest"}, "select_frames"),
        ({"split_by": "view"}, "split_by"),
        ({"holdout_every": 1}, "holdout_every"),
        ({"fit": "fill"}, "fit"),
        ({"clip_depth": 0}, "clip_depth"),
        ({"image_size": (1, 2, 3)}, "image_size"),
        ({"overrides": {"a": {"stride": 2}}}, "'stride'"),
    ],
)
def test_a_bad_argument_fails_in_the_constructor(bad, cause):
    with pytest.raises(ValueError, match=cause):
        MultiViewDataModule("nowhere", **bad)


def test_overrides_may_name_the_folders_of_a_url(tmp_path):
    write_nerf(tmp_path / "a", shoot(9))
    write_nerf(tmp_path / "b", shoot(9, 1))
    fsspec.filesystem("memory").put(str(tmp_path), "/multiview", recursive=True)
    batch = clip("memory://multiview", num_frames=5, overrides={"memory://multiview/b": {"frame_stride": 2}})
    assert batch["frame_indices"][:, -1].tolist() == [4, 8]


@pytest.mark.parametrize("unstated", [("w", "h"), ("w", "h", "cx", "cy")])
def test_calibration_that_states_no_size_is_for_the_listed_images_and_not_the_downscaled(tmp_path, unstated):
    (write_nerf(tmp_path, shoot(1)) / "images").rename(tmp_path / "images_4")
    full = {"fl_x": 120, "fl_y": 112, "cx": 64, "cy": 48}
    edit_json(tmp_path / "transforms.json", **full | dict.fromkeys(unstated))
    assert clip(tmp_path, num_frames=1)["cams"].K[0, 0, 0].tolist() == [[30, 0, 15.5], [0, 28, 11.5], [0, 0, 1]]


@pytest.mark.parametrize("form", [torch.from_numpy, list, iter])
def test_a_reader_may_hand_over_tensors_or_one_array_a_frame(tmp_path, form):
    shot = shoot(2)

    def read(form):
        view = View(form(shot.rgb), shot.poses, shot.K, depth=form(shot.millimetres), masks=form(shot.millimetres > 0))
        return clip(tmp_path, num_frames=1, reader=lambda path: Scene([view]))

    assert_same(read(form), read(np.asarray))
    with pytest.raises(DataError, match="colour of one size"):
        read(lambda frames: [frames[0], frames[1, 1:]])
