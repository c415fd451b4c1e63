"""What the sources' pictures share."""

from collections.abc import Callable

from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from datamodules.core.loading.transfer import move
from datamodules.core.source import Batch
from datamodules.tensors.devices import CPU


def plot(draw: Callable[[Figure, Batch], None], batch: Batch) -> Figure:
    """A figure outside pyplot, so that it needs no screen and is freed like any object."""
    if not len(batch["index"]):
        raise ValueError("The batch has no rows to plot.")
    with rc_context({"text.parse_math": False, "font.size": 9}):  # a `$` in users' text stays text
        figure = Figure(layout="constrained", dpi=110)
        FigureCanvasAgg(figure)
        draw(figure, move(batch, CPU))
    return figure
