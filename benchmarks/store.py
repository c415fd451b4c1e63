"""The storage that peers are given: every training row already tokenized and windowed, in mapped arrays."""

import json
import mmap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from torch.utils.data import default_collate

from datamodules import Context, Drop7DataModule
from transforms import IMAGENET_MEAN, IMAGENET_STD, Camera

Columns = dict[str, Any]
MASKS = {"input_ids": "attention_mask", "posts": "post_mask", "regions": "image_mask"}
DEPTH_UNIT = 0.001


def is_picture(key: str) -> bool:
    return key in ("rgb", "depth") or key.startswith("observation.images.")


def is_ragged(key: str) -> bool:
    return key in MASKS or key.endswith(":png")


def _as_stored(key: str, pictures: np.ndarray, standardised: bool) -> np.ndarray:
    """Finished pictures as the integers that they were made from."""
    if key == "depth":
        return np.rint(pictures / DEPTH_UNIT).astype(np.uint16)
    if standardised:
        pictures = pictures * np.array(IMAGENET_STD)[:, None, None] + np.array(IMAGENET_MEAN)[:, None, None]
    return np.rint(255 * pictures).astype(np.uint8)


def _columns(module: Any, places: range, png: bool, texts: dict[str, int]) -> Columns:
    """Some training rows as plain arrays, with a list of unpadded rows for what is ragged.

    They are made from our own finished batch, so the peers have everything but the bulk conversion done for them.
    Text becomes its number in `texts`.
    """
    if isinstance(module, Drop7DataModule):
        rows = module.indices("train")[places.start : places.stop]
        return {"index": rows, **module.source.read(rows, Context("val", 0, 0, rows))}
    batch, columns = default_collate(module.dataset("train").__getitems__(list(places))), {}
    for key, value in batch.items():
        if isinstance(value, Camera):
            columns |= {f"{key}.K": value[...].K.numpy(), f"{key}.Tcw": value[...].Tcw.numpy()}
        elif isinstance(value, list):
            columns[f"{key}:text"] = np.array([texts.setdefault(text, len(texts)) for text in value])
        elif not is_picture(key):
            columns[key] = value.numpy()
        else:
            stored = _as_stored(key, value.numpy(), standardised="world_to_camera" in batch)
            if png:  # the frames of a row make one tall image
                tall = np.moveaxis(stored, -3, -1).reshape(len(stored), -1, stored.shape[-1], stored.shape[-3])
                columns[f"{key}:png"] = [cv2.imencode(".png", image)[1].ravel() for image in tall]
                columns[f"{key}:shape"] = np.array([stored.shape[1:]] * len(stored))
            else:
                columns[key] = stored
    for key in MASKS.keys() & columns.keys():
        columns[key] = [row[mask > 0] for row, mask in zip(columns[key], columns.pop(MASKS[key]), strict=True)]
    return columns


class Store:
    """`store[rows]` gathers a batch of columns: one fancy index an array, or a list of views where rows are large."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.forms = folder, json.loads((folder / "forms.json").read_text())
        self.arrays = {
            key: np.asarray(np.memmap(folder / f"{key}.bin", dtype, "r")).reshape(-1, *shape)
            for key, (dtype, shape) in self.forms.items()
        }
        self.offsets = {key: np.load(folder / f"{key}.npy") for key in self.forms if is_ragged(key)}
        self.texts = json.loads((folder / "texts.json").read_text())

    @classmethod
    def write(cls, folder: Path, module: Any, png: bool, most_rows: int | None = None) -> "Store":
        """Frames are kept as PNG, as they come, or else decoded."""
        folder.mkdir(exist_ok=True)
        places, forms, texts = range(len(module.indices("train")))[:most_rows], {}, {}
        lengths: defaultdict[str, list[int]] = defaultdict(lambda: [0])
        step = max(module.batch_size, len(places) // 256)
        for start in places[::step]:
            for key, value in _columns(module, places[start : start + step], png, texts).items():
                if is_ragged(key):
                    lengths[key] += map(len, value)
                    value = np.concatenate(value)
                if forms.setdefault(key, form := (value.dtype.str, value.shape[1:])) != form:
                    raise ValueError(f"The rows of {key} differ in shape, so the store cannot hold them.")
                with (folder / f"{key}.bin").open("ab" if start else "wb") as out:
                    value.tofile(out)
        for key, counts in lengths.items():
            np.save(folder / f"{key}.npy", np.cumsum(counts))
        (folder / "texts.json").write_text(json.dumps(list(texts)))
        (folder / "forms.json").write_text(json.dumps(forms))
        return cls(folder)

    def touch(self, worker: int = 0) -> None:
        """Reads a byte of every page, as an earlier epoch would have. Each new process has to do so for itself."""
        for array in self.arrays.values():
            array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max(initial=0)

    def __len__(self) -> int:
        return len(self.arrays["index"])

    def __getitem__(self, rows: np.ndarray) -> Columns:
        columns: Columns = {}
        for key, array in self.arrays.items():
            if key in self.offsets:
                edges = zip(self.offsets[key][rows].tolist(), self.offsets[key][rows + 1].tolist(), strict=True)
                columns[key] = [array[start:end] for start, end in edges]
            else:
                columns[key] = [array[row] for row in rows] if array[0].nbytes > 1 << 16 else array.take(rows, 0)
        return columns

    def as_bytes(self, row: int) -> dict[str, bytes]:
        """One row for the peers that have a storage format of their own."""
        return {key: value[0].tobytes() for key, value in self[np.array([row])].items()}

    def from_bytes(self, columns: dict[str, list[Any]]) -> Columns:
        """The inverse of `as_bytes`, for a batch."""
        result: Columns = {}
        for key, (dtype, shape) in self.forms.items():
            if key in self.offsets or len(columns[key][0]) > 1 << 16:
                form = (-1, *shape) if key in self.offsets else shape
                result[key] = [np.frombuffer(value, dtype).reshape(form) for value in columns[key]]
            else:
                result[key] = np.frombuffer(bytearray().join(columns[key]), dtype).reshape(-1, *shape)
        return result

    def plan(self, batch_size: int) -> Iterator[np.ndarray]:
        """Shuffled batches of row numbers, epoch after epoch."""
        rng = np.random.default_rng(0)
        while True:
            order = rng.permutation(len(self))
            yield from (order[start : start + batch_size] for start in range(0, len(order), batch_size))
