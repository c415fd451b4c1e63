import numpy as np
import pytest

from datamodules import DataError, MultiViewDataModule
from datamodules.multiview import index
from datamodules.testing import assert_same
from tests.multiview.formats import (
    clip,
    edit_json,
    save_matrix,
    shoot,
    write_nerf,
    write_scannet,
    write_seven_scenes,
    write_tum,
    write_unified,
)

WRITERS = {"a": write_nerf, "b": write_tum, "c": write_unified, "d": write_scannet, "e/seq-01": write_seven_scenes}


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """The names of the scenes that are read from their files, once an index of `tmp_path` has been made."""
    for start, (name, write) in enumerate(WRITERS.items()):
        write(tmp_path / name, shoot(9, start))
    edit_json(tmp_path / "a/transforms.json", k1=0.2, test_filenames=["images/8.png"])
    monkeypatch.setattr(index, "LEAST_FRAMES", 1)
    MultiViewDataModule({"test": tmp_path}, 9).setup()
    read, names = index.read_scene, []
    monkeypatch.setattr(index, "read_scene", lambda path, skip: names.append(path.name) or read(path, skip))
    return names


def test_a_second_setup_reads_no_scene_and_gives_the_same(tmp_path, tmp_path_factory, reads):
    def everything(**options):
        module = MultiViewDataModule({"test": tmp_path}, 9, **options)
        return list(module.test_dataloader()), module.groups("test").tolist(), module.summary()["facts"]

    remembered = everything()
    assert not reads
    assert_same(remembered, everything(cache_dir=tmp_path_factory.mktemp("other")))
    assert len(reads) == 5


def test_a_new_or_changed_scene_costs_that_scene_alone(tmp_path, reads):
    write_scannet(tmp_path / "f", shoot(9, 7))
    edit_json(tmp_path / "a/transforms.json", fl_x=41)
    np.savez(tmp_path / "c/lowdim/cam/0000000004.npz", intrinsics=np.eye(3), extrinsics=np.eye(4))
    for _ in range(2):
        K = clip(tmp_path, num_frames=9)["cams"].K
        assert (K[0, 0, 0, 0, 0], K[2, 4, 0, 0, 0]) == (41, 1)
    assert reads == ["transforms.json", "c", "f"]


def test_a_pose_file_that_is_rewritten_in_place_is_noticed(tmp_path, reads):
    save_matrix(tmp_path / "d/pose/1.txt", np.diag([1, -1, -1, 1]))
    assert clip(tmp_path, num_frames=9)["cams"].Tcw[3, 1, 0].diag().tolist() == [1, -1, -1, 1]
    assert not reads


def test_a_picture_that_is_removed_is_noticed_in_setup(tmp_path, reads):
    (tmp_path / "b/depth/5.png").unlink()
    with pytest.raises(DataError, match=r"b/depth/5.png: is missing"):
        MultiViewDataModule({"test": tmp_path}, 9).setup()
