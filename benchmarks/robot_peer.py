"""Times `LeRobotDataset`. `benchmarks.robot` runs this file with the Python of an environment that has LeRobot."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader
from torchvision.transforms.v2 import Resize


def finished(loader, cameras):
    """Pictures leave the workers as uint8, which is LeRobot's fastest setting, and become floats here."""
    while True:
        for batch in loader:
            for key in cameras:
                batch[key] = batch[key].float().div_(255)
            yield batch


def rate(dataset, workers, batch_size, duration):
    """Rows a second, once the workers have started and have delivered a batch each."""
    loader = DataLoader(dataset, batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    batches, turn = finished(loader, dataset.meta.camera_keys), max(1, workers)
    for _ in range(turn):
        next(batches)
    rows, start = 0, time.perf_counter()
    while time.perf_counter() - start < duration:
        rows += sum(len(next(batches)["index"]) for _ in range(turn))
    return rows / (time.perf_counter() - start)


def best(root, side, window, batch_size, duration):
    """The highest rate over several numbers of workers, and that number."""
    fps = json.loads(Path(root, "meta/info.json").read_bytes())["fps"]
    dataset = LeRobotDataset(
        "local/benchmark",
        root=root,
        image_transforms=Resize((side, side)),
        delta_timestamps={"action": [step / fps for step in range(window)]},
        video_backend="torchcodec",
        return_uint8=True,
    )
    cores = len(os.sched_getaffinity(0))
    # No workers goes last, because decoders that were opened before a fork fail after it.
    counts = (cores, 2 * cores, 0)
    return max((rate(dataset, workers, batch_size, duration), workers) for workers in counts)


if __name__ == "__main__":
    torch.manual_seed(0)
    print("RESULT", json.dumps([best(**job) for job in json.loads(sys.argv[1])]))
