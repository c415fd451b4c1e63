"""Collators as the peers' own examples write them: images decoded as they are read, and stock torch calls."""

import cv2
import numpy as np
import torch
from torch.nn.functional import one_hot, pad
from torch.nn.utils.rnn import pad_sequence

from benchmarks import tuned
from benchmarks.store import DEPTH_UNIT, Columns
from transforms import IMAGENET_MEAN, IMAGENET_STD

MEAN, STD = (torch.tensor(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))


def drop7(columns: Columns, mirror: float = 0.5) -> Columns:
    board, disc, clock, targets = tuned.drop7_fields(columns, mirror)
    cells = one_hot((torch.from_numpy(board).long() - 1) % 10, 10).permute(0, 3, 1, 2)
    scalars = torch.cat([one_hot(torch.from_numpy(disc.astype(np.int64)) - 1, 7), torch.from_numpy(clock)[:, None]], 1)
    return targets | {
        "planes": torch.cat([cells.float(), scalars[..., None, None].expand(-1, -1, 7, 7)], 1).contiguous()
    }


def _pad(rows: list[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    padded = pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)
    return padded, torch.arange(padded.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]


def decisions(columns: Columns) -> Columns:
    ids, mask = (pad(x, (0, -x.shape[1] % 8)) for x in _pad(columns["input_ids"]))
    return columns | {"input_ids": ids, "attention_mask": mask.long()}


def _decode(columns: Columns, key: str) -> list[torch.Tensor]:
    """Each row's frames are one tall PNG."""
    images = [cv2.imdecode(content, cv2.IMREAD_UNCHANGED) for content in columns.pop(f"{key}:png")]
    *leading, channels, height, width = columns.pop(f"{key}:shape")[0]
    return [torch.from_numpy(x.reshape(*leading, height, width, channels)).movedim(-1, -3).float() for x in images]


def libero(columns: Columns) -> Columns:
    rgb = torch.stack([((image / 255 - MEAN) / STD).contiguous() for image in _decode(columns, "rgb")])
    return columns | {"rgb": rgb}


def robot(columns: Columns) -> Columns:
    for key in [key.removesuffix(":png") for key in columns if key.endswith(":png")]:
        columns[key] = torch.stack([(image / 255).contiguous() for image in _decode(columns, key)])
    return columns


def multiview(columns: Columns) -> Columns:
    rgb = torch.stack([(clip / 255).contiguous() for clip in _decode(columns, "rgb")])
    depth = torch.stack([(clip * DEPTH_UNIT).clamp(max=5) for clip in _decode(columns, "depth")])
    return tuned.with_cameras(columns | {"rgb": rgb, "depth": depth})


def ugc(columns: Columns) -> Columns:
    return tuned.ugc(columns, _pad)


def ugc_packed(columns: Columns) -> Columns:
    return tuned.ugc_packed(columns, lambda rows: torch.cat([torch.from_numpy(row) for row in rows]))
