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
    """20 demos, about 950 frames of 448 x 448."""
    grain = _grain()
    for file in write_sample("libero", folder, scale / 2).rglob("*.png"):
        _enlarge(file, (448, 448), grain)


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
    batch_size: int
    options: dict[str, Any] = field(default_factory=dict)

    def folder(self, root: Path, scale: float) -> Path:
        """The data, written if this is its first use."""
        folder = root / f"{self.source}-x{scale:g}"
        if not folder.exists():
            shutil.rmtree(draft := root / "draft", ignore_errors=True)
            self.write(draft, scale)
            draft.rename(folder)
        return folder

    def module(self, folder: Path, **options: Any) -> Any:
        arguments = {"batch_size": self.batch_size, "cache_dir": folder.parent / "cache", **self.options, **options}
        return getattr(datamodules, SOURCES[self.source])(folder, **arguments)


WORKLOADS = {
    "drop7": Workload("drop7", write_drop7, 1024),
    "decisions": Workload("decisions", write_decisions, 32, {"tokenizer": ENCODER}),
    "libero": Workload("libero", write_libero, 32),
    "multiview": Workload("multiview", write_multiview, 2, {"frame_stride": 2, "clip_depth": 5.0}),
    "ugc": Workload("ugc", write_ugc, 32),
    "ugc-packed": Workload("ugc", write_ugc, 32, {"packed": True}),
}
