import json
import os
import shutil

import h5py
import numpy as np
import pytest
import torch

from datamodules import DataError, RobotDataModule
from datamodules.testing import assert_same
from tests.episodes.files import assert_paired, everything, write_aloha, write_libero, write_robomimic, write_v2

FORMATS = {
    "robomimic": (lambda folder: write_robomimic(folder / "a.hdf5"), "agentview_image", 27, 9, "Lift"),
    "ALOHA": (lambda folder: write_aloha(folder / "cube"), "top", 27, 14, "cube"),
    "ALOHA with JPEG": (lambda folder: write_aloha(folder / "cube", compress=True), "top", 27, 14, "cube"),
    "LIBERO": (lambda folder: write_libero(folder / "a_demo.hdf5"), "agentview_rgb", 23, 8, "open the drawer"),
    "no_noops": (
        lambda folder: write_libero(folder / "KITCHEN_SCENE10_shut_it_demo.hdf5", regenerated=True),
        "eye_in_hand_rgb",
        27,
        8,
        "shut it",
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_pictures_are_upright_rgb_and_go_with_the_action_that_follows(tmp_path, name):
    write, camera, rows, state, task = FORMATS[name]
    batch = everything(write(tmp_path))
    assert_paired(batch, key := f"observation.images.{camera}")
    assert (batch[key][:, :, 2, 2] - torch.tensor([1, 0, 0])).abs().max() < 0.02
    assert batch["observation.state"].shape == (rows, state)
    assert batch["task"] == [task] * rows
    assert batch["action"][:, 0].diff().min() > 0  # episode 10 comes after episode 5


def test_robomimic_features_and_choices(tmp_path):
    with h5py.File(file := write_robomimic(tmp_path / "a.hdf5"), "r+") as content:
        content["data/demo_5"].attrs["ep_meta"] = json.dumps({"lang": "lift the cube"})
        for demo in content["data"].values():
            demo["obs/left/force"] = demo["rewards"][()]
    batch = everything(file)
    assert torch.equal(batch["observation.left.force"], batch["next.reward"])
    assert batch["observation.state"][0].tolist() == [0] * 3 + [1] * 4 + [2] * 2
    assert (batch["observation.images.agentview_depth"] == 1.5).all()
    assert torch.equal(batch["next.reward"], batch["action"][:, 0] / 2)
    assert (batch["timestamp"][1], batch["episode_index"][5], batch["task"][5]) == (0.1, 5, "lift the cube")
    chosen = everything(file, cameras=["agentview"], keys=["state"], state=["obs/robot0_joint_pos", "robot0_eef_pos"])
    assert [key for key in chosen if "." in key] == ["observation.images.agentview_image", "observation.state"]
    assert chosen["observation.state"][0].tolist() == [3] * 7 + [0] * 3
    with pytest.raises(DataError, match=r"has no camera 'side'\. There are: .*agentview_image") as error:
        everything(file, cameras=["side"])
    assert len(error.value.problems) == 1
    alike = write_robomimic(tmp_path / "b.hdf5", [5])
    assert "states" not in everything(alike)
    assert everything(alike, state=["states"])["observation.state"].shape == (5, 3)


def test_masks_are_kept_and_what_one_holds_out_is_never_trained_on(tmp_path):
    masks = {"train": [0, 5, 10], "valid": [10, 99], "test": [15], "20_percent_train": [15]}
    module = RobotDataModule(write_robomimic(tmp_path / "a.hdf5", masks=masks), cameras=[])
    assert [module.indices(x).tolist() for x in ("val", "test")] == [list(range(12, 21)), list(range(21, 27))]


@pytest.mark.parametrize("masks", [{"valid": [0]}, {"valid": [0], "train": [5]}], ids=str)
def test_unlisted_demos_do_not_join_the_files_own_val(tmp_path, masks):
    module = RobotDataModule(write_robomimic(tmp_path / "a.hdf5", (2,) * 20, masks), cameras=[])
    assert (module.indices("val").tolist(), module.indices("train").tolist()) == ([0, 1], list(range(2, 40)))


def test_the_real_libero_layout(real):
    batch = everything(real / "libero/scripted_demo.hdf5", cameras=["agentview"], max_episodes=1)
    with h5py.File(real / "libero/scripted_demo.hdf5") as content:
        demo = content["data/demo_0"]
        assert np.allclose(batch["action"], demo["actions"][1:])
        assert np.allclose(batch["observation.state"][:, :6], demo["obs/ee_states"][:-1])
    assert batch["task"][0].startswith("pick the akita black bowl")


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_the_user_has_open_loads(tmp_path, mode):
    with h5py.File(file := write_robomimic(tmp_path / "a.hdf5"), mode):
        assert_paired(everything(file), "observation.images.agentview_image")


@pytest.mark.parametrize("write", [write_aloha, write_v2])
def test_a_folder_whose_name_is_not_utf8(tmp_path, write):
    folder = write(tmp_path / "plain")
    expected = everything(folder)
    batch = everything(folder.rename(tmp_path / os.fsdecode(b"caf\xe9")))
    assert_same(batch | {"task": None}, expected | {"task": None})
    assert batch["task"][0].encode()


def declare(name, shape, dtype="f8"):
    def change(content):
        del content[name]
        content.create_dataset(name, shape, dtype, chunks=(1, *shape[1:]))

    return change


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (declare("data/demo_5/obs/robot0_eef_pos", (6, 3)), r"robot0_eef_pos: has shape \(6, 3\), but actions has 7"),
        (declare("data/demo_5/obs/agentview_image", (8, 16, 16, 3), "u1"), "agentview_image: has shape"),
        (declare("data/demo_5/obs/agentview_image", (7, 9000, 9000, 3), "u1"), "agentview_image: declares shape"),
        (declare("data/demo_5/actions", (10**12, 2)), "actions: declares shape"),
        (lambda content: content.move("data/demo_5/obs", "x"), "obs: is missing. If this is a raw recording"),
        (lambda content: content.move("data/demo_5/actions", "x"), "actions: is missing"),
    ],
)
def test_damage_is_named(tmp_path, damage, cause):
    with h5py.File(file := write_robomimic(tmp_path / "a.hdf5"), "r+") as content:
        damage(content)
    with pytest.raises(DataError, match=f"a.hdf5: /data/demo_5/.*{cause}"):
        RobotDataModule(file).setup()


def test_another_kind_of_file_and_one_that_changes(tmp_path):
    h5py.File(tmp_path / "b.h5", "w").close()
    with pytest.raises(DataError, match=r"b\.h5: has neither a data group"):
        everything(tmp_path)
    (module := RobotDataModule(write_robomimic(tmp_path / "a.hdf5"))).setup()
    write_robomimic(tmp_path / "a.hdf5", (9, 9, 9, 9, 9))
    with pytest.raises(DataError, match=r"a\.hdf5: changed while in use"):
        list(module.val_dataloader())


@pytest.mark.parametrize("compress", [False, True])
def test_episodes_that_record_no_motion_are_known_by_their_pictures(tmp_path, compress):
    folder = write_aloha(tmp_path / "task", (5, 5, 5), compress)
    for file in folder.iterdir():
        with h5py.File(file, "r+") as content:
            content["action"][...] = content["observations/qpos"][...] = 0
    shutil.copy(folder / "episode_0.hdf5", folder / "episode_99.hdf5")
    assert len(RobotDataModule({"test": folder}, cameras=[]).groups("test")) == 3
