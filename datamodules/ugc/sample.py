"""Generated features in the layout of the release. The label needs both modalities.

Each event has one number hidden in one of its posts and another in a patch of each of its images. The
label is whether their sum is positive, so text alone can be right about three times in four.
"""

from pathlib import Path

import numpy as np

from datamodules.core.source import offsets_of
from datamodules.ugc.release import POST_WIDTH, REGION_WIDTH, REGIONS

EVENTS = {"A_train": 480, "B_train": 160, "A_val": 120, "A_test": 160}
NOISE, PATCH = 0.25, 9


def write_split(root: Path, name: str, count: int, rng: np.random.Generator) -> None:
    posts = np.minimum(rng.geometric(0.3, count), 12)
    images = np.where(np.arange(count) % 4 == 3, 0, np.minimum(rng.geometric(0.75, count), 4))
    said, shown = rng.standard_normal((2, count))
    post_offsets, image_offsets = offsets_of(posts), offsets_of(images)
    text = NOISE * rng.standard_normal((post_offsets[-1], POST_WIDTH), np.float32)
    telling = post_offsets[:-1] + rng.integers(posts)
    text[telling, :64] += 1
    text[telling, 64:192] += said[:, None]
    backgrounds = (NOISE * rng.standard_normal((2003, REGION_WIDTH))).astype(np.float16)
    regions = backgrounds[rng.integers(len(backgrounds), size=(image_offsets[-1], REGIONS))]
    patch = (np.arange(len(regions))[:, None], rng.integers(REGIONS - PATCH, size=(len(regions), 1)) + np.arange(PATCH))
    regions[*patch, :64] += 1
    regions[*patch, 64:192] += np.repeat(shown, images)[:, None, None]
    arrays = {
        "text": text,
        "text_event_offsets": post_offsets,
        "regions": regions.reshape(-1, REGION_WIDTH),
        "region_event_offsets": image_offsets * REGIONS,
        "region_image_offsets": np.arange(len(regions) + 1) * REGIONS,
    }
    for part in ("features", "splits"):
        (root / part / name).mkdir(parents=True)
    for file, array in arrays.items():
        np.save(root / "features" / name / f"{file}.npy", array)
    np.savez(
        root / "splits" / name / "events.npz",
        ids=[f"{name}-event-{event}" for event in range(count)],
        groups=[f"{name}-group-{event // 2}" for event in range(count)],
        y=(said + shown * (images > 0) > 0).astype(np.int64),
        paired=images > 0,
    )


def write(folder: Path, scale: float, seed: int) -> None:
    rng = np.random.default_rng(seed)
    for name, count in EVENTS.items():
        write_split(folder, name, max(4, round(count * scale)), rng)
