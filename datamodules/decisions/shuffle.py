"""Reorders the options of rows that are already tokens. The budgets do not depend on that order."""

import numpy as np

from datamodules.core.source import Batch, expand_runs
from datamodules.decisions.questions import CHOICE


def shuffle_options(batch: Batch, ids: np.ndarray, firsts: np.ndarray, ends: np.ndarray, draws: np.ndarray) -> None:
    """Sorts each choice row's options by its `draws`, in place. Labels and logits follow.

    Args:
        batch: All of a batch but its tokens, as arrays.
        ids: The tokens of the rows, end to end.
        firsts: Where each row starts in `ids`.
        ends: Where the options of each row end in it.
        draws: A number below 1 for each row and option. Equal ones keep their order.
    """
    real, starts = batch["marker_mask"], batch["marker_pos"]
    slots = np.arange(real.shape[1])
    order = np.where(real & (batch["qtype"] == CHOICE)[:, None], draws, 1 + slots).argsort(1, kind="stable")
    picked = np.arange(len(order))[:, None], order
    sizes = np.diff(np.where(real, starts, ends[:, None]), append=ends[:, None])[picked]
    moved = starts[:, :1] + sizes.cumsum(1) - sizes
    sources, targets = (expand_runs((firsts[:, None] + x).ravel(), sizes.ravel()) for x in (starts[picked], moved))
    ids[targets] = ids[sources]
    batch["marker_pos"], batch["option_order"] = moved * real, order
    labels = batch["labels"]
    batch["labels"] = np.where(labels < 0, labels, (order == labels[:, None]).argmax(1))
    for key in ("teacher_logits", "soft_labels"):
        if key in batch:
            batch[key] = batch[key][picked]
