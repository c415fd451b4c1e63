"""Posts and images per event, and how much of the batch is padding."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from datamodules.core.source import Batch


def draw(figure: Figure, batch: Batch) -> None:
    figure.set_size_inches(9, 4)
    events = range(min(len(batch["index"]), 64))
    for axes, unit, colour in zip(
        figure.subplots(2, sharex=True), ("post", "image"), ("#4c86c6", "#e0953c"), strict=True
    ):
        mask = batch.get(f"{unit}_mask")
        counts = (batch[f"{unit}_offsets"].diff() if mask is None else mask.sum(1)).numpy()
        if mask is not None:
            axes.bar(events, mask.shape[1], color="#e8e8e8")
        axes.bar(events, counts[: len(events)], color=colour)
        layout = "packed" if mask is None else f"{(~mask).sum() / max(1, mask.numel()):.0%} padding (grey)"
        axes.set(ylabel=f"{unit}s", title=f"{counts.sum()} {unit}s, {layout}")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xticks=events, xticklabels=batch["label"][: len(events)].tolist(), xlabel="events, by their label")
