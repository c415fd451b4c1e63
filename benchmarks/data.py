"""Generated data of a realistic size for each source, and the DataModule that reads it."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import datamodules
from datamodules import write_sample
from datamodules.core.samples import SOURCES

ENCODER = "google/bert_uncased_L-2_H-128_A-2"


def write_drop7(folder: Path, scale: float) -> None:
    """The same 100 games over and over, under new seeds: 5 M records."""
    from datamodules.drop7.planes import RECORD

    file = write_sample("drop7", folder, 0.25) / "games.states"
    games = np.fromfile(file, RECORD)
    with file.open("ab") as out:
        for _ in range(int(5e6 * scale) // len(games)):
            games["gameSeed"] += 100
            games.tofile(out)


def write_decisions(folder: Path, scale: float) -> None:
    """20,000 rows of eight options, whose states are a long-tailed number of tickets."""
    file, rng = write_sample("decisions", folder) / "tickets.jsonl", np.random.default_rng(0)
    states = [json.loads(line)["state"] for line in file.read_text().splitlines()]
    options = [f"send it to desk {number}" for number in range(8)]
    with file.open("w") as out:
        for row in range(int(20_000 * scale)):
            tickets = rng.integers(len(states), size=min(14, 1 + int(rng.lognormal(0.5, 0.9))))
            state = f"Case {row}. " + " ".join(states[ticket] for ticket in tickets)
            print(
                json.dumps({"state": state, "question": "Who answers?", "options": options, "target": row % 8}),
                file=out,
            )


def _enlarge(file: Path, size: tuple[int, int], grain: np.ndarray) -> None:
    """With grain, so that the image costs about as much to decode as a rendered or a real one."""
    cv2.imwrite(str(file), cv2.add(cv2.resize(cv2.imread(str(file)), size[::-1]), grain[: size[0], : size[1]]))


def _grain() -> np.ndarray:
    return np.random.default_rng(0).integers(6, size=(480, 640, 3), dtype=np.uint8)


def write_libero(folder: Path, scale: float) -> None:
    """40 demos, about 1,900 frames of 448 x 448."""
    grain = _grain()
    for file in write_sample("libero", folder, scale).rglob("*.png"):
        _enlarge(file, (448, 448), grain)


def write_robot(folder: Path, scale: float) -> None:
    """40 episodes of 100 frames, as video from two cameras of 256 x 256."""
    from datamodules.robot.writer import Recording, encode, write_dataset

    rng = np.random.default_rng(0)

    def episode(number: int) -> Recording:
        views = {}
        for camera in ("top", "wrist"):
            scene = cv2.resize(rng.integers(256, size=(16, 24, 3), dtype=np.uint8), (356, 256))
            views[f"observation.images.{camera}"] = encode([scene[:, t : t + 256].copy() for t in range(100)], 20)
        return Recording(f"task {number % 2}", rng.normal(size=(100, 8)), rng.normal(size=(100, 8)), views)

    episodes = [episode(number) for number in range(max(6, round(40 * scale)))]
    write_dataset(folder, episodes, [f"joint{n}" for n in range(8)], 20)


def write_multiview(folder: Path, scale: float) -> None:
    """20 scenes of one camera and 26 frames of 480 x 640, with depth."""
    grain = _grain()
    for scene in write_sample("multiview", folder, scale).iterdir():
        for unused in [*scene.glob("*/middle"), *scene.glob("*/right")]:
            shutil.rmtree(unused)
        for file in scene.rglob("*.png"):
            _enlarge(file, (480, 640), grain)
        for file in scene.glob("depth/*/*.npz"):
            np.savez(file, depth=cv2.resize(np.load(file)["depth"], (640, 480)))


def write_ugc(folder: Path, scale: float) -> None:
    """2,400 training events."""
    write_sample("ugc", folder, 5 * scale)


@dataclass(frozen=True)
class Workload:
    source: str
    write: Callable[[Path, float], None]
    batch_sizes: tuple[int, int, int]
    """Small, usual and large."""
    options: dict[str, Any] = field(default_factory=dict)
    most_peer_rows: int | None = None
    """Where rows overlap, the peers' store holds only so many of them, which can only help the peers."""

    @property
    def batch_size(self) -> int:
        return self.batch_sizes[1]

    def folder(self, root: Path, scale: float) -> Path:
        """The data, written if this is its first use."""
        folder = root / f"{self.source}-x{scale:g}"
        if not folder.exists():
            shutil.rmtree(draft := root / f"{folder.name}-draft", ignore_errors=True)
            self.write(draft, scale)
            draft.rename(folder)
        return folder

    def module(self, folder: Path, **options: Any) -> Any:
        arguments = {"batch_size": self.batch_size, "cache_dir": folder.parent / "cache", **self.options, **options}
        return getattr(datamodules, SOURCES[self.source])(folder, **arguments)


CLIPS = {"frame_stride": 2, "clip_depth": 5.0, "clips_per_scene": 8}
WORKLOADS = {
    "drop7": Workload("drop7", write_drop7, (256, 1024, 4096)),
    "decisions": Workload("decisions", write_decisions, (8, 32, 256), {"tokenizer": ENCODER}),
    "libero": Workload("libero", write_libero, (8, 32, 128)),
    "robot": Workload("robot", write_robot, (8, 32, 128), {"windows": {"action": list(range(16))}}),
    "multiview": Workload("multiview", write_multiview, (1, 2, 4), CLIPS, most_peer_rows=32),
    "ugc": Workload("ugc", write_ugc, (8, 32, 128)),
    "ugc-packed": Workload("ugc", write_ugc, (8, 32, 128), {"packed": True}),
}
