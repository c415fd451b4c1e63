"""The first clip of a batch: views by time, with depth and the mask, and where the cameras are."""

import numpy as np
from matplotlib.figure import Figure

from datamodules.core.source import Batch

MASK_COLOUR = (1.0, 0.0, 1.0)


def draw(figure: Figure, batch: Batch) -> None:
    rgb, depth = batch["rgb"][0].float(), batch["depth"][0, :, :, 0].float().numpy()
    if "mask" in batch:
        tinted = 0.4 * rgb + 0.6 * rgb.new_tensor(MASK_COLOUR)[:, None, None]
        rgb = rgb.where(batch["mask"][0], tinted)
    times = np.unique(np.linspace(0, len(rgb) - 1, 5).round().astype(int))
    views, kinds = min(rgb.shape[1], 3), 2 if depth.any() else 1
    aspect = rgb.shape[-2] / rgb.shape[-1]
    figure.set_size_inches(1.6 * len(times) + 4.5, max(3.5, 1.6 * aspect * views * kinds + 0.4))
    halves = figure.add_gridspec(1, 2, width_ratios=(1.6 * len(times) + 1, 3.5))
    frames, side = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    grid = frames.subplots(views * kinds, len(times), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for view in range(views):
        grid[view * kinds, 0].set_ylabel(f"view {view}")
        for column, time in enumerate(times):
            grid[0, column].set_title(f"frame {batch['frame_indices'][0, time]}")
            grid[view * kinds, column].imshow(rgb[time, view].permute(1, 2, 0).clamp(0, 1).numpy())
            if kinds == 2:
                shown = grid[2 * view + 1, column].imshow(
                    np.ma.masked_equal(depth[time, view], 0), vmin=0, vmax=depth.max()
                )
    if "mask" in batch:
        frames.supxlabel("magenta: masked out", fontsize="medium")
    if kinds == 2:
        frames.colorbar(shown, ax=grid, label="depth (white: unknown)", shrink=0.7)
    space = side.add_subplot(
        projection="3d", title="camera positions and directions", xlabel="x", ylabel="y", zlabel="z"
    )
    poses = [batch["cams"].Tcw[0, valid, view].numpy() for view, valid in enumerate(batch["pose_valid"][0].T)]
    centres = np.concatenate(poses)[:, :3, 3]
    low, high = (centres.min(0), centres.max(0)) if len(centres) else np.zeros((2, 3))
    reach = 0.3 * max(*(high - low), 0.05)
    for set_limits, middle in zip((space.set_xlim, space.set_ylim, space.set_zlim), (low + high) / 2, strict=True):
        set_limits(middle - 2.2 * reach, middle + 2.2 * reach)  # one scale, so that directions are true
    for view, path in enumerate(poses):
        space.plot(*path[:, :3, 3].T, ".-", color=f"C{view}", label=f"view {view}")
        space.quiver(*path[::4, :3, 3].T, *path[::4, :3, 2].T, length=reach, color=f"C{view}", linewidth=0.8)
    space.locator_params(nbins=4)
    space.set_box_aspect((1, 1, 1), zoom=0.8)
    space.legend(frameon=False, loc="upper left")
