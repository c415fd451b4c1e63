import os
import shutil

import cv2
import h5py
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from datamodules import DataError, LiberoDataModule
from datamodules.libero import to_camera
from datamodules.media.images import ImageFiles
from datamodules.testing import DataModuleContract, assert_same
from tests.devices import META, watch
from transforms import IMAGENET_STD, rotation_from_6d, voxel_center

GREY_LEVEL = 1 / 255 / min(IMAGENET_STD)
BOX = [[-0.35, -0.35, 0.88], [0.25, 0.45, 1.38]]


class TestContract(DataModuleContract):
    @pytest.fixture
    def make(self, sample):
        return lambda **options: LiberoDataModule(sample("libero"), image_size=16, **options)


def everything(path, **options):
    (batch,) = LiberoDataModule({"test": path}, batch_size=10_000, **{"image_size": 8, **options}).test_dataloader()
    return batch


def pixels(batch):
    seen = (
        batch["world_to_camera"][:, :3]
        @ torch.nn.functional.pad(batch["current_eef_world"], (0, 1), value=1)[..., None]
    )
    return (seen[:, :2, 0] / seen[:, 2]).numpy()


@pytest.fixture
def demo(sample, tmp_path):
    name = "libero_spatial/task_0/demo_0"
    return shutil.copytree(sample("libero") / name, tmp_path / name)


@pytest.mark.parametrize(("folder", "size"), [("cache128", 128), ("cache128", 200), ("cache448", 448)])
def test_real_windows_equal_the_reference_where_it_is_right(real, reference, folder, size):
    oracle = reference("libero").VolumeWindowDataset(real / "libero" / folder, image_size=size, max_demos=1)
    expected = torch.utils.data.default_collate(
        [row for row in map(oracle.__getitem__, range(len(oracle))) if row["valid_mask"].any()]
    )
    batch = everything(real / "libero" / folder, image_size=size, max_demos=1, quat_order="wxyz", bounds=BOX)
    torch.testing.assert_close(batch["rgb"], expected.pop("rgb"), atol=GREY_LEVEL, rtol=0)
    if size != int(folder[-3:]):
        del expected["world_to_camera"]
    torch.testing.assert_close({key: batch[key] for key in expected}, expected)


def test_shrinking_averages(real):
    whole, small = (everything(real / "libero/cache448", image_size=size, frame_stride=48) for size in (448, 112))
    torch.testing.assert_close(
        small["rgb"], torch.nn.functional.avg_pool2d(whole["rgb"], 4), atol=1.01 * GREY_LEVEL, rtol=0
    )


@pytest.mark.parametrize("size", [(128, 128), (448, 448), (96, 200)])
def test_the_camera_follows_any_resize(real, size):
    folder = real / "libero/cache128/libero_spatial/task_0/demo_0"
    batch, scale = everything(folder, image_size=size), np.array(size[::-1]) / 128
    assert batch["rgb"].shape[1:] == (3, *size)
    assert np.abs(pixels(batch) / scale - np.load(folder / "pix_uv_bev.npy")[batch["start_t"]]).max() <= 0.501


def test_hdf5_matches_the_frame_cache_one_frame_on(real):
    ours = everything(real / "libero/scripted_demo.hdf5", image_size=128, bounds=BOX)
    theirs = everything(real / "libero/cache128", image_size=128, bounds=BOX, max_demos=2)
    theirs = {key: value[theirs["start_t"] > 0] for key, value in theirs.items() if key != "instruction"}
    assert torch.equal(ours["start_t"] + 1, theirs["start_t"])
    keys = [
        "rgb",
        "current_eef_world",
        "target_eef_world",
        "target_grip",
        "target_rot_6d",
        "valid_mask",
        "task_id",
        "demo_idx",
    ]
    torch.testing.assert_close({key: ours[key] for key in keys}, {key: theirs[key] for key in keys})
    assert np.abs(pixels(ours) - pixels(theirs)).max() < 0.01


def test_the_default_rotation_is_the_true_downward_one(real):
    batch = everything(real / "libero/cache128")
    matrices = rotation_from_6d(batch["target_rot_6d"]).flatten(0, 1).numpy()
    assert matrices[:, 2, 2].max() < -0.9
    assert np.allclose(
        Rotation.from_euler("xyz", batch["target_rot_euler"].flatten(0, 1)).as_matrix(), matrices, atol=1e-5
    )


def test_windows_of_a_short_demo_written_out_by_hand(demo):
    for file in sorted((demo / "frames").iterdir())[5:]:
        file.unlink()
    for name in ("eef_quat", "gripper"):
        np.save(demo / f"{name}.npy", np.load(demo / f"{name}.npy")[:5])
    np.save(demo / "eef_pos.npy", np.arange(5.0).repeat(3).reshape(5, 3))
    batch = everything(demo, n_past=3, t_future=2, frame_stride=2, bounds=[[0, 0, 0], [3.5] * 3])
    assert batch["past_eef_world"][..., 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2]]
    assert batch["past_mask"].int().tolist() == [[0, 0, 1], [0, 1, 1], [1, 1, 1]]
    assert batch["target_eef_world"][..., 0].tolist() == [[2, 4], [3, 4], [4, 4]]
    assert batch["valid_mask"].int().tolist() == [[1, 1], [1, 0], [1, 0]]
    assert batch["in_volume"].int().tolist() == [[1, 0], [1, 0], [0, 0]]
    with pytest.raises(DataError, match="no window has a target"):
        everything(demo, frame_stride=5)


def test_a_rigid_extrinsic_passes_unchanged(demo):
    rigid = np.eye(4, dtype=np.float32)[[1, 2, 0, 3]]
    np.save(demo / "world_to_cam.npy", rigid)
    assert np.array_equal(everything(demo)["world_to_camera"][0], rigid)


def test_bounds_come_from_training_demos_alone_and_from_the_checkpoint(sample, demo):
    np.save(demo / "eef_pos.npy", np.load(demo / "eef_pos.npy") + 5)
    train = sample("libero") / "libero_spatial/task_1"
    module = LiberoDataModule({"train": train, "val": demo}, image_size=8, grid=(8, 16, 4))
    inside, outside = next(iter(module.train_dataloader())), next(iter(module.val_dataloader()))
    assert inside["in_volume"].all()
    assert not outside["in_volume"].any()
    error = voxel_center(inside["target_voxel_idx"], module.bounds, module.grid) - inside["target_eef_world"]
    assert (error.abs().numpy() <= np.diff(module.bounds, axis=0) / module.grid / 2 + 1e-6).all()
    later = LiberoDataModule({"train": [train, demo]}, image_size=8, grid=(8, 16, 4), fractions=(1, 0, 0))
    assert not np.array_equal(later.bounds, module.bounds)
    later.load_state_dict(module.state_dict())
    assert np.array_equal(later.bounds, module.bounds)


def test_every_task_is_in_every_split_and_tasks_can_be_chosen(sample):
    module = LiberoDataModule(sample("libero"), image_size=8, batch_size=999)
    for loader in (module.train_dataloader(), module.val_dataloader(), module.test_dataloader()):
        assert set(next(iter(loader))["task_id"].tolist()) == {0, 1}
    assert set(everything(sample("libero"), tasks=[1])["task_id"].tolist()) == {1}
    with pytest.raises(DataError, match="no task 7"):
        everything(sample("libero"), tasks=[7])
    with pytest.raises(DataError, match="one of: libero_spatial"):
        everything(sample("libero"), benchmark="libero_goal")


def test_a_demo_is_known_again_after_a_copy_or_a_rename(sample, tmp_path):
    original = LiberoDataModule(sample("libero"), image_size=8)
    mine = shutil.copytree(sample("libero") / "libero_spatial", tmp_path / "mine")
    with pytest.raises(DataError, match="train and val share 8 group"):
        LiberoDataModule({"train": sample("libero"), "val": mine}, image_size=8).setup()
    both = LiberoDataModule([sample("libero"), mine], image_size=8)
    assert [len(both.indices(x)) for x in ("val", "test")] == [2 * len(original.indices(x)) for x in ("val", "test")]
    renamed = LiberoDataModule(mine, image_size=8, split_seed=1)
    renamed.load_state_dict(original.state_dict())
    assert np.array_equal(renamed.indices("test"), original.indices("test"))


def test_numeric_order_jpeg_and_stray_files(demo, tmp_path):
    expected = everything(demo, image_size=96)
    for file in sorted((demo / "frames").iterdir()):
        cv2.imwrite(str(demo / f"frames/{int(file.stem)}.JPG"), cv2.imread(str(file)), [cv2.IMWRITE_JPEG_QUALITY, 100])
        file.unlink()
    for stray in ("._000000.png", "Thumbs.db", "preview.png"):
        (demo / "frames" / stray).write_bytes(b"\0")
    for name, shift in (("demo_10", 2), ("demo_2", 1), ("demo_0_backup", 9)):
        np.save(shutil.copytree(demo, demo.with_name(name)) / "eef_pos.npy", np.load(demo / "eef_pos.npy") + shift)
    batch = everything(tmp_path, image_size=96)
    shifts = batch["current_eef_world"] - expected["current_eef_world"].repeat(3, 1)
    assert torch.equal(shifts[:, 0].round().long(), batch["demo_idx"])
    distances = torch.cdist(batch["rgb"][: len(expected["rgb"])].flatten(1), expected["rgb"].flatten(1))
    assert distances.argmin(1).tolist() == expected["start_t"].tolist()


def test_uncached_frames_are_the_same_and_the_log_says_why(demo, caplog, tmp_path):
    expected = everything(demo, image_size=(300, 40))
    assert_same(everything(demo, image_size=(300, 40), cache_frames=False), expected)
    assert_same(everything(demo, image_size=(300, 40), cache_dir=tmp_path / "full", cache_limit=1000), expected)
    assert str(tmp_path / "full") in caplog.text


def test_the_cache_is_no_larger_than_the_native_frames_and_follows_an_edit(demo, tmp_path):
    before = everything(demo, image_size=128, cache_dir=tmp_path / "cache")["rgb"]
    size = sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*") if file.is_file())
    assert size == pytest.approx(len(list((demo / "frames").iterdir())) * 96 * 96 * 3, rel=0.02)
    cv2.imwrite(str(demo / "frames/000001.png"), np.zeros((96, 96), np.uint8))
    changed = (everything(demo, image_size=128, cache_dir=tmp_path / "cache")["rgb"] != before).flatten(1).any(1)
    assert changed.nonzero().tolist() == [[1]]


def change(name, edit):
    return lambda demo: np.save(demo / name, edit(np.load(demo / name)))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda demo: (demo / "frames/000003.png").unlink(), "frames: frame 3 is missing"),
        (lambda demo: (demo / "frames/000000.png").unlink(), "eef_pos.npy: has shape"),
        (lambda demo: (demo / "frames/3.jpg").touch(), "frames: .* both frame 3"),
        (lambda demo: (demo / "frames/000003.png").write_bytes(b""), "frames/000003.png: is empty"),
        (lambda demo: (demo / "frames/000000.png").write_bytes(b"no"), "frames/000000.png: cannot be read"),
        (
            lambda demo: cv2.imwrite(str(demo / "frames/000004.png"), np.zeros((9, 9), "u1")),
            "frames/000004.png: has size",
        ),
        (lambda demo: shutil.rmtree(demo / "frames"), "frames: is missing"),
        (lambda demo: (demo / "gripper.npy").unlink(), "gripper.npy: is missing"),
        (change("gripper.npy", lambda x: np.c_[x, x]), "gripper.npy: has shape"),
        (change("gripper.npy", lambda x: x.astype(object)), "gripper.npy: .*pickled"),
        (change("eef_pos.npy", lambda x: x[:-1]), "eef_pos.npy: has shape"),
        (
            change("eef_pos.npy", lambda x: np.r_[x[:2], [[np.nan] * 3], x[3:]]),
            "eef_pos.npy: row 2 is not finite",
        ),
        (change("eef_quat.npy", lambda x: np.r_[x[:2], [[0] * 4], x[3:]]), "eef_quat.npy: row 2 is a zero"),
        (change("world_to_cam.npy", lambda x: x[None]), "world_to_cam.npy: has shape"),
        (change("world_to_cam.npy", lambda x: 0 * x), "world_to_cam.npy: is singular"),
    ],
)
def test_a_damaged_demo_is_named_with_its_file(demo, damage, cause):
    damage(demo)
    with pytest.raises(DataError, match=f"demo_0/{cause}"):
        LiberoDataModule({"test": demo}).source.scan()


def write_hdf5(file, frames=6):
    """One bright pixel at the top right of the upright image, with `obs[t] = t + 1` after `actions[t] = t`."""
    with h5py.File(file, "w") as content:
        for name in ("demo_10", "demo_2"):
            demo = content.create_group(f"data/{name}")
            demo.attrs["model_file"] = (
                '<mujoco><worldbody><camera name="agentview" pos="0 0 9" fovy="90"/></worldbody></mujoco>'
            )
            demo["obs/agentview_rgb"] = np.zeros((frames, 8, 8, 3), np.uint8)
            demo["obs/agentview_rgb"][:, -1, -1, 0] = 255
            demo["obs/ee_pos"] = np.c_[np.arange(frames) + 1, np.ones(frames), np.full(frames, int(name[5:]))]
            demo["obs/ee_ori"] = np.tile([np.pi, 0, 0], (frames, 1))
            demo["actions"] = np.arange(frames).repeat(7).reshape(frames, 7) / 10
    return file


def test_hdf5_images_are_upright_and_each_pose_has_the_command_that_follows_it(tmp_path):
    batch = everything(write_hdf5(tmp_path / "own_demo.hdf5"), frame_stride=1)
    assert (batch["rgb"][:, 0].flatten(1).argmax(1) == 7).all()
    torch.testing.assert_close(10 * batch["target_grip"], batch["target_eef_world"][..., 0])
    assert batch["current_eef_world"][:, 2].tolist() == [2] * 4 + [10] * 4
    assert np.allclose(pixels(batch)[0], [4 + 4 / 7, 4 - 4 / 7])


def test_hdf5_tasks_have_liberos_numbers_and_not_the_alphabets(tmp_path):
    (tmp_path / "libero_goal").mkdir()
    for name in (
        "put_the_bowl_on_the_stove",
        "open_the_top_drawer_and_put_the_bowl_inside",
        "a_task_of_my_own",
    ):
        write_hdf5(tmp_path / f"libero_goal/{name}_demo.hdf5")
    module = LiberoDataModule({"test": tmp_path}, "libero_goal")
    assert {number: name[:6] for number, name in module.task_names.items()} == {
        1: "put_th",
        3: "open_t",
        4: "a_task",
    }


def test_a_regenerated_file_has_its_observations_before_the_action_and_no_camera(tmp_path):
    with h5py.File(file := write_hdf5(tmp_path / "STUDY_SCENE1_lift_it_demo.hdf5"), "r+") as content:
        for demo in content["data"].values():
            demo.attrs.clear()
    with h5py.File(file):
        batch = everything(file, frame_stride=1, t_future=1)
    torch.testing.assert_close(batch["target_grip"][:, 0], torch.arange(1, 6).repeat(2) / 10)
    assert (batch["rgb"][:, 0].flatten(1).argmax(1) == 7).all()
    assert not batch["camera_valid"].any()
    assert batch["instruction"] == ["lift it"] * 10
    assert everything(write_hdf5(file), frame_stride=1)["camera_valid"].all()


def test_two_suites_share_no_task_id_and_a_checkpoint_keeps_the_ids(demo, tmp_path):
    (tmp_path / "libero_goal").mkdir()
    write_hdf5(tmp_path / "libero_goal/open_the_middle_drawer_of_the_cabinet_demo.hdf5")  # task 0, as `demo` is
    both = LiberoDataModule({"test": [demo, tmp_path / "libero_goal"]}, image_size=8, batch_size=999)
    (batch,) = both.test_dataloader()
    named = dict(zip(batch["task_id"].tolist(), batch["instruction"], strict=True))
    assert {number: text[:22] for number, text in named.items()} == {
        0: "open the middle drawer",
        1: "pick up the black bowl",
    }
    alone = LiberoDataModule({"test": demo})
    assert alone.task_names == {0: "libero_spatial/task_0"}
    alone.load_state_dict(both.state_dict())
    assert alone.task_names == {1: "libero_spatial/task_0"}


def test_given_splits_in_folders_of_other_names_share_their_task_ids(sample, tmp_path):
    for split, number in (("train", 0), ("val", 1)):
        shutil.copytree(sample("libero") / f"libero_spatial/task_1/demo_{number}", tmp_path / split / "task_1/demo_0")
    assert list(LiberoDataModule({split: tmp_path / split for split in ("train", "val")}).task_names) == [1]


@pytest.mark.parametrize("choice", [{"tasks": [1]}, {"max_demos": 3}, {"max_demos": 1}], ids=str)
def test_a_choice_moves_no_demo_and_keeps_every_split(sample, choice):
    whole, part = (LiberoDataModule(sample("libero"), **options) for options in ({}, choice))
    for split in ("train", "val", "test"):
        assert set() < set(part.indices(split)) <= set(whole.indices(split))
    assert part.summary()["facts"]["demos"] < whole.summary()["facts"]["demos"]


def test_keys_are_those_of_stored_splits(real):
    module = LiberoDataModule({"test": [real / "libero/scripted_demo.hdf5", real / "libero/cache448"]})
    assert module.groups("test").tolist() == [
        "libero_spatial/task_0/demo_0#8ef0f8ad900e38ec",
        "scripted/demo_0#cf6c6344bc3395ff",
        "scripted/demo_1#0dd8c36d98adfa17",
    ]


def test_a_camera_sees_the_same_half_a_pixel_less(real):
    batch = everything(real / "libero/cache128", image_size=(96, 200), max_demos=1)
    camera = to_camera(batch["world_to_camera"], (96, 200))
    assert np.allclose(camera.project(batch["current_eef_world"])[0], pixels(batch) - 0.5, atol=1e-3)
    pose = np.load(real / "libero/cache128/libero_spatial/task_0/demo_0/bev_extrinsic.npy")
    assert np.allclose(camera.Tcw, pose, atol=1e-5)
    assert np.allclose(camera.K[0, :2, 2], [99.5, 47.5], atol=1e-3)


def test_set_up_decodes_nothing_and_a_batch_crosses_in_a_few_copies(demo, monkeypatch, tmp_path):
    module = LiberoDataModule({"test": demo}, image_size=128, num_workers=0, cache_dir=tmp_path / "cache")
    with monkeypatch.context() as patch:
        patch.setattr(ImageFiles, "decode", None)
        module.setup()
    module.source.fill_cache()
    assert module.summary()["facts"]["frames_cached"] == 1
    batch, traffic = watch(lambda: next(iter(module.test_dataloader().to(META))))
    assert (batch["rgb"].device, batch["rgb"].shape) == (META, (32, 3, 128, 128))
    assert not traffic.waits
    assert len(traffic.copies) <= 6


def test_names_that_are_not_utf8(sample, tmp_path):
    suite = shutil.copytree(
        sample("libero") / "libero_spatial/task_0", tmp_path / os.fsdecode(b"caf\xe9/task_0")
    ).parent
    write_hdf5(suite / os.fsdecode(b"th\xe9_demo.hdf5"))
    module = LiberoDataModule(suite, image_size=8, split_file=tmp_path / "split.json")
    assert sorted(module.task_names.values()) == [r"caf\xe9/task_0", r"th\xe9"]
    assert len(next(iter(module.train_dataloader()))["rgb"]) == 32


def test_a_huge_declared_array_is_refused_unread(tmp_path):
    with h5py.File(file := write_hdf5(tmp_path / "a.hdf5"), "r+") as content:
        del content["data/demo_2/actions"]
        content.create_dataset("data/demo_2/actions", (10**12, 7), "f8", chunks=(1, 7))
    with pytest.raises(DataError, match="demo_2/actions: declares shape"):
        everything(file)


def test_damaged_hdf5_is_named(tmp_path):
    with h5py.File(file := write_hdf5(tmp_path / "a.hdf5"), "r+") as content:
        del content["data/demo_2/actions"]
        content["data/demo_10/obs/ee_pos"][3] = np.inf
    with pytest.raises(DataError, match=r"(?s)a\.hdf5: /data/demo_2/actions: is missing.*demo_10/obs/ee_pos: row 3"):
        everything(file)
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(DataError, match=r"a\.hdf5: cannot be read"):
        everything(file)


@pytest.mark.parametrize(
    "bad",
    [
        {"frame_stride": 0},
        {"frame_stride": 1.5},
        {"n_past": 0},
        {"grid": (4, 4)},
        {"bounds": BOX[::-1]},
        {"quat_order": "xyz"},
    ],
    ids=str,
)
def test_a_bad_argument_fails_in_the_constructor(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        LiberoDataModule("nowhere", **bad)
