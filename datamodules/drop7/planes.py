"""From 72-byte Drop7 records to input planes and targets."""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from datamodules.tensors.buffers import empty_floats

PLANES, HORIZONS = 18, 12
BLOCK_ROWS = 1024  # so many rows of planes are still in the processor's cache when their marks are set

RECORD = np.dtype(
    [
        ("board", "u1", 49),
        *[(name, "u1") for name in ("nextDisc", "movesRemaining", "legalMask", "chosenColumn")],
        *[(name, "<u2") for name in ("movesToDeath", "risesToDeath")],
        *[(name, "u1") for name in ("clearsThisMove", "revealsThisMove", "behaviorDepth", "explored")],
        *[(name, "u1") for name in ("censoredGame", "occupiedCells")],
        ("moveIndex", "<u2"),
        ("gameSeed", "<u4"),
        ("padding", "u1", 3),
    ]
)
_OFFSET = {name: field[1] for name, field in (RECORD.fields or {}).items()}
_SCALARS = slice(_OFFSET["nextDisc"], _OFFSET["occupiedCells"])


@cache
def _tables(device: torch.device) -> dict[str, Tensor]:
    """Everything that depends on a few small integers, worked out for each of their values."""
    blank = np.zeros((8, 6, PLANES, 49), np.float32)  # by next disc and moves remaining
    for disc in range(1, 8):
        blank[disc, :, 9 + disc] = 1
    blank[:, :, 17] = (np.arange(6)[:, None] - 1) / 4
    cells = np.arange(49, dtype=np.int16).reshape(7, 7)
    legal = np.arange(128)[:, None] >> np.arange(7) & 1 == 1
    survives = (np.arange(HORIZONS + 1)[:, None] > np.arange(HORIZONS)).astype(np.float32)
    tables = {
        "blank": blank.reshape(48, -1),
        "cells": np.stack([cells, cells[:, ::-1]]).reshape(2, 49),
        "legal": np.concatenate([legal, legal[:, ::-1]]),
        "survives": survives,
        "one": np.ones(1, np.float32),
        "log1p": np.log1p(np.arange(1 << 16, dtype=np.float32)),
    }
    return {name: torch.from_numpy(table).to(device) for name, table in tables.items()}


def expand_records(records: Tensor, mirrored: Tensor | None = None) -> dict[str, Tensor]:
    """Planes and targets for validated `(B, 72)` uint8 records, on their device.

    Planes 0-6 mark the numbered discs, 7 solid covers, 8 cracked covers and 9 empty cells. Planes 10-16
    hold the next disc, one-hot, and plane 17 `(movesRemaining - 1) / 4`. Rows where `mirrored` is true
    are flipped left to right, with their legal and chosen columns.
    """
    fields = decode_records(records, mirrored)
    return {"planes": draw_planes(fields.pop("blank"), fields.pop("marks")), **fields}


def decode_records(records: Tensor, mirrored: Tensor | None = None) -> dict[str, Tensor]:
    """The targets, and the two small arguments of `draw_planes`."""
    tables = _tables(records.device)
    scalars = records[:, _SCALARS].T.to(torch.int32, memory_format=torch.contiguous_format).unbind()

    def field(name: str) -> Tensor:
        at = _OFFSET[name] - _SCALARS.start
        return scalars[at] if RECORD[name].itemsize == 1 else scalars[at].add(scalars[at + 1], alpha=256)

    flip = torch.zeros_like(scalars[0]) if mirrored is None else mirrored.int()
    plane = (records - 1).clamp_(max=9)[:, :49]  # empty wraps to 255, and so lands on plane 9
    rises, finished = field("risesToDeath").clamp_(max=HORIZONS), 1 - field("censoredGame")
    return {
        "blank": field("movesRemaining").add(field("nextDisc"), alpha=6),
        "marks": tables["cells"].index_select(0, flip).add_(plane, alpha=49),
        "hazard": tables["survives"].index_select(0, rises),
        "hazard_mask": tables["survives"].index_select(0, torch.maximum(rises, finished * HORIZONS)),
        "log_moves": tables["log1p"].index_select(0, field("movesToDeath")),
        "log_moves_mask": finished.float(),
        "clears": field("clearsThisMove").float(),
        "reveals": field("revealsThisMove").float(),
        "legal_mask": tables["legal"].index_select(0, field("legalMask").add(flip, alpha=128)),
        "chosen_column": field("chosenColumn").sub(flip, alpha=6).abs_().long(),
    }


def draw_planes(blank: Tensor, marks: Tensor) -> Tensor:
    """Each row starts as a copy of its `blank`, and then gets a 1 at each of its 49 `marks`."""
    tables, planes = _tables(blank.device), empty_floats((len(blank), PLANES * 49), blank.device)
    parts: Iterable[Sequence[Tensor]] = [(planes, blank, marks)]
    if planes.is_cpu and len(planes) > BLOCK_ROWS:
        parts = zip(*(x.split(BLOCK_ROWS) for x in (planes, blank, marks)), strict=True)
    for out, blanks, places in parts:
        torch.index_select(tables["blank"], 0, blanks, out=out)
        out.scatter_(1, places.long(), tables["one"].expand(places.shape))  # four times faster than a scalar
    return planes.view(-1, PLANES, 7, 7)
