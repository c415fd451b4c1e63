"""A row is an event: a few posts and a few images, copied once from their mappings into the batch."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datamodules.core.context import Context
from datamodules.core.errors import Problems
from datamodules.core.source import Batch, Source, expand_runs, offsets_of, spread
from datamodules.core.storage.paths import Input
from datamodules.tensors.buffers import empty_array
from datamodules.ugc.release import REGION_WIDTH, REGIONS, read_split


@dataclass(frozen=True)
class Options:
    subset: str
    packed: bool
    max_posts: int | None
    max_images: int | None


@dataclass
class Ragged:
    """For each row, where its items start in the array of its split, and how many are loaded."""

    starts: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, offsets: Sequence[np.ndarray], events: Sequence[np.ndarray], cap: int | None) -> "Ragged":
        starts, ends = (np.concatenate([x[e + step] for x, e in zip(offsets, events, strict=True)]) for step in (0, 1))
        return cls(starts, (ends - starts).clip(0, cap))

    def gather(
        self, arrays: list[np.ndarray], origins: np.ndarray, rows: np.ndarray, packed: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The items and their offsets, or the zero-padded items and their mask."""
        starts, counts = self.starts[rows], self.counts[rows]
        offsets, width = offsets_of(counts), counts.max(initial=0)
        item, dtype = arrays[0].shape[1:], np.result_type(*arrays).newbyteorder("=")
        out = empty_array((offsets[-1] if packed else len(rows) * width, *item), dtype)
        source = arrays[origins[0]] if len(rows) else out
        if packed and (origins == origins[:1]).all() and source.dtype == dtype and source.flags.c_contiguous:
            return source.take(expand_runs(starts, counts), 0, out, "clip"), offsets  # "clip" needs no buffer
        places = offsets[:-1] if packed else np.arange(len(rows)) * width
        for origin, start, count, place in np.stack([origins, starts, counts, places], 1).tolist():
            out[place : place + count] = arrays[origin][start : start + count]
        if packed:
            return out, offsets
        mask = np.arange(width) < counts[:, None]
        out.view(np.uint8)[np.flatnonzero(~mask)] = 0  # as bytes, this is a memset
        return out.reshape(len(rows), width, *item), mask


class UGCSource(Source):
    group_name = "content group"
    origins: np.ndarray

    def __init__(self, inputs: Sequence[Input], options: Options) -> None:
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
        self._posts = Ragged.of([split.post_offsets for split in self.splits], events, options.max_posts)
        self._images = Ragged.of([split.image_offsets for split in self.splits], events, options.max_images)

    def by_row(self) -> "UGCSource":
        padded = copy.copy(self)
        padded.options = replace(self.options, packed=False)
        return padded

    def read(self, rows: np.ndarray, context: Context) -> Batch:
        origins, packed = self.origins[rows], self.options.packed
        batch, layout = ({key: values[rows] for key, values in self._fields.items()}, "offsets" if packed else "mask")
        posts = [split.posts.array for split in self.splits]
        images = [split.regions.array.reshape(-1, REGIONS, REGION_WIDTH) for split in self.splits]
        batch["posts"], batch[f"post_{layout}"] = self._posts.gather(posts, origins, rows, packed)
        batch["regions"], batch[f"image_{layout}"] = self._images.gather(images, origins, rows, packed)
        return batch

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
