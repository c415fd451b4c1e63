"""The multi-view targets: set-up, the first batch and the warm rate. Run as `python -m benchmarks.multiview`.

The data is generated. To keep it small, the images of a set are hard links to one file, and the many ScanNet scans
link to the folders of one.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from benchmarks.measure import forever, rows_per_second, seconds, table
from datamodules import MultiViewDataModule
from datamodules.multiview import pinhole

SIZE = (480, 640)
K = pinhole(580, 580, 319.5, 239.5)
FRAMES_A_SCENE = 500
SCANNET_FRAMES = 1600  # ScanNet has 2.5 million frames in 1,513 scans


def _poses(count: int, scene: int) -> np.ndarray:
    poses = np.tile(np.eye(4), (count, 1, 1))
    poses[:, 0, 3], poses[:, 1, 3] = np.arange(count) / 30, scene
    return poses


def _write_pictures(folder: Path) -> None:
    rng = np.random.default_rng(0)
    cv2.imwrite(str(folder / "colour.jpg"), cv2.resize(rng.integers(256, size=(60, 80, 3), dtype=np.uint8), SIZE[::-1]))
    depth = cv2.resize(rng.integers(500, 6000, (15, 20), np.uint16), SIZE[::-1])
    cv2.imwrite(str(folder / "depth.png"), depth)
    np.savez(folder / "depth.npz", depth=depth)


def _link(source: Path, folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).hardlink_to(source)


def write_transforms(folder: Path, pictures: Path, count: int, scene: int) -> None:
    _link(pictures / "colour.jpg", folder / "images", [f"{n}.jpg" for n in range(count)])
    _link(pictures / "depth.png", folder / "depths", [f"{n}.png" for n in range(count)])
    frames = [
        {"file_path": f"images/{n}.jpg", "depth_file_path": f"depths/{n}.png", "transform_matrix": pose.tolist()}
        for n, pose in enumerate(_poses(count, scene))
    ]
    (folder / "transforms.json").write_text(json.dumps({"fl_x": 580, "h": SIZE[0], "w": SIZE[1], "frames": frames}))


def write_unified(folder: Path, pictures: Path, count: int, scene: int) -> None:
    _link(pictures / "colour.jpg", folder / "rgb/front", [f"{n:010}.jpg" for n in range(count)])
    _link(pictures / "depth.npz", folder / "depth/front", [f"{n:010}.npz" for n in range(count)])
    (folder / "lowdim/front").mkdir(parents=True)
    for n, pose in enumerate(_poses(count, scene)):
        np.savez(folder / f"lowdim/front/{n:010}.npz", camera="front", timestep=n, intrinsics=K, extrinsics=pose)
    (folder / "metadata.json").write_text(json.dumps({"cameras": ["front"], "num_frames": count}))


def write_scannet(folder: Path, pictures: Path, count: int, scene: int) -> None:
    _link(pictures / "colour.jpg", folder / "color", [f"{n}.jpg" for n in range(count)])
    _link(pictures / "depth.png", folder / "depth", [f"{n}.png" for n in range(count)])
    for part in ("pose", "intrinsic"):
        (folder / part).mkdir()
    for n, pose in enumerate(_poses(count, scene)):
        (folder / f"pose/{n}.txt").write_text("\n".join(" ".join(f"{x:f}" for x in row) for row in pose.tolist()))
    for sensor in ("color", "depth"):
        np.savetxt(folder / f"intrinsic/intrinsic_{sensor}.txt", K)


def first_batch(root: Path, write: Callable[[Path, Path, int, int], None], frames: int) -> float:
    """Seconds from nothing, with an empty cache, to the first training batch."""
    folder = root / write.__name__
    folder.mkdir()
    _write_pictures(folder)
    for scene in range(max(1, frames // FRAMES_A_SCENE)):
        write(folder / f"data/scene{scene:04}_00", folder, min(frames, FRAMES_A_SCENE), scene)
    data = MultiViewDataModule(folder / "data", fractions=(1, 0, 0), cache_dir=folder / "cache")
    return seconds(lambda: next(iter(data.train_dataloader())))


def two_setups(folder: Path, cache: Path, **options: object) -> list[float]:
    return [seconds(MultiViewDataModule(folder, cache_dir=cache, **options).setup) for _ in range(2)]


def write_scans(root: Path, scenes: int, frames: int) -> Path:
    """Scans that share their files. They count as copies, which changes the split and not the work."""
    write_scannet(root / "scan", root, frames, 0)
    for scene in range(scenes):
        (folder := root / f"scans/scene{scene:04}_00").mkdir(parents=True)
        for part in ("color", "depth", "pose", "intrinsic"):
            (folder / part).symlink_to(root / "scan" / part)
    return root / "scans"


def warm_against_memory(root: Path, frames: int, duration: float) -> float:
    """The warm rate, as a share of that of bare NumPy conversions of as many bytes into memory that is reused."""
    rng = np.random.default_rng(0)
    write_transforms(root / "warm", root, frames, 0)
    data = MultiViewDataModule(root / "warm", fractions=(1, 0, 0), cache_dir=root / "cache", num_workers=0)
    data.source.fill_cache()
    colour, depth = np.ones((frames, 3, *SIZE), np.uint8), np.ones((frames, 1, *SIZE), np.uint16)
    outputs = [[np.ones((26, channels, *SIZE), np.float32) for channels in (3, 1)] for _ in range(2)]

    def bare() -> dict[str, range]:
        outputs.reverse()  # a loop holds one batch while the next is made
        for clip, start in enumerate(rng.integers(frames - 12, size=2)):
            for stored, out in zip((colour, depth), outputs[0], strict=True):
                out[13 * clip : 13 * clip + 13] = stored[start : start + 13]
        return {"index": range(2)}

    return rows_per_second(forever(data.train_dataloader()), duration) / rows_per_second(iter(bare, None), duration)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path", nargs="?", type=Path, help="scenes of your own to set up twice, in place of generated ones"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="the amount of generated data")
    arguments = parser.parse_args()
    frames, scenes = max(26, round(10_000 * arguments.scale)), max(1, round(1000 * arguments.scale))
    with tempfile.TemporaryDirectory() as name:
        root, rows = Path(name), []
        _write_pictures(root)
        rate = warm_against_memory(root, max(26, round(260 * arguments.scale)), min(1.5, 10 * arguments.scale))
        rows.append(["Warm clips of 480 x 640 on one thread, against a bare conversion", f"{rate:.2f}x", ""])
        for title, write in (
            ("transforms.json", write_transforms),
            ("ScanNet", write_scannet),
            ("unified", write_unified),
        ):
            taken = first_batch(root, write, frames)
            rows.append([f"To the first batch, cold, {frames:,} frames, {title}", f"{taken:.2f} s", "under 2 s"])
        folder = arguments.path or write_scans(root, scenes, SCANNET_FRAMES)
        first, second = two_setups(folder, root / "cache", fractions=(1, 0, 0), image_size=SIZE, cameras=[0])
        title = arguments.path or f"{scenes:,} ScanNet scans of {SCANNET_FRAMES:,} frames"
        rows.append([f"First set-up, {title}", f"{first:.1f} s", ""])
        rows.append(["Second set-up of those", f"{second:.2f} s, {first / second:.0f}x faster", "under 5 s"])
    print(table(["", "Measured", "Target"], rows))


if __name__ == "__main__":
    main()
