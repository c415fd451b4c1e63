"""Reorders the options of rows that are already tokens. The budgets do not depend on that order."""

import numpy as np

from datamodules.core.source import Batch, expand_runs
from datamodules.decisions.questions import CHOICE


def shuffle_options(batch: Batch, options_end: np.ndarray, draws: np.ndarray) -> None:
    """Sorts each choice row's options by its `draws`, in place. Labels and logits follow."""
    real, starts = batch["marker_mask"], batch["marker_pos"]
    slots = np.arange(real.shape[1])
    order = np.where(real & (batch["qtype"] == CHOICE)[:, None], draws[:, : len(slots)], 1 + slots).argsort(1)
    picked = np.arange(len(order))[:, None], order
    sizes = np.diff(np.where(real, starts, options_end[:, None]), append=options_end[:, None])[picked]
    moved = starts[:, :1] + sizes.cumsum(1) - sizes
    ids, base = batch["input_ids"].reshape(-1), picked[0] * batch["input_ids"].shape[1]
    sources, targets = (expand_runs((base + x).ravel(), sizes.ravel()) for x in (starts[picked], moved))
    ids[targets] = ids[sources]
    batch["marker_pos"], batch["option_order"] = moved * real, order
    labels = batch["labels"]
    batch["labels"] = np.where(labels < 0, labels, (order == labels[:, None]).argmax(1))
    for key in ("teacher_logits", "soft_labels"):
        if key in batch:
            batch[key] = batch[key][picked]
