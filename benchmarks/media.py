"""Frames: the time to the first batch, the cost of filling the cache, and decoding against peers and the bare decoder.

Every way reads the same generated files of 480 x 640 and yields clips of float32 RGB in 0..1. Ours also yields their
cameras and depth. The peers decode with OpenCV, at a reduced scale where JPEG allows it, under a DataLoader and under
SPDL if that is installed, with one worker a core. Our training clips overlap, so the epoch that fills the cache also
finds some of its frames there.
"""

import argparse
import json
import logging
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import av
import cv2
import numpy as np
import torch

from benchmarks import robot_data
from benchmarks.measure import private_megabytes, short, table
from benchmarks.peers import stock_loader
from datamodules import MultiViewDataModule, RobotDataModule
from datamodules.core.threads import cores

NATIVE, QUARTER = (480, 640), (120, 160)
CLIP, BATCH, SCENE = 5, 4, 40
"""Frames a clip, clips a batch, and frames a scene."""


def generated_frames(seed: int, count: int) -> Iterator[np.ndarray]:
    """A pan over a scene with detail at two scales and a sensor's noise, as costly to decode as a photograph."""
    rng, width = np.random.default_rng(seed), NATIVE[1] + 2 * count
    coarse, fine = (rng.integers(top, size=(n, n, 3), dtype=np.uint8) for top, n in ((200, 12), (40, 90)))
    scene = cv2.resize(coarse, (width, NATIVE[0])) + cv2.resize(fine, (width, NATIVE[0]))
    noise = rng.integers(5, size=(NATIVE[0] + count, NATIVE[1], 3), dtype=np.uint8)
    for frame in range(count):
        yield scene[:, 2 * frame : 2 * frame + NATIVE[1]] + noise[frame : frame + NATIVE[0]]


def _poses(scene: int, count: int) -> np.ndarray:
    poses = np.tile(np.eye(4), (count, 1, 1))
    poses[:, 0, 3], poses[:, 1, 3] = np.arange(count), scene
    return poses


def write_captures(folder: Path, suffix: str, scenes: int) -> Path:
    """Captures as nerfstudio writes them. All are links to the images of the first, so they take no time to write."""
    for scene in range(scenes):
        (capture := folder / str(scene)).mkdir(parents=True)
        names = [f"{frame}{suffix}" for frame in range(SCENE)]
        if scene == 0:
            for name, picture in zip(names, generated_frames(0, SCENE), strict=True):
                cv2.imwrite(str(capture / name), picture)
        else:
            for name in names:
                (capture / name).hardlink_to(folder / "0" / name)
        poses = _poses(scene, SCENE).tolist()
        frames = [{"file_path": name, "transform_matrix": pose} for name, pose in zip(names, poses, strict=True)]
        camera = {"fl_x": 500, "fl_y": 500, "cx": 320, "cy": 240, "w": NATIVE[1], "h": NATIVE[0]}
        (capture / "transforms.json").write_text(json.dumps(camera | {"frames": frames}))
    return folder


def write_episodes(folder: Path, scenes: int) -> Path:
    """Unified episodes, whose video is H.264 with every frame a keyframe, as that format has it."""
    folder.mkdir()
    with av.open(str(video := folder / ".first.mp4"), "w") as container:
        stream = container.add_stream("libx264", 30, options={"g": "1", "preset": "veryfast"})
        stream.codec_context.height, stream.codec_context.width = NATIVE
        for picture in generated_frames(0, SCENE):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())
    K = np.tile([[500, 0, 319.5], [0, 500, 239.5], [0, 0, 1]], (SCENE, 1, 1))
    for scene in range(scenes):
        for part in ("rgb", "lowdim"):
            (folder / str(scene) / part).mkdir(parents=True)
        (folder / f"{scene}/rgb/front.mp4").hardlink_to(video)
        np.savez(folder / f"{scene}/lowdim/front.npz", intrinsics=K, extrinsics=_poses(scene, SCENE))
        metadata = {"cameras": ["front"], "num_frames": SCENE, "rgb": {"extension": "mp4"}}
        (folder / f"{scene}/metadata.json").write_text(json.dumps(metadata))
    return folder


def our_loader(folder: Path, size: tuple[int, int], cache_frames: bool) -> Any:
    """With an empty cache."""
    shutil.rmtree(cache := folder.parent / "cache", ignore_errors=True)
    options = {"image_size": size, "cache_frames": cache_frames, "cache_dir": cache, "batch_size": BATCH}
    return MultiViewDataModule(folder, CLIP, fractions=(1, 0, 0), **options).train_dataloader()


def frames_a_second(batches: Iterable[dict[str, Any]]) -> float:
    """From the first batch to the last, which leaves out the start of a peer's workers."""
    batches = iter(batches)
    next(batches)
    start, frames = time.perf_counter(), 0
    for batch in batches:
        frames += CLIP * len(batch["rgb"])
        end = time.perf_counter()
    return frames / (end - start)


@dataclass
class PeerBatches:
    """A map-style dataset whose index is a whole batch's files."""

    size: tuple[int, int]

    def __getitem__(self, files: list[str]) -> dict[str, torch.Tensor]:
        reduced = self.size == QUARTER and files[0].endswith(".jpg")
        planes = np.empty((len(files), 3, *self.size), np.uint8)
        for file, (red, green, blue) in zip(files, planes, strict=True):
            image = cv2.imread(file, cv2.IMREAD_REDUCED_COLOR_4 if reduced else cv2.IMREAD_COLOR)
            if image.shape[:2] != self.size:
                image = cv2.resize(image, self.size[::-1], interpolation=cv2.INTER_AREA)
            cv2.split(image, [blue, green, red])
        return {"rgb": torch.from_numpy(planes).float().div_(255).view(-1, CLIP, 1, 3, *self.size)}


def _spdl(batches: PeerBatches, plan: list[list[str]], workers: int) -> Iterator[dict[str, Any]]:
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(plan).pipe(batches.__getitem__, concurrency=workers)
    pipeline = builder.add_sink(2).build(num_threads=workers)
    with pipeline.auto_stop():
        yield from pipeline


def peer_rates(folder: Path, suffix: str, size: tuple[int, int]) -> dict[str, float]:
    files = [str(file) for file in sorted(folder.glob(f"*/*{suffix}"))]
    plan = [files[start : start + CLIP * BATCH] for start in range(0, len(files), CLIP * BATCH)]
    ways: dict[str, Callable[..., Any]] = {"DataLoader": stock_loader} | ({"SPDL": _spdl} if find_spec("spdl") else {})
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return {name: frames_a_second(way(PeerBatches(size), plan, cores())) for name, way in ways.items()}
    finally:
        torch.set_num_threads(threads)


def bare_decoder_rate(folder: Path) -> dict[str, float]:
    """PyAV on every core, playing each file from start to end into RGB, and doing nothing else."""

    def play(file: Path) -> int:
        with av.open(str(file)) as container:
            container.streams.video[0].codec_context.thread_count = 1
            convert = partial(av.video.reformatter.VideoReformatter().reformat, format="rgb24", threads=1)
            return sum(1 for _ in map(convert, container.decode(video=0)))

    files = list(folder.glob("*/**/*.mp4"))
    files *= cores() if len(files) < cores() else 1  # so that every core has one
    with ThreadPoolExecutor(cores()) as pool:
        start = time.perf_counter()
        return {"bare decoder": sum(pool.map(play, files)) / (time.perf_counter() - start)}


def compare(
    name: str, folder: Path, size: tuple[int, int], others: Callable[[], dict[str, float]], rounds: int
) -> list:
    rates: dict[str, list[float]] = {}
    for _ in range(rounds):
        found = others() | {"uncached": frames_a_second(our_loader(folder, size, False))}
        cached = our_loader(folder, size, True)
        found["filling"] = frames_a_second(cached)
        frames_a_second(cached)  # which checks each frame once
        found["warm"] = frames_a_second(cached)
        for way, rate in found.items():
            rates.setdefault(way, []).append(rate)
    middle = {way: median(values) for way, values in rates.items()}
    uncached, filling, warm = (middle.pop(way) for way in ("uncached", "filling", "warm"))
    best = max(middle, key=middle.__getitem__)
    ratios = f"{uncached / middle[best]:.2f}x", f"{filling / uncached:.0%}", f"{warm / uncached:.1f}x"
    return [name, f"{size[0]} x {size[1]}", short(uncached), f"{best}, {short(middle[best])}", *ratios]


def in_order(folder: Path, scale: float, rounds: int) -> str:
    """Robot episodes whose keyframes are far apart, as validation reads them."""
    length = max(40, round(420 * scale))
    root = robot_data.write_episodes(folder, 12, length, [robot_data.clip(length, (256, 256), robot_data.LONG_GOP)])
    module = RobotDataModule(root, cache_frames=False, cache_dir=folder.parent / "cache", fractions=(1, 0, 0))
    module.setup()
    shares = []
    for _ in range(rounds):
        start = time.perf_counter()
        rate = sum(len(batch["index"]) for batch in module.predict_dataloader()) / (time.perf_counter() - start)
        shares.append(rate / bare_decoder_rate(root)["bare decoder"])
    return f"Long GOPs, read in order and uncached: {median(shares):.0%} of the bare decoder's rate."


def start_up(folder: Path, frames: int) -> list:
    """Also reads on for a while, to show the memory in use."""
    start = time.perf_counter()
    with closing(iter(our_loader(folder, NATIVE, True))) as batches:
        next(batches)
        first = time.perf_counter() - start
        for _ in islice(batches, 20):
            pass
        return [f"{frames:,}", f"{first:.2f} s", f"{private_megabytes():,.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.media", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="the amount of data")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("datamodules").setLevel(logging.ERROR)
    cv2.setNumThreads(1)
    scenes, rows, starts = max(2, round(10 * arguments.scale)), [], []
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for count in (max(2, round(n * arguments.scale)) for n in (25, 250)):
            starts.append(start_up(write_captures(Path(tempfile.mkdtemp(dir=root)), ".png", count), count * SCENE))
        for name, suffix in (("PNG", ".png"), ("JPEG", ".jpg")):
            folder = write_captures(root / name, suffix, scenes * (2 if name == "JPEG" else 1))
            for size in (NATIVE, QUARTER):
                rows.append(compare(name, folder, size, partial(peer_rates, folder, suffix, size), arguments.rounds))
        folder = write_episodes(root / "video", 2 * scenes)
        rows.append(compare("H.264", folder, NATIVE, partial(bare_decoder_rate, folder), arguments.rounds))
        long_gops = in_order(root / "robot", arguments.scale, arguments.rounds)
    header = ["files", "size", "uncached, frames/s", "fastest other", "uncached / other", "filling / uncached"]
    print(table([*header, "warm / uncached"], rows), end="\n\n")
    print(long_gops, end="\n\n")
    print(table(["PNG frames", "set-up to first batch, cold cache", "private memory"], starts))


if __name__ == "__main__":
    main()
