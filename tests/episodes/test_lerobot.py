import json
import shutil

import av
import cv2
import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from datamodules import DataError, RobotDataModule
from datamodules.episodes import frames, table
from datamodules.episodes.formats.lerobot import reader
from datamodules.testing import assert_same
from tests.episodes.files import (
    CAMERA,
    FPS,
    assert_paired,
    edit_info,
    edit_table,
    everything,
    grey,
    write_v2,
    write_v3,
    write_video,
)

DATA, LISTING = "data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"
OWN_DATA, OWN_VIDEO = "data/chunk-000/episode_000001.parquet", f"videos/chunk-000/{CAMERA}/episode_000001.mp4"
START, STOP = f"videos/{CAMERA}/from_timestamp", f"videos/{CAMERA}/to_timestamp"


@pytest.fixture
def v2(tmp_path):
    return write_v2(tmp_path / "v2")


@pytest.fixture
def v3(tmp_path):
    return write_v3(tmp_path / "v3")


def add(amounts):
    return lambda values: (np.array(values) + amounts).tolist()


@pytest.mark.parametrize("name", ["generated_v21", "generated_v30", "generated_v30_mixed", "so101_v30"])
def test_items_equal_those_of_lerobot(real, name):
    expected = np.load(real / f"robot/expected/{name}.npz")
    seconds = json.loads(str(expected["config"]))["delta_timestamps"]
    windows = {key: [round(30 * delta) for delta in deltas] for key, deltas in seconds.items()}
    dataset = RobotDataModule({"test": real / "robot" / name}, windows, cache_frames=False).dataset("test")
    for row in expected["indices"].tolist():
        ours = dataset[row]
        theirs = {key.partition("/")[2]: expected[key] for key in expected if key.startswith(f"{row}/")}
        assert ours.keys() == theirs.keys()
        assert ours.pop("task") == theirs.pop("task")
        for key, value in theirs.items():
            value = torch.from_numpy(value)
            if key.endswith("depth"):
                torch.testing.assert_close(ours[key], value / 1000, atol=0.00051, rtol=0)
            else:
                assert_same(ours[key], value / 255 if value.dtype == torch.uint8 else value, key)


def test_the_real_set_with_late_timestamps_and_a_missing_camera(real, caplog):
    root, key = real / "robot/gr00t_v20", "observation.images.ego_view"
    dataset = RobotDataModule({"test": root}, cache_frames=False).dataset("test")
    assert "observation.images.egoview is left out" in caplog.text
    with av.open(root / f"videos/chunk-000/{key}/episode_000000.mp4") as container:
        pictures = list(container.decode(video=0))
    for row in (0, 415):
        assert dataset[row]["frame_index"] == row
        assert np.array_equal(
            (255 * dataset[row][key]).permute(1, 2, 0).round(), pictures[row].to_ndarray(format="rgb24")
        )
    assert "ketchup" in dataset[416]["task"]
    with pytest.raises(DataError, match="egoview cannot be loaded: it is declared, but has no video files"):
        everything(root, cameras=["egoview"])


def test_versions_give_one_batch_and_a_key_survives_conversion_and_renumbering(v2, v3, tmp_path):
    assert_paired(batch := everything(v3))
    assert_same({key: everything(v2)[key] for key in batch}, batch)
    renumbered = write_v2(tmp_path / "elsewhere", episodes=[7, 3, 12, 4])
    assert everything(renumbered)["episode_index"].unique_consecutive().tolist() == [3, 4, 7, 12]
    modules = [RobotDataModule(v2), RobotDataModule(v3, keys=[], cameras=[]), RobotDataModule(renumbered)]
    for split in ("train", "val", "test"):
        assert len({tuple(module.groups(split)) for module in modules}) == 1
    with pytest.raises(DataError, match="train and val share 4"):
        RobotDataModule({"train": v2, "val": v3}).setup()


def test_the_same_episodes_from_two_of_lerobots_writers_have_the_same_keys(real):
    old, new = (
        RobotDataModule({"test": real / "robot" / name}, cameras=[]) for name in ("generated_v21", "generated_v30")
    )
    assert len(old.groups("test")) == 6
    assert old.groups("test").tolist() == new.groups("test").tolist()


def drifted(seconds):
    return {START: add(seconds * np.arange(4)), STOP: add(seconds * np.arange(1, 5))}


ODDITIES = {
    "stale totals": lambda root: edit_info(root, total_episodes=90, total_frames=1, splits={"train": "0:90"}),
    "stale row ranges and file numbers": lambda root: edit_table(
        root / LISTING, {"dataset_from_index": [0] * 4, "data/file_index": [0, 0, 1, 1], "tasks": None}
    ),
    "no file columns": lambda root: edit_table(
        root / LISTING, {f"{x}/{y}_index": None for x in ("data", f"videos/{CAMERA}") for y in ("chunk", "file")}
    ),
    "renamed template fields": lambda root: edit_info(
        root,
        data_path="data/chunk-{episode_chunk:03d}/file-{episode_file:03d}.parquet",
        video_path="videos/{video_key}/chunk-{episode_chunk:03d}/file-{episode_file:03d}.mp4",
    ),
    "float indices": lambda root: edit_table(
        root / DATA, dict.fromkeys(["episode_index", "frame_index", "task_index", "index"], add(0.0))
    ),
    "no frame_index": lambda root: edit_table(root / DATA, {"frame_index": None, "index": add(500)}),
    "a stale shape": lambda root: edit_info(root, {CAMERA: {"dtype": "video", "shape": [3, 480, 640]}}),
    "a drift of a third of a frame": lambda root: edit_table(root / LISTING, {START: add(0.03), STOP: add(0.03)}),
    "a drift that grows to a frame": lambda root: edit_table(root / LISTING, drifted(0.03)),
    "a drift that falls behind by a frame": lambda root: edit_table(root / LISTING, drifted(-0.03)),
    "a stray copy of the list": lambda root: shutil.copy(root / LISTING, root / LISTING.replace(".", " copy 2.")),
    "ends on the last frame": lambda root: edit_table(root / LISTING, {STOP: add(-1 / FPS)}),
    "a stray copy": lambda root: shutil.copy(root / DATA, root / "data/chunk-000/file-000 (1).parquet"),
    "a byte order mark": lambda root: (root / "meta/info.json").write_text(
        (root / "meta/info.json").read_text(), "utf-8-sig", newline="\r\n"
    ),
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_oddity_changes_nothing(v3, oddity):
    expected = everything(v3)
    ODDITIES[oddity](v3)
    assert_same(everything(v3), expected)


def test_rows_are_matched_by_time_only_where_the_counts_differ(v2):
    edit_table(v2 / "data/chunk-000/episode_000000.parquet", {"timestamp": add(1 / FPS)})
    write_video(v2 / OWN_VIDEO, [60, 61, *range(5, 12), 62])
    edit_table(v2 / OWN_DATA, {"timestamp": add(2 / FPS)})
    assert_paired(everything(v2))


def test_a_drift_is_refused_where_counting_rows_cannot_mend_it(v3):
    edit_table(v3 / LISTING, drifted(0.03))
    write_video(v3 / f"videos/{CAMERA}/chunk-000/file-000.mp4", range(28))
    with pytest.raises(DataError, match=r"file-000\.mp4: has 28 frames for 27 rows.*Episode 0"):
        everything(v3)


def test_late_timestamps_with_no_frame_index_and_a_spare_frame_are_refused(v2):
    edit_table(v2 / OWN_DATA, {"timestamp": add(1 / FPS), "frame_index": None})
    write_video(v2 / OWN_VIDEO, range(5, 13))
    with pytest.raises(DataError, match="episode 1, whose timestamps start one frame late"):
        everything(v2)


def test_episodes_that_record_no_motion_are_known_by_their_pictures(tmp_path):
    def keys(root, **options):
        for file in root.glob("data/*/*.parquet"):
            edit_table(file, dict.fromkeys(["action", "observation.state"], lambda x: (0 * np.array(x)).tolist()))
        return RobotDataModule({"test": root}, **options).groups("test").tolist()

    v2, v3 = write_v2(tmp_path / "v2", (5, 5, 5), episodes=(9, 4, 6)), write_v3(tmp_path / "v3", (5, 5, 5))
    assert len(keys(v3)) == 3
    assert keys(v3) == keys(v2) == keys(v2, cameras=[])
    shutil.rmtree(v2 / "videos")
    assert len(keys(v2, cameras=[])) == 1


def test_text_and_other_columns(v3, caplog):
    columns = {"note": ["a", None, "b"] * 9, "blob": [b"x"] * 27, "done": [[True]] * 27, "grid": [[[1, 2]] * 3] * 27}
    edit_table(v3 / DATA, columns)
    edit_info(v3, {"done": {"dtype": "bool", "shape": []}, "ghost": {"dtype": "float32", "shape": [1]}})
    batch = everything(v3, cameras=[])
    assert batch["note"] == ["a", "", "b"] * 9
    assert (batch["done"].shape, batch["grid"].shape, batch["grid"].dtype) == ((27,), (27, 3, 2), torch.int64)
    assert "blob is left out" in caplog.text
    assert "ghost is left out" in caplog.text
    edit_table(v3 / DATA, {"uneven": [[1], [1, 2], []] * 9})
    with pytest.raises(DataError, match="rows of uneven differ in length"):
        everything(v3)
    assert "note" not in everything(v3, keys=["action"])


@pytest.mark.parametrize(("dtype", "unit", "stored"), [("u2", None, 1500), ("f4", None, 1.5), ("f4", "mm", 1500)])
def test_images_and_depth_in_parquet(tmp_path, dtype, unit, stored):
    root = write_v3(tmp_path, cameras=())
    depth = cv2.imencode(".tiff", np.full((6, 8), stored, dtype))[1].tobytes()
    images = [cv2.imencode(".png", picture)[1].tobytes() for picture in grey(range(27))]
    edit_table(root / DATA, {"image": images, "range": [{"bytes": depth, "path": None}] * 27})
    details = {"is_depth_map": True, "depth_unit": unit}
    edit_info(root, {"image": {"dtype": "image"}, "range": {"dtype": "image", "info": details}})
    assert_paired(batch := everything(root), "image")
    torch.testing.assert_close(batch["range"], torch.full((27, 1, 6, 8), 1.5))


def reverse_rows(file):
    pq.write_table(pq.read_table(file)[::-1], file)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (LISTING, {"length": [5, 8, 8, 6]}, r"file-000\.parquet: episode 1: is listed with length 8, but has 7 rows"),
        (LISTING, {START: add([0, 0.1, 0, 0])}, r"episode 2: starts at 1.200 s of .*mp4, but episode 1 lasts"),
        (LISTING, {START: add([0, 0, -0.06, -0.06]), STOP: add([0, -0.06, -0.06, -0.06])}, "episode 2: starts at"),
        (LISTING, {START: add([0, 0.1, 0.1, 0.1]), STOP: add(0.1)}, r"mp4: ends at 2.600 s, but episode 3 needs"),
        (LISTING, {STOP: add([0, -0.4, 0, 0])}, "episode 1: has 7 rows, which do not fit"),
        (LISTING, {f"videos/{CAMERA}/file_index": [0, 0, 0, 1]}, r"file-001\.mp4: is missing"),
        (LISTING, {"episode_index": [0, 1, 2, 9]}, "(?s)episode 3, which meta/episodes does not list.*episode 9: is"),
        (LISTING, {"episode_index": [0, 1, 2, 2]}, "episode 2 is listed twice"),
        (LISTING, {"length": [5, 7, 9, None]}, "episode 3: length must be a whole number"),
        (DATA, {"episode_index": lambda x: [1, *x[1:]]}, "episode 1 has rows in another place too"),
        (DATA, {"task_index": add(1)}, r"episode 1: has task_index 2, which .*tasks\.parquet does not list"),
        (DATA, {"action": lambda x: [*x[:7], [np.nan, 0], *x[8:]]}, "episode 1: action: row 2 is not finite"),
        (DATA, lambda file: file.write_bytes(file.read_bytes()[:-20]), "file-000.parquet: cannot be read as Parquet"),
        (OWN_DATA, reverse_rows, "episode_000001.parquet: episode 1: frame_index or timestamp does not rise"),
        (OWN_DATA, {"episode_index": add(1)}, "episode_000001.parquet: episode 1: has rows of episode 2"),
        (OWN_DATA, lambda file: file.unlink(), "episode_000001.parquet: is missing"),
        (OWN_VIDEO, lambda file: write_video(file, range(6)), "000001.mp4: has 6 frames for the 7 rows of episode 1"),
        (OWN_VIDEO, lambda file: file.unlink(), "episode_000001.mp4: is missing"),
    ],
)
def test_a_contradiction_is_refused_at_set_up_with_its_file_and_episode(tmp_path, file, damage, cause):
    root = (write_v2 if file in (OWN_DATA, OWN_VIDEO) else write_v3)(tmp_path)
    damage(root / file) if callable(damage) else edit_table(root / file, damage)
    with pytest.raises(DataError, match=cause):
        RobotDataModule(root).setup()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"codebase_version": "v1.6"}, "codebase_version is 'v1.6'"),
        ({"storage_format": "lance"}, "stored as Lance"),
        ({"fps": 0}, "fps must be"),
        ({"data_path": "../{file_index}.parquet"}, "data_path must be a path inside"),
        ({"splits": {"best": "0:2"}}, "splits has 'best'"),
        ({"splits": {"val": "two"}}, "split 'val' has 'two'"),
    ],
)
def test_bad_info_is_named(v3, change, cause):
    edit_info(v3, **change)
    with pytest.raises(DataError, match=f"info.json: .*{cause}"):
        everything(v3)


@pytest.mark.parametrize(
    "splits", [{"train": "0:2", "val": "2:3", "test": "3:99"}, {"training": "0:4", "validation": [2], "test": ["3:"]}]
)
def test_its_own_splits_are_kept(v3, splits):
    edit_info(v3, splits=splits)
    for seed in range(3):
        module = RobotDataModule(v3, cameras=[], split_seed=seed)
        assert module.indices("val").tolist() == list(range(12, 21))
        assert module.indices("test").tolist() == list(range(21, 27))


def test_a_large_set_is_read_once_and_its_videos_only_when_needed(v2, monkeypatch):
    monkeypatch.setattr(table, "CACHED_FROM_FILES", 1)
    monkeypatch.setattr(frames, "FEW_VIDEOS", 1)
    expected = everything(v2)
    write_video(v2 / OWN_VIDEO, range(6))
    with monkeypatch.context() as patch:
        patch.setattr(av, "open", None)
        patch.setattr(reader, "read", None)
        (module := RobotDataModule({"test": v2}, image_size=16, batch_size=5, num_workers=0)).setup()
    batches = iter(module.test_dataloader())
    assert_same(next(batches), {key: values[:5] for key, values in expected.items()})
    with pytest.raises(DataError, match="6 frames for the 7 rows of episode 1"):
        next(batches)
    write_video(v2 / OWN_VIDEO, range(5, 12))
    edit_table(v2 / OWN_DATA, {"action": add(100)})
    assert everything(v2)["action"][5, 0] == 105


def test_the_file_of_an_unlisted_episode_is_left_out_with_a_warning(v2, caplog):
    lines = (v2 / "meta/episodes.jsonl").read_text().splitlines()
    (v2 / "meta/episodes.jsonl").write_text("\n\n".join(lines[1:]), "utf-8-sig", newline="\r\n")
    assert everything(v2)["action"][:, 0].tolist() == list(range(5, 27))
    assert "episode_000000.parquet is left out" in caplog.text


def test_a_dataset_at_a_url(v3):
    fsspec.filesystem("memory").put(str(v3), "/robot", recursive=True)
    assert_same(everything("memory://robot"), everything(v3))


def test_videos_that_are_not_wanted_need_not_be_there(v2):
    (v2 / OWN_VIDEO).unlink()
    assert len(everything(v2, cameras=[])["index"]) == 27
    assert_paired(everything(v2, tasks=["lift"]))
    shutil.rmtree(v2 / "videos")
    with pytest.raises(DataError, match=r"no video files .* pass cameras=\[\]"):
        everything(v2)
    with pytest.raises(DataError, match="It is a part of the dataset"):
        everything(v2 / "data")
