"""Small datasets in each format. In all of them, the picture of the row with action `n` is flat grey `4 * n`."""

import json
from pathlib import Path

import cv2
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datamodules import RobotDataModule
from datamodules.robot.writer import Recording, encode, write_dataset

CAMERA = "observation.images.top"
FPS, LENGTHS = 10, (5, 7, 9, 6)
LOSSLESS = {"qp": "0", "g": "4", "preset": "ultrafast", "threads": "1"}


def everything(path, **options):
    (batch,) = RobotDataModule({"test": path}, batch_size=10_000, **options).test_dataloader()
    return batch


def shown(pictures):
    """The number that each picture stands for."""
    return (pictures[..., 1, -1, -1] * 255 / 4).round().long()


def assert_paired(batch, camera=CAMERA):
    assert shown(batch[camera]).tolist() == batch["action"][:, 0].long().tolist()


def grey(numbers):
    return np.broadcast_to(
        (4 * np.asarray(numbers)).astype(np.uint8)[:, None, None, None], (len(numbers), 16, 16, 3)
    ).copy()


def clip(numbers):
    return encode(grey(numbers), FPS, options=LOSSLESS)


def numbers_of(lengths=LENGTHS, first=0):
    return np.split(first + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])


def write_v3(folder, lengths=LENGTHS, first=0, tasks=("lift", "push"), cameras=(CAMERA,)):
    """The action is (n, 7), and the state is (n, -n)."""
    recordings = [
        Recording(tasks[number % len(tasks)], np.c_[n, -n], np.c_[n, 0 * n + 7], {key: clip(n) for key in cameras})
        for number, n in enumerate(numbers_of(lengths, first))
    ]
    write_dataset(Path(folder), recordings, ["a", "b"], FPS)
    return folder


def write_video(file, numbers):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(clip(numbers))


def write_v2(folder, lengths=LENGTHS, episodes=None, video=True):
    """The episodes of `write_v3` as v2.1, in float64, under the numbers `episodes`."""
    (folder / "meta").mkdir(parents=True)
    (folder / "data/chunk-000").mkdir(parents=True)
    listed = []
    for place, n in enumerate(numbers_of(lengths)):
        number, frames = episodes[place] if episodes else place, np.arange(len(n))
        columns = {"action": np.c_[n, 0 * n + 7.0].tolist(), "observation.state": np.c_[n, -1.0 * n + 0].tolist()}
        columns |= {"timestamp": frames / FPS, "frame_index": frames, "episode_index": 0 * n + number}
        columns |= {"index": n, "task_index": 0 * n + place % 2}
        pq.write_table(pa.table(columns), folder / f"data/chunk-000/episode_{number:06}.parquet")
        if video:
            write_video(folder / f"videos/chunk-000/{CAMERA}/episode_{number:06}.mp4", n)
        listed.append({"episode_index": number, "length": len(n)})
    features = {key: {"dtype": "float64", "shape": [2]} for key in ("observation.state", "action")}
    info = {
        "codebase_version": "v2.1",
        "fps": FPS,
        "chunks_size": 1000,
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        "features": features | ({CAMERA: {"dtype": "video", "shape": [16, 16, 3]}} if video else {}),
    }
    (folder / "meta/info.json").write_text(json.dumps(info))
    tasks = [{"task_index": 0, "task": "lift"}, {"task_index": 1, "task": "push"}]
    for name, records in (("episodes", listed), ("tasks", tasks)):
        (folder / f"meta/{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def edit_info(folder, features=None, **changes):
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"] |= features or {}
    (folder / "meta/info.json").write_text(json.dumps(info | changes))


def edit_table(file, changes):
    """Each change is a function of the column as a list, a new column, or None to drop it."""
    columns = pq.read_table(file).to_pydict()
    for key, change in changes.items():
        columns[key] = change(columns[key]) if callable(change) else change
    pq.write_table(pa.table({key: values for key, values in columns.items() if values is not None}), file)


def marked(numbers):
    """Grey pictures, red at the top left."""
    pictures = grey(numbers)
    pictures[:, :8, :8] = 255, 0, 0
    return pictures


def write_robomimic(file, lengths=LENGTHS, masks=None):
    with h5py.File(file, "w") as content:
        content.create_group("data").attrs["env_args"] = json.dumps(
            {"env_name": "Lift", "env_kwargs": {"control_freq": 10}}
        )
        for place, n in enumerate(numbers_of(lengths)):
            demo = content.create_group(f"data/demo_{5 * place}")
            demo["actions"], demo["rewards"], demo["states"] = np.c_[n, n] * 1.0, n / 2, np.zeros((len(n), 3 + place))
            demo.create_dataset("obs/agentview_image", data=marked(n), compression="gzip")
            demo["obs/agentview_depth"] = np.full((len(n), 16, 16, 1), 1.5, np.float32)
            for value, (name, width) in enumerate(
                (("eef_pos", 3), ("eef_quat", 4), ("gripper_qpos", 2), ("joint_pos", 7))
            ):
                demo[f"obs/robot0_{name}"] = np.full((len(n), width), float(value))
        for name, demos in (masks or {}).items():
            content[f"mask/{name}"] = np.array([f"demo_{number}" for number in demos], "S")
    return file


def write_aloha(folder, lengths=LENGTHS, compress=False):
    folder.mkdir(parents=True)
    for place, n in enumerate(numbers_of(lengths)):
        with h5py.File(folder / f"episode_{5 * place}.hdf5", "w") as content:
            content.attrs["sim"], content.attrs["compress"] = False, compress
            content["action"], content["base_action"] = np.tile(n[:, None], 14) * 1.0, np.zeros((len(n), 2))
            content["observations/qpos"], content["observations/qvel"] = np.ones((2, len(n), 14))
            pictures = marked(n)
            if compress:  # as the recorder does, this hands RGB to OpenCV
                settings = [
                    cv2.IMWRITE_JPEG_QUALITY,
                    100,
                    cv2.IMWRITE_JPEG_SAMPLING_FACTOR,
                    cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444,
                ]
                files = [cv2.imencode(".jpg", picture, settings)[1] for picture in pictures]
                pictures = np.stack([np.pad(file, (0, 1500 - len(file))) for file in files])
                content["compress_len"] = np.array([[len(file) for file in files]], float)
            content["observations/images/top"] = pictures
    return folder


def write_libero(file, lengths=LENGTHS, regenerated=False):
    """LIBERO's own files record an observation after the action of its row, so it shows the next action's number."""
    with h5py.File(file, "w") as content:
        data = content.create_group("data")
        if not regenerated:
            data.attrs["problem_info"] = json.dumps({"language_instruction": "open the drawer"})
        for place, n in enumerate(numbers_of(lengths)):
            demo, seen = data.create_group(f"demo_{place}"), n + (not regenerated)
            demo["actions"], demo["dones"] = np.tile(n[:, None], 7) * 1.0, (n == n[-1]).astype(np.uint8)
            demo["obs/agentview_rgb"] = demo["obs/eye_in_hand_rgb"] = marked(seen)[:, ::-1]
            demo["obs/ee_pos"], demo["obs/ee_ori"] = np.tile(seen[:, None], 3) * 1.0, np.tile([3.0, 0, 0], (len(n), 1))
            demo["obs/gripper_states"] = np.zeros((len(n), 2))
    return file
