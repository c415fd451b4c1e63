import json
import os
import shutil

import numpy as np
import pytest

from datamodules import DataError, MultiViewDataModule
from datamodules.multiview import Scene, View
from datamodules.testing import DataModuleContract
from tests.multiview.formats import edit_json, frames_in, save, shoot, write_nerf, write_scannet, write_seven_scenes

SHOT = shoot(40)
NAMES = [f"images/{frame}.png" for frame in range(40)]


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return write_nerf(tmp_path_factory.mktemp("capture"), SHOT)


def by_frame(path, num_frames=1, **options):
    return MultiViewDataModule(path, num_frames, temporal_ratio=1, split_by="frame", **options)


def frames_by_split(module):
    return [frames_in(getattr(module, f"{split}_dataloader")()) for split in ("train", "val", "test")]


def write_part(capture, file, frames, prefix=""):
    """A file that lists some frames of the capture."""
    content = json.loads((capture / "transforms.json").read_text())
    listed = [content["frames"][::-1][frame] for frame in frames]
    listed = [{"file_path": prefix + x["file_path"], "transform_matrix": x["transform_matrix"]} for x in listed]
    file.write_text(json.dumps(content | {"frames": listed}))
    return file


def poses_in(module, split):
    """Which frames of the shot a split shows, told by their poses."""
    positions = np.concatenate([x["cams"].position.reshape(-1, 3) for x in getattr(module, f"{split}_dataloader")()])
    return sorted(np.linalg.norm(positions[:, None] - SHOT.poses[:, :3, 3], axis=2).argmin(1).tolist())


class TestContractByFrame(DataModuleContract):
    @pytest.fixture
    def make(self, capture):
        return lambda **options: by_frame(capture, 2, frame_stride=(1, 3), image_size=8, fit="pad", **options)


def test_every_nth_frame_is_test_and_val_is_cut_from_the_rest(capture):
    train, val, test = frames_by_split(by_frame(capture))
    assert test == [0, 8, 16, 24, 32]
    assert val
    assert sorted(train + val + test) == list(range(40))
    assert frames_by_split(by_frame(capture, holdout_every=10, fractions=(1, 0, 0)))[1:] == [[], [0, 10, 20, 30]]
    assert frames_by_split(by_frame(capture, holdout_every=None))[2] == []


@pytest.mark.parametrize("options", [{}, {"frame_stride": (1, 4), "clips_per_scene": 70}, {"select_frames": "overlap"}])
def test_a_clip_holds_frames_of_one_side_and_evaluation_sees_all_of_its_own(capture, options):
    train, val, test = frames_by_split(by_frame(capture, fractions=(0.7, 0.2, 0.1)))
    module = by_frame(capture, 3, fractions=(0.7, 0.2, 0.1), **options)
    assert set(frames_in(batch for _ in range(4) for batch in module.train_dataloader())) <= set(train)
    for seen, own in zip(frames_by_split(module)[1:], (val, test), strict=True):
        assert seen == own
    assert len(module.indices("train")) == options.get("clips_per_scene", len(train) // 3)
    assert [len(module.groups(split)) for split in ("train", "val", "test")] == [len(train), len(val), len(test)]


def test_a_side_too_short_for_a_clip_is_reported(capture, caplog):
    assert not len(by_frame(capture, 6).indices("test"))
    assert "too few test frames" in caplog.text


def test_frames_that_the_file_names_are_its_split_and_are_never_trained_on(tmp_path):
    lists = {
        "train_filenames": NAMES[:30],
        "val_filenames": ["./" + x for x in NAMES[3:6]],
        "test_filenames": NAMES[33:],
    }
    edit_json(write_nerf(tmp_path, SHOT) / "transforms.json", **lists)
    trainable = [0, 1, 2, *range(6, 30)]
    assert frames_by_split(by_frame(tmp_path)) == [trainable, [3, 4, 5], list(range(33, 40))]
    assert frames_by_split(by_frame({"train": tmp_path})) == [trainable, [3, 4, 5], list(range(33, 40))]
    whole = MultiViewDataModule(tmp_path, 5, fractions=(1, 0, 0), clips_per_scene=60, batch_size=60)
    assert frames_in(whole.train_dataloader()) == trainable
    assert frames_in(MultiViewDataModule({"test": tmp_path}, 5).test_dataloader()) == list(range(40))


@pytest.mark.parametrize("has_main_file", [False, True])
def test_blender_parts_are_the_split(tmp_path, has_main_file):
    parts = {"train": list(range(30)), "val": [30, 31, 32], "test": list(range(33, 40))}
    write_nerf(tmp_path, SHOT)
    for split, frames in parts.items():
        write_part(tmp_path, tmp_path / f"transforms_{split}.json", frames, "./")
    if not has_main_file:
        (tmp_path / "transforms.json").unlink()
    module = by_frame(tmp_path)
    assert {split: poses_in(module, split) for split in parts} == parts
    assert poses_in(MultiViewDataModule(tmp_path, 1, fractions=(1, 0, 0)), "train") == parts["train"]
    whole = MultiViewDataModule(tmp_path, 1, fractions=(1, 0, 0))
    assert poses_in(whole, "predict") == list(range(40))
    assert sorted(whole.splits_of(whole.indices("predict"))) == 10 * ["none"] + 30 * ["train"]


def test_the_leak_check_is_by_image_whichever_file_lists_it(capture, tmp_path):
    train = write_part(capture, tmp_path / "a.json", range(30), f"{capture}/")
    apart = write_part(capture, tmp_path / "b.json", range(30, 40), f"{capture}/")
    module = by_frame({"train": train, "val": apart})
    assert (poses_in(module, "train"), poses_in(module, "val")) == (list(range(30)), list(range(30, 40)))

    shutil.copytree(capture / "images", tmp_path / "copy/images")
    inside = write_part(capture, tmp_path / "copy/c.json", [4, 7, 35])
    with pytest.raises(DataError, match=r"train and val share 2 group.*4.png"):
        by_frame({"train": train, "val": inside}, 3).setup()
    dropped = by_frame({"train": train, "val": inside}, on_overlap="drop")
    assert poses_in(dropped, "train") == sorted(set(range(30)) - {4, 7})


@pytest.mark.parametrize("other", ["b.json", "val/transforms.json"])
def test_files_that_list_the_same_images_are_one_scene(capture, tmp_path, other):
    (tmp_path / "val").mkdir()
    train = write_part(capture, tmp_path / "a.json", range(30), f"{capture}/")
    inside = write_part(capture, tmp_path / other, [7, 35], f"{capture}/images/../")
    with pytest.raises(DataError, match="train and val share"):
        MultiViewDataModule({"train": train, "val": inside}, 1).setup()


def test_views_that_only_look_alike_are_not_one_image(tmp_path):
    shot = shoot(9)
    shot.rgb[:] = 0
    assert frames_by_split(by_frame(write_nerf(tmp_path, shot), fractions=(1, 0, 0))) == [[*range(1, 8)], [], [0, 8]]


def test_a_rigs_camera_that_sees_nothing_move_does_not_join_its_frames(tmp_path):
    still = View(np.zeros_like(SHOT.rgb), SHOT.poses[[0] * 40], SHOT.K)
    module = by_frame(tmp_path, reader=lambda path: Scene([View(SHOT.rgb, SHOT.poses, SHOT.K), still]))
    assert frames_in(module.test_dataloader()) == [0, 8, 16, 24, 32]


def test_a_checkpoint_keeps_trained_frames_out_of_another_holdout(capture):
    later = by_frame(capture, holdout_every=5)
    later.load_state_dict(by_frame(capture).state_dict())
    with pytest.raises(DataError, match="were in train"):
        later.setup()


@pytest.mark.parametrize(
    ("write", "name"), [(write_scannet, "scene{room:04}_{scan:02}"), (write_seven_scenes, "room{room}/seq-{scan:02}")]
)
def test_scans_of_one_room_are_one_group_whichever_of_them_are_present(tmp_path, write, name):
    folders = {
        (room, scan): write(tmp_path / "all" / name.format(room=room, scan=scan), shoot(1, room + scan / 3))
        for room in range(4)
        for scan in range(2)
    }
    whole, later = (MultiViewDataModule(path, 1) for path in (tmp_path / "all", [folders[n, 1] for n in range(4)]))
    for split in ("train", "val", "test"):
        assert np.array_equal(whole.groups(split), later.groups(split))
        assert len(whole.indices(split)) == 2 * len(whole.groups(split))
    copy = write(tmp_path / "other/a copy", shoot(1, 0))
    for test in (folders[0, 1], copy):
        with pytest.raises(DataError, match="train and test share"):
            MultiViewDataModule({"train": [folders[0, 0], folders[1, 0]], "test": test}, 1).setup()


def test_the_test_sequences_of_seven_scenes_are_never_trained_on(tmp_path):
    for sequence in (1, 2):
        write_seven_scenes(tmp_path / f"seq-{sequence:02}", shoot(3, sequence))
    (tmp_path / "TrainSplit.txt").write_text("sequence1\r\n")
    (tmp_path / "TestSplit.txt").write_text("sequence2\r\n")
    for split_by, tested in (("scene", []), ("frame", [3, 4, 5])):
        module = MultiViewDataModule(tmp_path, 1, fractions=(1, 0, 0), split_by=split_by)
        assert (module.indices("train").tolist(), module.indices("test").tolist()) == ([0, 1, 2], tested)
    (tmp_path / "TestSplit.txt").unlink()
    assert MultiViewDataModule(tmp_path, 1, fractions=(1, 0, 0)).indices("train").tolist() == [0, 1, 2]


@pytest.mark.parametrize("split_by", ["scene", "frame"])
def test_a_folder_name_that_is_not_utf8_keeps_its_side_in_a_split_file(tmp_path, split_by):
    for scene in range(3):
        write_nerf(tmp_path / "data" / os.fsdecode(b"caf\xe9%d" % scene), shoot(3, scene))
    first, later = (
        MultiViewDataModule(
            tmp_path / "data", 1, split_by=split_by, split_file=tmp_path / "split.json", split_seed=seed
        )
        for seed in (0, 1)
    )
    assert np.array_equal(first.groups("val"), later.groups("val"))


@pytest.mark.parametrize("listed", ["images/3.png", "images_2/3.png", "images/3.jpg"])
def test_a_blank_downscaled_or_reencoded_image_is_still_that_image(tmp_path, listed):
    shot = shoot(6)
    shot.rgb[:] = 0
    write_nerf(tmp_path, shot)
    if not (tmp_path / listed).exists():
        save(tmp_path / listed, shot.rgb[3, ::2, ::2])
    val = write_part(tmp_path, tmp_path / "val.json", [3])
    val.write_text(val.read_text().replace("images/3.png", listed))
    with pytest.raises(DataError, match="train and val share 1 group"):
        by_frame({"train": tmp_path / "transforms.json", "val": val}, image_size=8).setup()


def test_renaming_copying_or_extending_a_room_of_sequences_moves_nothing(tmp_path):
    for room, sequence in np.ndindex(6, 2):
        write_seven_scenes(tmp_path / f"room{room}/seq-{sequence + 1:02}", shoot(1, room + sequence / 3))
    before = MultiViewDataModule(tmp_path, 1).summary()["fingerprint"]
    for room in range(6):
        folder = (tmp_path / f"room{room}").rename(tmp_path / f"renamed{9 - room}")
        shutil.copytree(folder / "seq-02", tmp_path / f"a part of {room}/seq-02")
        write_seven_scenes(folder / "seq-03", shoot(1, room + 2 / 3))
    assert MultiViewDataModule(tmp_path, 1).summary()["fingerprint"] == before


@pytest.mark.parametrize("stored_in", ["checkpoint", "split file"])
@pytest.mark.parametrize(
    ("write", "name"), [(write_scannet, "scene{room:04}_{scan:02}"), (write_seven_scenes, "room{room}/seq-{scan:02}")]
)
def test_a_stored_split_knows_a_room_by_any_scan_under_any_name(tmp_path, caplog, write, name, stored_in):
    for scan in range(2):
        write(tmp_path / "all" / name.format(room=0, scan=scan), shoot(1, scan))
    options = {"fractions": (1, 0, 0), "split_file": tmp_path / "split.json" if stored_in == "split file" else None}
    state = MultiViewDataModule(tmp_path / "all", 1, **options).state_dict()
    same, copy = (
        MultiViewDataModule(path, 1, **options)
        for path in (tmp_path / "all", {"test": write(tmp_path / "copy" / name.format(room=7, scan=1), shoot(1, 1))})
    )
    for module in (same, copy) if stored_in == "checkpoint" else ():
        module.load_state_dict(state)
    same.setup()
    assert "compared with" not in caplog.text
    with pytest.raises(DataError, match="were in train"):
        copy.setup()
