"""The storage that peers are given: every training row already tokenized and windowed, in mapped arrays."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

Columns = dict[str, Any]
MASKS = {"input_ids": "attention_mask", "posts": "post_mask", "regions": "image_mask"}
RAGGED = {*MASKS, "rgb_png", "depth_png"}


def _compact(source: Any, rows: np.ndarray, png: bool) -> Columns:
    """Our collator's output as plain arrays, with a list of unpadded rows for what is ragged."""
    from datamodules import Context
    from transforms import Camera

    columns: Columns = {"index": rows}
    for key, value in source.by_row().read(rows, Context("val", 0, 0, rows)).items():
        if isinstance(value, Camera):
            columns |= {f"{key}.K": value.K.numpy(), f"{key}.Tcw": value.Tcw.numpy()}
        elif isinstance(value, list):
            frames = np.concatenate([block.numpy() for block in value])
            leading = (-1, 1) if len(frames) > len(rows) else ()  # the clips have one camera
            columns[key] = frames.reshape(len(rows), *leading, *frames.shape[1:])
            if png:
                clips = columns.pop(key)
                tall = np.moveaxis(clips, -3, -1).reshape(len(rows), -1, frames.shape[-1], frames.shape[1])
                columns[f"{key}_png"] = [cv2.imencode(".png", image)[1].ravel() for image in tall]
                columns[f"{key}_shape"] = np.array([clips.shape[1:]] * len(rows))
        elif not key.startswith("depth_"):
            columns[key] = np.asarray(value)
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
        self.offsets = {key: np.load(folder / f"{key}.npy") for key in RAGGED & self.forms.keys()}

    @classmethod
    def write(cls, folder: Path, module: Any, png: bool) -> "Store":
        """Frames are kept as PNG, as they come, or else decoded."""
        folder.mkdir(exist_ok=True)
        rows, forms, lengths = module.indices("train"), {}, {key: [0] for key in RAGGED}
        for start in range(0, len(rows), module.batch_size):
            for key, value in _compact(module.source, rows[start : start + module.batch_size], png).items():
                if key in RAGGED:
                    lengths[key] += map(len, value)
                    value = np.concatenate(value)
                with (folder / f"{key}.bin").open("ab" if start else "wb") as out:
                    value.tofile(out)
                forms[key] = value.dtype.str, value.shape[1:]
        for key in RAGGED & forms.keys():
            np.save(folder / f"{key}.npy", np.cumsum(lengths[key]))
        (folder / "forms.json").write_text(json.dumps(forms))
        return cls(folder)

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
