"""Boards with their survival labels."""

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from datamodules.core.source import Batch

DISCS = ["#3a9e4b", "#c9b22a", "#e08a2c", "#d6453d", "#b04fb5", "#39a9c9", "#3d5fc4"]
COLOURS = ListedColormap([*DISCS, "#55595f", "#a5a9af", "#f4f4f2"])  # then solid, cracked and empty


def draw(figure: Figure, batch: Batch) -> None:
    count = min(len(batch["index"]), 5)
    figure.set_size_inches(2.1 * count, 3.9)
    boards, labels = figure.subplots(2, count, squeeze=False, height_ratios=(3, 1))
    for row, (board, label) in enumerate(zip(boards, labels, strict=True)):
        planes = batch["planes"][row].float().numpy()
        cells = planes[:10].argmax(0)
        board.imshow(cells, cmap=COLOURS, vmin=-0.5, vmax=9.5)
        for y, x in np.argwhere(cells < 7):
            board.text(x, y, cells[y, x] + 1, ha="center", va="center", color="white", weight="bold")
        board.set_title(f"next disc {planes[10:17, 0, 0].argmax() + 1}, rise in {planes[17, 0, 0] * 4 + 1:.0f}")
        board.set_xticks([int(batch["chosen_column"][row])], ["played"])
        board.set_yticks([])
        known, survives = batch["hazard_mask"][row].bool().numpy(), batch["hazard"][row].bool().numpy()
        label.bar(np.arange(1, 13), 1, color=np.where(known, np.where(survives, DISCS[0], DISCS[3]), "#cccccc"))
        bound = "" if batch["log_moves_mask"][row] else "at least "
        label.set(title=f"{bound}{batch['log_moves'][row].expm1():.0f} moves left", yticks=[], xticks=[1, 6, 12])
    figure.supxlabel("rises ahead (green: survives, red: does not, grey: unknown)", size=9)
