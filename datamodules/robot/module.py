"""The DataModule for robot episodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Unpack

import torch
from torch import Tensor

from datamodules.core.errors import flag, image_size_of, whole
from datamodules.core.lightning.arguments import CommonArguments
from datamodules.core.lightning.module import DataModule
from datamodules.core.loading.blocks import Blocks
from datamodules.core.loading.orders import Order
from datamodules.core.source import Batch
from datamodules.core.storage.paths import Input, PathArgument
from datamodules.episodes.discovery import find_datasets
from datamodules.episodes.request import Request, find_key
from datamodules.episodes.tasks import check_tasks
from datamodules.robot.normalization import Scaling, Values
from datamodules.robot.options import Options, check_names, check_normalize, check_windows
from datamodules.robot.source import RobotSource

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Method = Literal["mean_std", "min_max", "quantile"]


class RobotDataModule(DataModule[RobotSource]):
    """Frames of robot episodes, from LeRobot, robomimic, ALOHA or LIBERO files, split by episode within each task.

    A batch is that of `LeRobotDataset`, collated, whatever the format. `action[t]` is the command that follows
    observation `t`, pictures are upright, and depth is in metres.
    """

    def __init__(
        self,
        path: PathArgument,
        windows: Mapping[str, Sequence[int]] | None = None,
        cameras: Sequence[str] | None = None,
        keys: Sequence[str] | None = None,
        state: Sequence[str] | None = None,
        image_size: int | tuple[int, int] | None = None,
        normalize: Method | Mapping[str, Method] | None = None,
        tasks: Sequence[int | str] | None = None,
        max_episodes: int | None = None,
        shuffle_block: int = 1,
        cache_frames: bool = True,
        batch_size: int = 32,
        **common: Unpack[CommonArguments],
    ) -> None:
        """Takes the arguments of `DataModule` too.

        Args:
            path: A LeRobot dataset's folder, HDF5 files, a folder that holds any of those, or a list of them.
            windows: Frame offsets by key, as in `{"action": range(16), "observation.state": [-1, 0]}`. Such a key gains
                a time axis and a `<key>_is_pad`, which is true where an offset was clamped to the episode's ends.
            cameras: The cameras to decode, by key or by its last word. All if unset.
            keys: The other features to load. All if unset.
            state: The arrays that are joined into `observation.state`. The format's usual ones if unset.
            image_size: The side of a square picture, or (H, W). The stored size if unset.
            normalize: How to scale state and action, or a method for each of any keys. If unset, values are as
                stored, unless a checkpoint that was trained otherwise is loaded.
            tasks: Loads only episodes with these tasks, by text or by `task_index`. It does not move the split.
            max_episodes: Loads only the first so many episodes, and one of every split. It does not move the split.
            shuffle_block: Training draws rows in runs of so many neighbouring frames, spread over as many batches,
                so that every decoded frame is used. For data that does not fit in the cache.
            cache_frames: Whether frames are kept in the cache once they have been decoded.
            batch_size: Rows per process.
        """
        offsets = check_windows(windows)  # before the arguments are copied, in case a range is huge
        super().__init__(path, batch_size=batch_size, **common)
        if state is not None and not check_names("state", state):
            raise ValueError("state must name at least one array. To leave the state out, use keys.")
        self.cache_frames = flag("cache_frames", cache_frames)
        self.options = Options(
            request=Request(check_names("cameras", cameras), check_names("keys", keys), check_names("state", state)),
            windows=offsets,
            size=None if image_size is None else image_size_of(image_size),
            normalize=check_normalize(normalize),
            tasks=check_tasks(tasks),
            max_episodes=None if max_episodes is None else whole("max_episodes", max_episodes, 1),
            shuffle_block=whole("shuffle_block", shuffle_block, 1),
        )

    @property
    def stats(self) -> dict[str, dict[str, Tensor]]:
        """For state, action and any other normalised key: `mean`, `std`, `min`, `max`, `q01` and `q99`.

        They are those of the training episodes. After `load_state_dict` they are the checkpoint's, and need no data.
        """
        stats = self.fitted["stats"]
        return {key: {name: torch.tensor(x, dtype=torch.float32) for name, x in stats[key].items()} for key in stats}

    @property
    def task_names(self) -> dict[int, str]:
        """The text of each `task_index`."""
        return {number: task for task, number in self.fitted["tasks"].items()}

    @property
    def camera_keys(self) -> list[str]:
        """The keys of a batch that hold pictures."""
        return list(self.source.cameras)

    def normalize(self, key: str, values: Values) -> Values:
        """Scales raw values as a batch's `key` is scaled, for instance the state during a rollout.

        `values` is a tensor on any device, or an array, with any leading dimensions.
        """
        scaling = self._scaling(key)
        return values if scaling is None else scaling.apply(values)

    def unnormalize(self, key: str, values: Values) -> Values:
        """The inverse of `normalize`, for instance from a policy's output to the robot's units."""
        scaling = self._scaling(key)
        return values if scaling is None else scaling.invert(values)

    def _scaling(self, key: str) -> Scaling | None:
        fitted = self.fitted
        if len(found := find_key(key, fitted["stats"])) != 1:
            raise KeyError(f"There are no statistics for {key!r}, only for: {', '.join(fitted['stats']) or 'none'}.")
        method = fitted["normalize"].get(found[0])
        return None if method is None else Scaling.of(fitted["stats"][found[0]], method)

    def find(self, path: Path) -> list[Path]:
        return find_datasets(path)

    def open(self, inputs: list[Input]) -> RobotSource:
        return RobotSource(inputs, self.options, self.cache, self.cache_frames, self.batch_size)

    def training_order(self) -> Order:
        block = self.options.shuffle_block
        return Blocks(self.source.table.starts, block) if block > 1 else super().training_order()

    def draw(self, figure: "Figure", batch: Batch) -> None:
        from datamodules.robot.plot import draw

        draw(figure, batch, self.camera_keys, self.source.windows)
