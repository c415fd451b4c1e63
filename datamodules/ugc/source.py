"""A row is an event: a few posts and a few images, copied once from their mappings into the batch."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from datamodules.core.context import Context
from datamodules.core.errors import Problems
from datamodules.core.source import Batch, Part, Source, slices_of, spread
from datamodules.core.storage.paths import Input
from datamodules.tensors.ragged import pad_events
from datamodules.ugc.features import RaggedFeature
from datamodules.ugc.release import POST_WIDTH, REGION_WIDTH, REGIONS, read_split

PACKED_KEYS = ("posts", "post_offsets", "post_padding", "regions", "image_offsets", "image_padding")
PADDED_KEYS = ("posts", "post_mask", "regions", "image_mask")


@dataclass(frozen=True)
class Options:
    subset: str
    packed: bool
    max_posts: int | None
    max_images: int | None


class UGCSource(Source):
    group_name = "content group"
    origins: np.ndarray
    rows_per_read, rows_per_load = 2048, 24

    def __init__(self, inputs: Sequence[Input], options: Options, stratify: bool) -> None:
        self.options, self.splits = options, []
        with Problems() as problems:
            for item in inputs:
                with problems.collect():
                    self.splits.append(read_split(item.path.parent.parent, item.path.name))
        paired = [np.diff(split.image_offsets) > 0 for split in self.splits]
        events = [np.flatnonzero(flags | (options.subset == "all")) for flags in paired]

        def chosen(arrays: Sequence[np.ndarray]) -> np.ndarray:
            return np.concatenate([array[rows] for array, rows in zip(arrays, events, strict=True)])

        self.ids, self.groups = chosen([s.ids for s in self.splits]), chosen([s.groups for s in self.splits])
        self.origins = np.repeat(np.arange(len(events)), [len(rows) for rows in events])
        self.num_classes = max(2, *(int(split.labels.max(initial=0)) + 1 for split in self.splits))
        self._fields = {
            "event_index": np.concatenate(events),
            "label": chosen([split.labels for split in self.splits]),
            "paired": chosen(paired),
        }
        self.strata = self._fields["label"] if stratify else None
        posts = [(split.posts, split.post_offsets) for split in self.splits]
        images = [(split.regions, split.image_offsets) for split in self.splits]
        self._posts = RaggedFeature(posts, (POST_WIDTH,), events, options.max_posts)
        self._images = RaggedFeature(images, (REGIONS, REGION_WIDTH), events, options.max_images)

    def check_files(self) -> None:
        for split in self.splits:
            split.posts.check()
            split.regions.check()

    def by_row(self) -> "UGCSource":
        padded = copy.copy(self)
        padded.options = replace(self.options, packed=False)
        return padded

    def read_steps(self, context: Context, sizes: list[int]) -> Iterator[Batch]:
        """A batch that is bound for a device travels packed, and is padded there."""
        rows, batches = context.rows, slices_of(sizes)
        fields = [rows.copy(), *(values[rows] for values in self._fields.values())]
        columns = [map(torch.from_numpy, map(values.__getitem__, batches)) for values in fields]
        packed = self.options.packed or context.will_move
        keys = ("index", *self._fields, *(PACKED_KEYS if packed else PADDED_KEYS))
        posts, images = ((x.packed if packed else x.padded)(rows, sizes) for x in (self._posts, self._images))
        for of_events, of_posts, of_images in zip(zip(*columns, strict=True), posts, images, strict=True):
            yield dict(zip(keys, of_events + of_posts + of_images, strict=True))

    def load(self, outlines: list[Part]) -> list[Batch]:
        batches = [batch for batch, _ in outlines]
        posts = self._posts.load([batch["posts"] for batch in batches])
        images = self._images.load([batch["regions"] for batch in batches])
        return [batch | {"posts": p, "regions": i} for batch, p, i in zip(batches, posts, images, strict=True)]

    def finish(self, batch: Batch, context: Context) -> Batch:
        return batch if self.options.packed else pad_events(batch)

    def describe(self, rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        labels = {split: np.unique(self._fields["label"][chosen], return_counts=True) for split, chosen in rows.items()}
        return {
            "subset": self.options.subset,
            "events": {split.name: len(split.ids) for split in self.splits},
            "paired_share": {
                s.name: int(np.count_nonzero(np.diff(s.image_offsets))) / max(1, len(s.ids)) for s in self.splits
            },
            "posts_per_event": spread(self._posts.counts),
            "images_per_event": spread(self._images.counts),
            "classes": self.num_classes,
            "labels": {split: {str(y): int(n) for y, n in zip(*found, strict=True)} for split, found in labels.items()},
        }

    def scan(self) -> None:
        with Problems() as problems:
            for split in self.splits:
                split.scan(problems)
