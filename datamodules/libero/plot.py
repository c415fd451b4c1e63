"""Frames with the past and the future path projected on them."""

from textwrap import wrap

import numpy as np
from matplotlib.figure import Figure

from datamodules.core.errors import printable
from datamodules.core.source import Batch
from datamodules.libero.camera import is_rigid
from datamodules.tensors.images import IMAGENET_MEAN, IMAGENET_STD


def draw(figure: Figure, batch: Batch) -> None:
    count = min(len(batch["index"]), 4)
    figure.set_size_inches(2.8 * count, 3.9)
    figure.set_layout_engine("compressed")
    for row, axes in enumerate(figure.subplots(1, count, squeeze=False)[0]):
        image = batch["rgb"][row].float().permute(1, 2, 0).numpy() * IMAGENET_STD + IMAGENET_MEAN
        height, width = image.shape[:2]
        axes.imshow(image.clip(0, 1), extent=(0, width, height, 0))
        axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
        place = f"task {batch['task_id'][row]}, demo {batch['demo_idx'][row]}, frame {batch['start_t'][row]}"
        axes.set_title("\n".join([*wrap(printable(batch["instruction"][row]), 40, max_lines=3), place]), fontsize=8)
        camera = batch["world_to_camera"][row].float().numpy()
        if is_rigid(camera):
            axes.set_xlabel(
                f"no path: the {'camera has no intrinsics' if batch['camera_valid'][row] else 'file has no camera'}"
            )
            continue
        paths = {
            "past": (batch["past_eef_world"][row][batch["past_mask"][row]], ".-", "#35c4f0"),
            "future": (batch["target_eef_world"][row][batch["valid_mask"][row]], "o-", "#ff9d1c"),
            "now": (batch["current_eef_world"][row, None], "*", "#e6194b"),
        }
        for label, (points, style, colour) in paths.items():
            seen = np.inner(points.float().numpy(), camera[:3, :3]) + camera[:3, 3]
            axes.plot(*(seen[:, :2] / seen[:, 2:]).T, style, color=colour, markersize=5, label=None if row else label)
        if not row:
            figure.legend(loc="outside lower center", ncols=3, frameon=False)
