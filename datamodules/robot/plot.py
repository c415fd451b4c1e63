"""Each camera of a few rows, beside the row's chunk of actions."""

from collections.abc import Mapping, Sequence
from textwrap import shorten

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from datamodules.core.errors import printable
from datamodules.core.source import Batch
from datamodules.episodes.episode import ACTION

ROWS = 3


def draw(figure: Figure, batch: Batch, cameras: Sequence[str], windows: Mapping[str, np.ndarray]) -> None:
    cameras = [key for key in cameras if key in batch]
    count, columns = min(len(batch["index"]), ROWS), len(cameras) + 1
    figure.set_size_inches(2.8 * len(cameras) + 4.6, 2.5 * count)
    grid = figure.subplots(count, columns, squeeze=False, width_ratios=[*[1] * len(cameras), 1.6])
    for row, (*camera_axes, action_axes) in enumerate(grid):
        for key, axes in zip(cameras, camera_axes, strict=True):
            _draw_picture(axes, batch[key][row].float().numpy(), windows.get(key))
            axes.set_title(printable(key.rpartition(".")[2]))
        frame = batch["frame_index"][row].reshape(-1)[_present(windows.get("frame_index"))]
        task = shorten(printable(batch["task"][row]), 56, placeholder="...")
        action_axes.set_title(f"episode {batch['episode_index'][row]}, frame {frame}\n{task}")
        if ACTION in batch:
            _draw_actions(action_axes, batch, row, windows.get(ACTION))
        else:
            action_axes.set(xticks=[], yticks=[], xlabel=f"the batch has no {ACTION}")


def _present(offsets: np.ndarray | None) -> int:
    """The place in a window that is nearest to the row's own frame."""
    return 0 if offsets is None else int(np.abs(offsets).argmin())


def _draw_picture(axes: Axes, pictures: np.ndarray, offsets: np.ndarray | None) -> None:
    picture = pictures if offsets is None else pictures[_present(offsets)]
    if len(picture) == 1:
        axes.figure.colorbar(axes.imshow(np.ma.masked_equal(picture[0], 0)), ax=axes, label="metres", shrink=0.6)
    else:
        axes.imshow(picture.transpose(1, 2, 0).clip(0, 1))
    axes.set(xticks=[], yticks=[])


def _draw_actions(axes: Axes, batch: Batch, row: int, offsets: np.ndarray | None) -> None:
    actions = batch[ACTION][row].float().numpy()
    if offsets is None:
        axes.bar(np.arange(actions.size), actions.ravel())
        axes.set(xlabel="dimension", ylabel=ACTION)
    else:
        order = offsets.argsort()
        axes.plot(offsets[order], actions.reshape(len(offsets), -1)[order], ".-", markersize=3, linewidth=1)
        for offset in offsets[batch[f"{ACTION}_is_pad"][row].numpy()]:
            axes.axvspan(offset - 0.5, offset + 0.5, color="0.88", linewidth=0, zorder=0)
        axes.set(xlabel="frames from now (grey is padding)", ylabel=ACTION)
    axes.locator_params(axis="x", integer=True)
