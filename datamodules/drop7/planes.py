"""From 72-byte Drop7 records to input planes and targets."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.tensors.buffers import empty_array, empty_floats, empty_tensor
from datamodules.tensors.devices import upload

PLANES, HORIZONS = 18, 12
CELL_VALUES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 0)  # what each of the first planes marks
FIRST_DISC_PLANE, CLOCK_PLANE = 10, 17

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
_MIRRORED_CELLS = np.arange(49).reshape(7, 7)[:, ::-1].ravel()
_FULL_PLANE = np.ones(49, np.float32).view("V196")  # as one value, which is written three times as fast


class Tables(NamedTuple):
    """What depends on one small integer, worked out for each of its values."""

    cell_value: Tensor
    """For each plane, the cell value that it marks, or one that no cell has."""
    legal_columns: Tensor
    """For each `legalMask`, and then for each again mirrored, seven flags."""
    survives: Tensor
    """For each number of rises left, whether the game lasts to each horizon."""
    log1p: Tensor


@cache
def _tables(device: torch.device) -> Tables:
    legal = np.arange(128)[:, None] >> np.arange(7) & 1 == 1
    tables = (
        np.array([*CELL_VALUES, *[-1] * (PLANES - len(CELL_VALUES))], np.float32)[:, None],
        np.concatenate([legal, legal[:, ::-1]]),
        (np.arange(HORIZONS + 1)[:, None] > np.arange(HORIZONS)).astype(np.float32),
        np.log1p(np.arange(1 << 16, dtype=np.float32)),
    )
    return Tables(*(upload(table, device) for table in tables))


def expand_records(records: Tensor, mirrored: Tensor | None = None) -> dict[str, Tensor]:
    """Planes and targets for validated `(B, 72)` uint8 records, on their device.

    Planes 0-6 mark the numbered discs, 7 solid covers, 8 cracked covers and 9 empty cells. Planes 10-16
    hold the next disc, one-hot, and plane 17 `(movesRemaining - 1) / 4`. Rows where `mirrored` is true
    are flipped left to right, with their legal and chosen columns.
    """
    fields = decode_records(records, mirrored)
    return {"planes": draw_planes(fields.pop("board"), fields.pop("disc_plane"), fields.pop("clock")), **fields}


def decode_records(records: Tensor, mirrored: Tensor | None = None) -> dict[str, Tensor]:
    """The targets, and the three small arguments of `draw_planes`."""
    count, device, tables = len(records), records.device, _tables(records.device)
    columns = records[:, _SCALARS].T
    scalars = empty_tensor(columns.shape, torch.int32, device).copy_(columns).unbind()

    def field(name: str) -> Tensor:
        at = _OFFSET[name] - _SCALARS.start
        return scalars[at] if RECORD[name].itemsize == 1 else scalars[at].add(scalars[at + 1], alpha=256)

    def survival(rises: Tensor) -> Tensor:
        return torch.index_select(tables.survives, 0, rises, out=empty_floats((count, HORIZONS), device))

    flip = torch.zeros_like(scalars[0]) if mirrored is None else mirrored.int()
    rises, finished = field("risesToDeath").clamp_(max=HORIZONS), 1 - field("censoredGame")
    return {
        "board": _boards(records, mirrored),
        "disc_plane": field("nextDisc") + (FIRST_DISC_PLANE - 1),
        "clock": field("movesRemaining").float().sub_(1).div_(4),
        "hazard": survival(rises),
        "hazard_mask": survival(torch.maximum(rises, finished * HORIZONS)),
        "log_moves": tables.log1p.index_select(0, field("movesToDeath")),
        "log_moves_mask": finished.float(),
        "clears": field("clearsThisMove").float(),
        "reveals": field("revealsThisMove").float(),
        "legal_mask": tables.legal_columns.index_select(0, field("legalMask").add(flip, alpha=128)),
        "chosen_column": field("chosenColumn").sub(flip, alpha=6).abs_().long(),
    }


def _boards(records: Tensor, mirrored: Tensor | None) -> Tensor:
    """`(B, 49)` cells. The CPU flips only the chosen boards; on a device, picking them out would mean waiting."""
    boards = empty_tensor((len(records), 49), records.dtype, records.device).copy_(records[:, :49])
    if mirrored is None:
        return boards
    if not boards.is_cpu:
        return torch.where(mirrored.bool()[:, None], boards.view(-1, 7, 7).flip(-1).flatten(1), boards)
    cells, rows = boards.numpy(), np.flatnonzero(mirrored.numpy())
    chosen = cells.take(rows, 0, empty_array((len(rows), 49), cells.dtype), "clip")  # "clip" needs no buffer
    cells[rows] = chosen.take(_MIRRORED_CELLS, 1, empty_array(chosen.shape, cells.dtype), "clip")
    return boards


def draw_planes(board: Tensor, disc_plane: Tensor, clock: Tensor) -> Tensor:
    """`(B, 18, 7, 7)` planes. One comparison writes them all, and then two planes of each row are filled in."""
    count, device = board.shape[0], board.device
    cell_value = _tables(device).cell_value
    if not board.is_cpu:
        is_disc = disc_plane[:, None] == torch.arange(PLANES, device=device)
        planes = ((board.float().unsqueeze(1) == cell_value) | is_disc[..., None]).float()
        planes[:, CLOCK_PLANE] = clock[:, None]
        return planes.view(count, PLANES, 7, 7)
    array, cells = empty_array((count, PLANES, 49), np.float32), board.numpy()[:, None].astype(np.float32)
    torch.eq(torch.from_numpy(cells), cell_value, out=torch.from_numpy(array))
    array.view(_FULL_PLANE.dtype).put(np.arange(0, count * PLANES, PLANES) + disc_plane.numpy(), _FULL_PLANE)
    array[:, CLOCK_PLANE] = clock.numpy()[:, None]
    return torch.from_numpy(array.reshape(count, PLANES, 7, 7))
