"""One split of the DRIVE-UGC release, validated without reading a feature."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from datamodules.core.errors import DataError, Problems, reading
from datamodules.core.storage.mapped import Mapped, load_npy, load_npz, map_npy

POST_WIDTH, REGIONS, REGION_WIDTH = 1024, 81, 1152
MAX_CLASSES = 1 << 20
SCAN_ROWS = 1 << 12


@dataclass
class ReleaseSplit:
    """Event `i` has posts `post_offsets[i]:post_offsets[i + 1]`, and images likewise."""

    name: str
    ids: np.ndarray
    groups: np.ndarray
    labels: np.ndarray
    posts: Mapped
    post_offsets: np.ndarray
    regions: Mapped
    image_offsets: np.ndarray

    def scan(self, problems: Problems) -> None:
        """Looks for non-finite features, and names the first event with one in each file."""
        for features, offsets in ((self.posts, self.post_offsets), (self.regions, self.image_offsets * REGIONS)):
            for start in range(0, offsets[-1], SCAN_ROWS):
                chunk = features.array[start : start + SCAN_ROWS]
                if chunk.dtype == np.float16:  # an exponent of all ones; NumPy's own test is slow on halves
                    finite = (chunk.view(np.uint16) & 0x7FFF).max(1) < 0x7C00
                else:
                    finite = np.isfinite(chunk).all(1)
                if not finite.all():
                    row = start + finite.argmin()
                    event = np.searchsorted(offsets, row, "right") - 1
                    problems.add(f"{features.file}: row {row:,}, of event {str(self.ids[event])!r}, is not finite.")
                    break


def _whole_numbers(where: str, array: np.ndarray) -> np.ndarray:
    is_whole = array.dtype.kind in "iub" or (
        array.dtype.kind == "f" and (np.isfinite(array) & (array.round() == array)).all()
    )
    if array.ndim != 1 or not is_whole:
        raise DataError(f"{where}: must be a list of whole numbers, not {array.dtype} of shape {array.shape}.")
    return array.astype(np.int64)


def _events(file: Path) -> list[np.ndarray]:
    """Ids, groups, labels and paired flags."""
    names = ("ids", "groups", "y", "paired")
    arrays = load_npz(file, *names)
    if len({array.shape for array in arrays}) > 1 or arrays[0].ndim != 1:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in zip(names, arrays, strict=True))
        raise DataError(f"{file}: needs one entry an event in each array, but the lengths disagree: {shapes}.")
    with reading(file, "ids and groups"):
        ids, groups = (np.char.decode(x, "utf-8") if x.dtype.kind == "S" else x.astype(str) for x in arrays[:2])
    labels, paired = (_whole_numbers(f"{file}: {name}", x) for name, x in zip(names[2:], arrays[2:], strict=True))
    with Problems() as problems:
        if (bad := (labels < 0) | (labels >= MAX_CLASSES)).any():
            problems.add(
                f"{file}: event {bad.argmax():,} has label {labels[bad.argmax()]}. A label cannot be negative, "
                f"and must be below {MAX_CLASSES:,}."
            )
        distinct, counts = np.unique(ids, return_counts=True)
        if (counts > 1).any():
            problems.add(
                f"{file}: {(counts > 1).sum():,} event id(s) are repeated, such as {str(distinct[counts.argmax()])!r}."
            )
    return [ids, groups, labels, paired]


def _features(file: Path, width: int, sizes: tuple[int, ...]) -> Mapped:
    features = map_npy(file)
    array = features.array
    if array.shape[1:] != (width,) or array.dtype.kind != "f" or array.itemsize not in sizes:
        types = " or ".join(f"float{8 * size}" for size in sizes)
        raise DataError(
            f"{file}: has shape {array.shape} and type {array.dtype}, where (N, {width}) {types} is needed."
        )
    return features


def _offsets(file: Path, count: int | None, features: Mapped) -> np.ndarray:
    offsets, total = _whole_numbers(str(file), load_npy(file)), len(features.array)
    if not len(offsets):
        raise DataError(f"{file}: is empty, and needs at least the offset 0.")
    if count is not None and len(offsets) != count + 1:
        raise DataError(f"{file}: has {len(offsets):,} offsets, and needs one more than there are events ({count:,}).")
    if offsets[0] != 0 or offsets[-1] != total:
        raise DataError(
            f"{file}: runs from {offsets[0]:,} to {offsets[-1]:,}, but {features.file.name} has rows 0 to {total:,}."
        )
    if (back := np.diff(offsets) < 0).any():
        raise DataError(f"{file}: goes backwards after entry {back.argmax():,}.")
    return offsets


def _image_offsets(folder: Path, events: Path, paired: np.ndarray, regions: Mapped) -> np.ndarray:
    by_event, by_image = folder / "region_event_offsets.npy", folder / "region_image_offsets.npy"
    offsets, sizes = _offsets(by_event, len(paired), regions), np.diff(_offsets(by_image, None, regions))
    if (bad := sizes != REGIONS).any():
        raise DataError(f"{by_image}: image {bad.argmax():,} has {sizes[bad.argmax()]} regions, not {REGIONS}.")
    if (bad := offsets % REGIONS != 0).any():
        raise DataError(f"{by_event}: event {bad.argmax():,} starts in the middle of an image.")
    if (bad := paired != (np.diff(offsets) > 0)).any():
        raise DataError(f"{events}: the paired flag of event {bad.argmax():,} disagrees with {by_event}.")
    return offsets // REGIONS


def read_split(root: Path, name: str) -> ReleaseSplit:
    folder, events = root / "features" / name, root / "splits" / name / "events.npz"
    ids, groups, labels, paired = _events(events)
    with Problems() as problems:
        with problems.collect():
            posts = _features(folder / "text.npy", POST_WIDTH, (2, 4, 8))
            post_offsets = _offsets(folder / "text_event_offsets.npy", len(ids), posts)
        regions = _features(folder / "regions.npy", REGION_WIDTH, (2,))
        image_offsets = _image_offsets(folder, events, paired, regions)
    return ReleaseSplit(name, ids, groups, labels, posts, post_offsets, regions, image_offsets)
