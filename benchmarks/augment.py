"""Crop plus jitter on whole batches, against torchvision's v2 transforms applied sample by sample.

    python -m benchmarks.augment PEER_PYTHON

`PEER_PYTHON` is an interpreter that has torchvision and xxhash. Both sides run in it, in one process, so they
share one torch and the same cores. The pictures are generated, and both sides end with the same float32 batch.

Torchvision is timed twice: on the float32 batch that our hooks are given, and at its best, on uint8 with the
channels last in memory. The ratios are of CPU time on one thread, which is the best that a worker for each core
can reach. Its hue goes through HSV, where ours is a rotation, so each case is also timed without hue.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.measure import short, table

ROOT = Path(__file__).resolve().parents[1]
SCALE, RATIO, STRENGTH, HUE = (0.5, 1.0), (3 / 4, 4 / 3), 0.3, 0.05

# The leading dimensions, the size of the pictures, the size of the crop, and the keys that follow it.
CASES = {
    "8 robot frames": ((8,), (256, 256), (224, 224), ()),
    "64 robot frames": ((64,), (256, 256), (224, 224), ()),
    "32 robot frames": ((32,), (480, 640), (224, 224), ()),
    "256 robot frames": ((256,), (96, 96), (84, 84), ()),
    "2 clips of 13 x 2 views, with depth": ((2, 13, 2), (240, 320), (192, 256), ("depth",)),
    "2 clips of 13 x 2 views, with depth and mask": ((2, 13, 2), (240, 320), (192, 256), ("depth", "mask")),
}


def cpu_seconds(action: Callable[[], Any], duration: float) -> float:
    """The median CPU time of a call, after one call to warm up."""
    action()
    times: list[float] = []
    while len(times) < 3 or sum(times) < duration:
        start = time.process_time()
        action()
        times.append(time.process_time() - start)
    return sorted(times)[len(times) // 2]


def with_torchvision(batch: dict[str, Any], size: tuple[int, int], hue: float) -> Callable[[], Any]:
    """One call for each row and camera, on all frames of the clip at once. It has no cameras to update."""
    import torch
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    crop = v2.RandomResizedCrop(size, SCALE, RATIO)
    recolour = v2.Compose([v2.ColorJitter(STRENGTH, STRENGTH, STRENGTH, hue), v2.ToDtype(torch.float32, scale=True)])
    rgb, maps = batch["rgb"], [key for key in batch if key != "rgb"]
    if rgb.dim() == 4:
        samples = [{"rgb": picture} for picture in rgb]
    else:
        samples = [
            {"rgb": tv_tensors.Video(rgb[row, :, view])} | {k: tv_tensors.Mask(batch[k][row, :, view]) for k in maps}
            for row in range(rgb.shape[0])
            for view in range(rgb.shape[2])
        ]
        samples = [x | {"mask": x["mask"].to(torch.uint8)} if "mask" in x else x for x in samples]

    def run() -> Any:
        results = [cropped | {"rgb": recolour(cropped["rgb"])} for cropped in map(crop, samples)]
        return {key: torch.stack([result[key] for result in results]) for key in batch}

    return run


def with_ours(batch: dict[str, Any], size: tuple[int, int], hue: float) -> Callable[[], Any]:
    import numpy as np
    import torch

    from datamodules.core.context import Context
    from transforms import Camera, ColorJitter, Compose, RandomResizedCrop

    hook = Compose([RandomResizedCrop(size, SCALE, RATIO), ColorJitter(STRENGTH, STRENGTH, STRENGTH, hue)])
    rgb, epochs = batch["rgb"], iter(range(sys.maxsize))
    if rgb.dim() == 6:
        K, poses = (torch.eye(side).repeat(*rgb.shape[:3], 1, 1) for side in (3, 4))
        batch = batch | {"cams": Camera(K, poses, rgb.shape[-2:]), "cams_orig": Camera(K, poses, rgb.shape[-2:])}
    return lambda: hook(batch, Context("train", next(epochs), 0, np.arange(len(rgb))))


def measure(duration: float, shrink: int) -> list[list[str]]:
    """The rows of the table. This runs in the peer's interpreter."""
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = []
    for name, (leading, (height, width), size, maps) in CASES.items():
        height, width, size = height // shrink, width // shrink, (size[0] // shrink, size[1] // shrink)
        pixels = torch.randint(256, (*leading, height, width, 3), dtype=torch.uint8).movedim(-1, -3)
        depth = torch.rand(*leading, 1, height, width)
        others = {key: depth if key == "depth" else depth > 0.1 for key in maps}
        floats, frames = (pixels / 255).contiguous(), pixels.shape[:-3].numel()
        for hue in (HUE, 0.0):
            ours = cpu_seconds(with_ours({"rgb": floats} | others, size, hue), duration)
            peers = [cpu_seconds(with_torchvision({"rgb": x} | others, size, hue), duration) for x in (floats, pixels)]
            sizes = f"{height} x {width} to {size[0]} x {size[1]}"
            rows.append([name, sizes, "yes" if hue else "no", short(frames / ours)])
            rows[-1] += [f"{peer / ours:.1f}x" for peer in peers]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", metavar="PEER_PYTHON")
    parser.add_argument("--seconds", type=float, default=0.8, help="CPU time for each measurement")
    parser.add_argument("--shrink", type=int, default=1, help="divide the pictures' sides by this, for a quick run")
    args = parser.parse_args()
    import lazy_loader

    python = str(Path(args.python).absolute()) if Path(args.python).exists() else args.python
    with tempfile.TemporaryDirectory() as lent:  # the one dependency of the hooks that the peer may lack
        shutil.copytree(Path(lazy_loader.__file__).parent, Path(lent, "lazy_loader"))
        call = (
            f"import json, sys; sys.path.append({lent!r}); from benchmarks.augment import measure; "
            f"print(json.dumps(measure({args.seconds}, {args.shrink})))"
        )
        output = subprocess.run([python, "-c", call], cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    header = ["Batch", "Size", "Hue", "Frames a CPU-second", "Against float32", "Against uint8"]
    print(table(header, json.loads(output.splitlines()[-1])))


if __name__ == "__main__":
    main()
