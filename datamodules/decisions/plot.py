"""How the tokens of each row are spent, with its markers."""

import textwrap

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from datamodules.core.source import Batch
from datamodules.decisions.encoder import Encoder
from datamodules.decisions.questions import QTYPES

PARTS = {"question": "#6f9fd8", "options": "#f0c070", "state": "#8cc49a", "CLS, SEP": "#44484d", "padding": "#eeeeee"}


def draw(figure: Figure, batch: Batch, encoder: Encoder) -> None:
    count = min(len(batch["index"]), 12)
    ids, attended = batch["input_ids"][:count].numpy(), batch["attention_mask"][:count].numpy()
    parts = np.where((ids == encoder.cls) | (ids == encoder.sep), 3, (ids == encoder.sep).cumsum(1))
    figure.set_size_inches(10, 2.2 + 0.3 * count)
    axes = figure.subplots()
    axes.imshow(
        np.where(attended, parts, 4), cmap=ListedColormap([*PARTS.values()]), vmin=-0.5, vmax=4.5, aspect="auto"
    )
    axes.hlines(np.arange(count) + 0.5, -0.5, ids.shape[1] - 0.5, "white")
    rows, slots = np.nonzero(batch["marker_mask"][:count].numpy())
    places, right = batch["marker_pos"].numpy()[rows, slots], batch["labels"].numpy()[rows] == slots
    marks = [
        axes.scatter(places[~right], rows[~right], 14, "#8a5a00", label="marker"),
        axes.scatter(places[right], rows[right], 70, "#d1202f", marker="*", label="labelled option"),
    ]
    names = [
        f"{batch['index'][r]} {QTYPES[batch['qtype'][r]]}{' (cut)' * bool(batch['truncated'][r])}" for r in range(count)
    ]
    axes.set(yticks=range(count), yticklabels=names, xlabel="token", ylabel="row")
    text = encoder.tokenizer.decode(ids[0][attended[0] > 0].tolist(), clean_up_tokenization_spaces=False)
    axes.set_title("\n".join(textwrap.wrap(text, 140, max_lines=4)), loc="left", size=8)
    patches = [Patch(color=colour, label=name) for name, colour in PARTS.items()]
    figure.legend(handles=[*patches, *marks], loc="outside lower center", ncols=7, frameon=False)
