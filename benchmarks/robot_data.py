"""Generated LeRobot datasets for `benchmarks.robot`."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datamodules.robot.writer import Recording, encode, write_dataset

FPS, JOINTS = 30, [f"joint_{number}" for number in range(6)]
AV1 = "libsvtav1", {"g": "2", "crf": "30", "preset": "12"}
"""LeRobot's default encoding."""
LONG_GOP = "libx264", {"g": "250", "crf": "20", "preset": "fast"}


def clip(length: int, size: tuple[int, int], encoding: tuple[str, dict[str, str]], seed: int = 0) -> bytes:
    """A camera that sways over a textured table, on which a disc moves."""
    os.environ.setdefault("SVT_LOG", "1")
    rng, (height, width) = np.random.default_rng(seed), size
    coarse, fine = (
        cv2.resize(rng.integers(256, size=(cells, cells, 3), dtype=np.uint8), (2 * width, 2 * height))
        for cells in (12, 150)
    )
    table, pictures = cv2.addWeighted(coarse, 0.85, fine, 0.15, 0), []
    for time in np.arange(length) / FPS:
        turn = cv2.getRotationMatrix2D((width, height), 8 * np.sin(time), 1)
        turn[:, 2] -= width * (0.5 + 0.1 * np.sin(0.7 * time)), height * (0.5 + 0.1 * np.cos(0.9 * time))
        picture = cv2.warpAffine(table, turn, (width, height))
        centre = round(width * (0.5 + 0.3 * np.cos(time))), round(height * (0.5 + 0.3 * np.sin(1.3 * time)))
        pictures.append(cv2.circle(picture, centre, height // 8, (220, 60, 40), -1, cv2.LINE_AA))
    return encode(pictures, FPS, *encoding)


def write_episodes(folder: Path, episodes: int, length: int, clips: list[bytes]) -> Path:
    """A v3.0 dataset with one camera for each clip. Every episode shows the same clips, which keeps writing quick."""
    rng, cameras = np.random.default_rng(0), {f"observation.images.camera{n}": x for n, x in enumerate(clips)}
    recordings = [Recording("pick", *rng.normal(size=(2, length, len(JOINTS))), cameras) for _ in range(episodes)]
    write_dataset(folder, recordings, JOINTS, FPS)
    return folder


def without_cameras(root: Path, folder: Path) -> Path:
    """A copy that declares no camera. `LeRobotDataset` has no other way to leave them out."""
    shutil.copytree(root, folder, ignore=shutil.ignore_patterns("videos"), copy_function=shutil.copyfile)
    info = json.loads((folder / "meta/info.json").read_bytes())
    info["features"] = {key: feature for key, feature in info["features"].items() if feature["dtype"] != "video"}
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def write_many(folder: Path, episodes: int, length: int = 300) -> Path:
    """A v2.1 dataset, which is the slowest to set up: a Parquet file and two videos for each episode."""
    rng, frames, cameras = np.random.default_rng(0), np.arange(length), ["observation.images.a", "observation.images.b"]
    (folder / "meta").mkdir(parents=True)
    (video := folder / "clip.mp4").write_bytes(clip(length, (32, 32), LONG_GOP))
    for part in ("data", *cameras):
        (folder / part).mkdir()
    for number in range(episodes):
        columns = {
            key: pa.FixedSizeListArray.from_arrays(rng.random(length * len(JOINTS), np.float32), len(JOINTS))
            for key in ("observation.state", "action")
        }
        columns |= {"timestamp": frames / FPS, "frame_index": frames, "task_index": np.full(length, number % 10)}
        pq.write_table(pa.table(columns), folder / f"data/{number}.parquet", use_dictionary=False)
        for camera in cameras:
            (folder / camera / f"{number}.mp4").hardlink_to(video)
    info = {"codebase_version": "v2.1", "fps": FPS, "features": {camera: {"dtype": "video"} for camera in cameras}}
    info |= {"data_path": "data/{episode_index}.parquet", "video_path": "{video_key}/{episode_index}.mp4"}
    (folder / "meta/info.json").write_text(json.dumps(info))
    lists = {
        "episodes": [{"episode_index": number, "length": length} for number in range(episodes)],
        "tasks": [{"task_index": number, "task": f"task {number}"} for number in range(10)],
    }
    for name, records in lists.items():
        (folder / f"meta/{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder
