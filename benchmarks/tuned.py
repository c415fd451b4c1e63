"""Collators tuned as far as plain NumPy goes: decoded frames, whole batches, one output written in place."""

from typing import Any

import numpy as np
import torch

from benchmarks.store import DEPTH_UNIT, Columns, is_picture
from datamodules.drop7.planes import RECORD
from transforms import IMAGENET_MEAN, IMAGENET_STD, Camera

CELL_VALUES = np.array([1, 2, 3, 4, 5, 6, 7, 8, 9, 0], np.uint8)[:, None, None]
SCALE = (1 / (255 * np.array(IMAGENET_STD))).astype(np.float32)[:, None, None]
SHIFT = -(np.array(IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32)[:, None, None]


def drop7_fields(columns: Columns, mirror: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, Columns]:
    """The board, the next disc, the clock, and everything in the batch but the planes."""
    records = columns.pop("records").view(RECORD)[:, 0]
    board, flip = records["board"].reshape(-1, 7, 7), np.random.random(len(records)) < mirror
    legal = records["legalMask"][:, None] >> np.arange(7) & 1 > 0
    survives, finished = records["risesToDeath"][:, None] > np.arange(12), records["censoredGame"] == 0
    floats = {
        "hazard": survives,
        "hazard_mask": survives | finished[:, None],
        "log_moves": np.log1p(records["movesToDeath"].astype(np.float32)),
        "log_moves_mask": finished,
        "clears": records["clearsThisMove"],
        "reveals": records["revealsThisMove"],
    }
    targets = columns | {
        **{key: value.astype(np.float32) for key, value in floats.items()},
        "legal_mask": np.where(flip[:, None], legal[:, ::-1], legal),
        "chosen_column": np.where(flip, 6 - records["chosenColumn"], records["chosenColumn"]).astype(np.int64),
    }
    clock = (records["movesRemaining"].astype(np.float32) - 1) / 4
    return np.where(flip[:, None, None], board[..., ::-1], board), records["nextDisc"], clock, targets


def drop7(columns: Columns, mirror: float = 0.5) -> Columns:
    board, disc, clock, targets = drop7_fields(columns, mirror)
    planes = np.empty((len(board), 18, 7, 7), np.float32)
    planes[:, :10] = board[:, None] == CELL_VALUES
    planes[:, 10:17] = (disc[:, None] == np.arange(1, 8))[..., None, None].astype(np.float32)
    planes[:, 17] = clock[:, None, None]
    return targets | {"planes": planes}


def _pad(rows: list[np.ndarray], multiple: int = 1) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(row) for row in rows])
    out = np.zeros((len(rows), -(-lengths.max() // multiple) * multiple, *rows[0].shape[1:]), rows[0].dtype)
    for target, row in zip(out, rows, strict=True):
        target[: len(row)] = row
    return out, np.arange(out.shape[1]) < lengths[:, None]


def decisions(columns: Columns) -> Columns:
    ids, mask = _pad(columns["input_ids"], 8)
    return columns | {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def _floats(rows: Any, scale: Any, shift: Any = None, limit: float | None = None) -> np.ndarray:
    """Image by image into one output, which is several times faster than whole-batch arithmetic."""
    out = np.empty((len(rows), *rows[0].shape), np.float32)
    for targets, images in zip(out, rows, strict=True):
        for target, image in zip(*(x.reshape(-1, *x.shape[-3:]) for x in (targets, images)), strict=True):
            np.multiply(image, scale, out=target)
            if shift is not None:
                target += shift
            if limit is not None:
                np.minimum(target, limit, out=target)
    return out


def libero(columns: Columns) -> Columns:
    return columns | {"rgb": _floats(columns["rgb"], SCALE, SHIFT)}


def robot(columns: Columns) -> Columns:
    return columns | {key: _floats(rows, np.float32(1 / 255)) for key, rows in columns.items() if is_picture(key)}


def with_cameras(columns: Columns) -> Columns:
    for name in ("cams", "cams_orig"):
        K, poses = (torch.from_numpy(columns.pop(f"{name}.{part}")) for part in ("K", "Tcw"))
        columns[name] = Camera(K, poses, columns["rgb"].shape[-2:])
    return columns


def multiview(columns: Columns) -> Columns:
    rgb, depth = (
        _floats(columns["rgb"], np.float32(1 / 255)),
        _floats(columns["depth"], np.float32(DEPTH_UNIT), limit=5),
    )
    return with_cameras(columns | {"rgb": rgb, "depth": depth})


def ugc(columns: Columns, pad: Any = _pad) -> Columns:
    for key, unit in (("posts", "post"), ("regions", "image")):
        columns[key], columns[f"{unit}_mask"] = pad(columns[key])
    return columns


def ugc_packed(columns: Columns, join: Any = np.concatenate) -> Columns:
    for key, unit in (("posts", "post"), ("regions", "image")):
        columns[f"{unit}_offsets"] = np.cumsum([0, *map(len, columns[key])])
        columns[key] = join(columns[key])
    return columns
