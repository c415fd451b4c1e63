"""The DRIVE-UGC DataModule."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np
import torch

from datamodules.core.errors import DataError, flag, listed, one_of, whole
from datamodules.core.lightning.arguments import CommonArguments
from datamodules.core.lightning.loaders import SplitLoader
from datamodules.core.lightning.module import DataModule
from datamodules.core.source import Batch
from datamodules.core.storage.paths import Input, PathLike, find_inputs
from datamodules.ugc.source import Options, UGCSource

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class UGCDataModule(DataModule[UGCSource]):
    """Post and image-region features of DRIVE-UGC events, in the release's own splits."""

    def __init__(
        self,
        path: PathLike,
        subset: Literal["paired", "all"] = "paired",
        train_splits: Sequence[str] = ("A_train",),
        packed: bool = False,
        *,
        max_posts: int | None = None,
        max_images: int | None = None,
        batch_size: int = 32,
        **common: Unpack[CommonArguments],
    ) -> None:
        """Takes the arguments of `DataModule` too.

        Args:
            path: The root of the release, as a folder or a URL, which holds `features` and `splits`.
            subset: `paired` for the events that have an image, or `all`.
            train_splits: `A_train`, `B_train`, both, or none to evaluate only.
            packed: Whether posts and regions are concatenated over the batch, rather than padded.
            max_posts: Loads only the first so many posts of an event.
            max_images: Loads only the first so many images of an event.
            batch_size: Events per process.
        """
        super().__init__(path, batch_size=batch_size, **common)
        if not isinstance(self.path, list) or len(self.path) != 1:
            raise ValueError(f"path must be the one root of the release, which has its own splits, not {path!r}.")
        names = listed(train_splits)
        self.train_splits = list(dict.fromkeys(one_of("train_splits", name, ("A_train", "B_train")) for name in names))
        self.options = Options(
            one_of("subset", subset, ("paired", "all")),
            flag("packed", packed),
            None if max_posts is None else whole("max_posts", max_posts, 0),
            None if max_images is None else whole("max_images", max_images, 0),
        )

    @cached_property
    def root(self) -> Path:
        """The folder of the release. For a URL, that is its copy in the cache, which is fetched on first use."""
        found = find_inputs(self.path, lambda path: [path], self.cache)
        if len(found) > 1:
            raise DataError(f"{self.cache.owner}: matches {len(found):,} paths, and must be the one root of a release.")
        return found[0].path

    @property
    def num_classes(self) -> int:
        """One more than the highest label in the splits in use, and at least 2."""
        return self.source.num_classes

    def event_ids(self, index: Any) -> np.ndarray:
        """The event id of each row in a batch's `index`."""
        return self.source.ids[torch.as_tensor(index).cpu().numpy()]

    def group_ids(self, index: Any) -> np.ndarray:
        """The content group of each row in a batch's `index`."""
        return self.source.groups[torch.as_tensor(index).cpu().numpy()]

    def _has(self, split: str) -> bool:
        return any((self.root / part / split).exists() for part in ("features", "splits"))

    def inputs(self) -> list[Input]:
        """Training needs `A_val`. Any other evaluation split may be absent until its loader is asked for."""
        vars(self).pop("root", None)  # a copy of this DataModule may have come from another machine
        if not (self.root / "splits").is_dir():
            raise DataError(f"{self.root}: has no splits folder, so it is not the root of a DRIVE-UGC release.")
        sides = dict.fromkeys(self.train_splits, "train")
        sides |= {"A_val": "val"} if self.train_splits or self._has("A_val") else {}
        sides |= {"A_test": "test"} if not sides or self._has("A_test") else {}
        return [Input(self.root / "splits" / name, side) for name, side in sides.items()]

    def open(self, inputs: list[Input]) -> UGCSource:
        return UGCSource(inputs, self.options, stratify=self.rules.method == "hash")

    def loader(self, split: str) -> SplitLoader:
        name = "A_val" if split == "val" else "A_test"
        if not self._has(name):
            raise DataError(f"{self.root / 'splits' / name}: is missing, and {split} needs it.")
        return super().loader(split)

    def draw(self, figure: "Figure", batch: Batch) -> None:
        from datamodules.ugc.plot import draw

        draw(figure, batch)
