"""`RobotDataModule` against `LeRobotDataset`, and against the bare decoder.

    python -m benchmarks.robot PEER_PYTHON [DATASET]

`PEER_PYTHON` is the Python of an environment with LeRobot and torchcodec. `DATASET` is a small LeRobot v3.0 dataset;
without it, one is generated. Both sides deliver the same batches: 32 rows of float32 pictures at 224 pixels, with 50
actions each. It takes about three minutes on two cores, and 6 GB of temporary disk.
"""

import argparse
import json
import logging
import math
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from benchmarks import robot_data
from benchmarks.measure import forever, rows_per_second, seconds, short, table
from datamodules import RobotDataModule
from datamodules.core.threads import cores

SIDE, WINDOW, BATCH_SIZE = 224, 50, 32
LONG_GOPS = "generated, long GOPs"
BLOCK, LONG_BLOCK = 8, 32


def loader_of(root: Path, cache: Path, **options: Any) -> Any:
    windows = {"action": range(WINDOW)}
    module = RobotDataModule(
        root, windows, image_size=SIDE, batch_size=BATCH_SIZE, fractions=(1, 0, 0), cache_dir=cache, **options
    )
    module.setup()
    return module.train_dataloader()


def epoch_rate(loader: Any, limit: float = math.inf) -> float:
    """Rows a second from the start of an epoch until its end, or until `limit` seconds have passed."""
    rows, start = 0, time.perf_counter()
    for batch in loader:
        rows += len(batch["index"])
        if (elapsed := time.perf_counter() - start) > limit:
            break
    return rows / elapsed


def decoder_limit(root: Path, duration: float) -> float:
    """Rows a second if nothing were done but to decode random frames from packets in memory, and shrink them."""
    videos = sorted(root.glob("videos/*/chunk-000/file-000.mp4"))
    with av.open(videos[0]) as container:
        codec = container.streams.video[0].codec_context
        name, extradata = codec.name, codec.extradata
        packets = [packet for packet in container.demux(video=0) if packet.size]
    starts = np.maximum.accumulate([number * packet.is_keyframe for number, packet in enumerate(packets)])

    def work(seed: int) -> float:
        decoder: Any = av.CodecContext.create(name, "r")
        decoder.extradata, decoder.thread_count = extradata, 1
        rng, reformatter, count, start = np.random.default_rng(seed), VideoReformatter(), 0, time.perf_counter()
        while time.perf_counter() - start < duration:
            wanted = rng.integers(len(packets))
            decoder.flush_buffers()
            for packet in [*packets[starts[wanted] : wanted + 1], None]:
                decoder.skip_frame = "NONREF" if name == "h264" and packet is not packets[wanted] else "DEFAULT"
                for frame in decoder.decode(packet):
                    if frame.pts == packets[wanted].pts:
                        reformatter.reformat(frame, SIDE, SIDE, "gbrp", interpolation="AREA", threads=1)
                        count += 1
        return count / (time.perf_counter() - start)

    with ThreadPoolExecutor(cores()) as pool:
        return sum(pool.map(work, range(cores()))) / len(videos)


def ours(root: Path, block: int, duration: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder)
        cached = loader_of(root, cache)
        next(iter(loader_of(root, cache, cache_frames=False)))  # LeRobot's start is not timed either
        return {
            "Bare decoder, random frames": decoder_limit(root, duration),
            "No cache, full shuffle": epoch_rate(loader_of(root, cache, cache_frames=False), 1.5 * duration),
            f"No cache, `shuffle_block={BLOCK}` ({LONG_BLOCK} on long GOPs)": epoch_rate(
                loader_of(root, cache, cache_frames=False, shuffle_block=block), 3 * duration
            ),
            "First epoch, filling the cache": epoch_rate(cached),
            "Second epoch, which first maps the cache": epoch_rate(cached),
            "Warm": rows_per_second(forever(cached), duration / 2),
            "No cameras": rows_per_second(forever(loader_of(root, cache, cameras=[])), duration / 4),
        }


def peer(python: str, jobs: list[tuple[Path, float]], scratch: Path) -> list[tuple[float, int]]:
    """For each dataset and duration, LeRobot's best rate and the number of workers that gave it."""
    settings = {"side": SIDE, "window": WINDOW, "batch_size": BATCH_SIZE}
    given = json.dumps([{"root": str(root), "duration": duration, **settings} for root, duration in jobs])
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch / "huggingface")}
    # Without -P, the modules beside the script would hide packages of the same names.
    command = [python, "-P", str(Path(__file__).with_name("robot_peer.py")), given]
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    if run.returncode:
        raise RuntimeError(f"LeRobot failed:\n{run.stderr[-3000:]}")
    return json.loads(run.stdout.rpartition("RESULT ")[2])


def datasets(given: Path | None, folder: Path, scale: float) -> dict[str, Path]:
    length, long = math.ceil(297 * scale), math.ceil(420 * scale)
    clips = [robot_data.clip(length, (360, 640), robot_data.AV1, seed) for seed in range(2)]
    long_clip = robot_data.clip(long, (256, 256), robot_data.LONG_GOP)
    small = given or robot_data.write_episodes(folder / "generated, one camera", 6, length, clips[:1])
    return {
        small.name: small,
        LONG_GOPS: robot_data.write_episodes(folder / "long", 5, long, [long_clip]),
        "generated, two cameras": robot_data.write_episodes(folder / "large", 60, length, clips),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer_python")
    parser.add_argument("dataset", nargs="?", type=Path)
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks the data and the durations, for a trial")
    args = parser.parse_args()
    duration = 2 * args.scale
    logging.getLogger("datamodules").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        roots = datasets(args.dataset and args.dataset.absolute(), folder, args.scale)
        jobs = [(root, duration) for root in roots.values()]
        jobs += [
            (robot_data.without_cameras(x, folder / f"blind{n}"), duration / 4) for n, x in enumerate(roots.values())
        ]
        theirs = peer(args.peer_python, jobs, folder)
        columns = []
        for root, seeing, blind in zip(roots.values(), theirs, theirs[len(roots) :], strict=False):
            column = {
                label: f"{short(rate)} ({workers} workers)"
                for label, (rate, workers) in (("LeRobot", seeing), ("LeRobot, no cameras", blind))
            }
            for label, rate in ours(root, LONG_BLOCK if root == roots[LONG_GOPS] else BLOCK, duration).items():
                column[label] = f"{short(rate)} ({rate / (blind if label == 'No cameras' else seeing)[0]:.1f}x)"
            columns.append(column)
        print(
            table(["Rows a second", *roots], [[label, *(x[label] for x in columns)] for label in columns[0]]),
            flush=True,
        )
        many = robot_data.write_many(folder / "many", episodes := math.ceil(10_000 * args.scale))
        first, second = (
            seconds(RobotDataModule(many, normalize="quantile", cache_dir=folder / "cache").setup) for _ in range(2)
        )
        print(f"\nSet-up of {episodes:,} episodes: {first:.1f} s the first time, and {second:.1f} s the second.")


if __name__ == "__main__":
    main()
