"""The LIBERO DataModule."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Unpack

import numpy as np

from datamodules.core.errors import flag, image_size_of, one_of, whole
from datamodules.core.lightning.arguments import CommonArguments
from datamodules.core.lightning.module import DataModule
from datamodules.core.source import Batch
from datamodules.core.storage.paths import Input, PathArgument
from datamodules.episodes.tasks import check_tasks
from datamodules.libero.discovery import find_demos
from datamodules.libero.source import LiberoSource, Options

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _check_bounds(bounds: Sequence[Sequence[float]]) -> np.ndarray:
    corners = np.empty(0)
    with suppress(TypeError, ValueError):
        corners = np.array(bounds, np.float32)
    corners = corners.T.copy() if corners.shape == (3, 2) else corners
    if corners.shape != (2, 3) or not np.isfinite(corners).all() or (corners[0] >= corners[1]).any():
        raise ValueError(f"bounds must be ((x, y, z) low, (x, y, z) high), with low below high, not {bounds!r}.")
    return corners


class LiberoDataModule(DataModule[LiberoSource]):
    """Windows of LIBERO robot demos, from frame folders or HDF5 files, split by demo within each task."""

    def __init__(
        self,
        path: PathArgument,
        benchmark: str = "libero_spatial",
        tasks: Sequence[int | str] | None = None,
        image_size: int | tuple[int, int] = 448,
        n_past: int = 20,
        t_future: int = 8,
        frame_stride: int = 3,
        max_demos: int | None = None,
        quat_order: Literal["xyzw", "wxyz"] = "xyzw",
        bounds: Sequence[Sequence[float]] | None = None,
        grid: tuple[int, int, int] = (32, 32, 32),
        *,
        cache_frames: bool = True,
        batch_size: int = 32,
        **common: Unpack[CommonArguments],
    ) -> None:
        """Takes the arguments of `DataModule` too.

        Args:
            path: A folder at any level of `<benchmark>/task_<n>/demo_<n>`, or HDF5 files, or folders of them.
            benchmark: Which suite to read, where `path` holds suite folders.
            tasks: Loads only these tasks, by number or name. It does not move the split.
            image_size: The side of the square image, or (H, W).
            n_past: Past positions, the present one included. They step by one frame.
            t_future: Future targets.
            frame_stride: Frames from one target to the next.
            max_demos: Loads only the first so many demos of each task, and one of every split. It moves no demo.
            quat_order: How to read stored quaternions. robosuite writes `xyzw`.
            bounds: The low and the high corner of the voxel grid. Fitted on the training demos if unset.
            grid: Cells along x, y and z.
            cache_frames: Whether frames are kept in the cache once they have been decoded.
            batch_size: Rows per process.
        """
        super().__init__(path, batch_size=batch_size, **common)
        if np.shape(grid) != (3,):
            raise ValueError(f"grid must be three sizes, not {grid!r}.")
        self.cache_frames = flag("cache_frames", cache_frames)
        self.options = Options(
            benchmark=benchmark,
            tasks=check_tasks(tasks),
            max_demos=None if max_demos is None else whole("max_demos", max_demos, 1),
            size=image_size_of(image_size),
            n_past=whole("n_past", n_past, 1),
            t_future=whole("t_future", t_future, 1),
            frame_stride=whole("frame_stride", frame_stride, 1),
            quat_order=one_of("quat_order", quat_order, ("xyzw", "wxyz")),
            bounds=None if bounds is None else _check_bounds(bounds),
            grid=tuple(whole("each size in grid", cells, 1) for cells in grid),
        )

    @property
    def bounds(self) -> np.ndarray:
        """The low and the high corner of the voxel grid, (2, 3). After `load_state_dict` it needs no data."""
        return np.array(self.fitted["bounds"], np.float32)

    @property
    def grid(self) -> tuple[int, ...]:
        return self.options.grid

    @property
    def task_names(self) -> dict[int, str]:
        """The name of each `task_id`."""
        return dict(self.source.task_names)

    def find(self, path: Path) -> list[Path]:
        return find_demos(path, self.options.benchmark)

    def open(self, inputs: list[Input]) -> LiberoSource:
        return LiberoSource(inputs, self.options, self.cache, self.cache_frames)

    def draw(self, figure: "Figure", batch: Batch) -> None:
        from datamodules.libero.plot import draw

        draw(figure, batch)
