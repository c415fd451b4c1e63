"""The two ways to split clips: by whole scenes, or by the frames of each."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from datamodules.core.errors import log
from datamodules.core.sides import NOWHERE, SPLITS, TRAIN
from datamodules.core.source import expand_runs, offsets_of
from datamodules.core.splitting.recordings import digests_of
from datamodules.core.storage.cache import Cache
from datamodules.multiview.groups import frame_keys, frame_sides, scene_keys
from datamodules.multiview.sampling import Pool, takes_anchor
from datamodules.multiview.source import ChosenScene, ClipOptions, MultiViewSource


class SplitByScene(MultiViewSource):
    """A run is a scene. It has rows enough for training or for evaluation, and its split loads the first so many."""

    group_name = "scene"
    stores_former_groups = True  # so that a stored split knows a room by any of its scans, under any name

    def __init__(self, found: list[ChosenScene], options: ClipOptions, cache: Cache | None) -> None:
        super().__init__(found, options, cache)
        self.groups = scene_keys([item.scene for item in self.scenes])
        self.former_groups = np.array([item.scene.key for item in self.scenes])
        self.origins = np.array([item.origin for item in self.scenes])
        clips = [self._rows_needed(item) for item in self.scenes]
        self.run_lengths = np.array(clips)
        self._first_row = offsets_of(clips)

    def shortest_scene(self, item: ChosenScene) -> int:
        return item.sampling.span

    @staticmethod
    def _rows_needed(item: ChosenScene) -> int:
        frames, trainable = len(item.scene), int(item.scene.trainable.sum())
        sampling = item.sampling
        trained = sampling.training_clips(trainable) + sampling.spare_clips(trainable)
        return max(trained + sampling.evaluation_clips(frames - trainable), sampling.evaluation_clips(frames))

    def pools(self, sides: np.ndarray) -> Iterator[Pool]:
        held_out = too_few = 0
        for number, (item, side) in enumerate(zip(self.scenes, sides.tolist(), strict=True)):
            frames, sampling = np.arange(len(item.scene), dtype=np.int32), item.sampling
            rows = np.arange(self._first_row[number], self._first_row[number + 1])
            if side != TRAIN:
                yield Pool(number, frames, rows[: sampling.evaluation_clips(len(frames))], sampling)
                continue
            trained, others = frames[item.scene.trainable], frames[~item.scene.trainable]
            spare = sampling.spare_clips(len(trained))
            clips = sampling.training_clips(len(trained)) + spare
            yield Pool(number, trained, rows[:clips], sampling, spare)
            other_rows = rows[clips : clips + sampling.evaluation_clips(len(others))]
            yield Pool(number, others, other_rows, sampling, spare=len(other_rows), held_out=True)
            too_few += not clips and len(trained) > 0
            held_out += len(others)
        if held_out:
            log.warning(
                "%d frame(s) of training scenes are held out by the scenes' own files, and are not trained on. "
                "split_by='frame' evaluates on them.",
                held_out,
            )
        if too_few:
            log.warning("%d training scene(s) have too few other frames for a clip, and are not trained on.", too_few)


class SplitByFrame(MultiViewSource):
    """A run is a frame. Each split takes its clips from its own frames of a scene, under some of those frames' rows.

    Evaluation uses every frame of its split, so it takes no stride, and each frame is a selector's anchor once.
    """

    group_name = "image"
    rows_span_groups = True

    def __init__(
        self,
        found: list[ChosenScene],
        options: ClipOptions,
        cache: Cache | None,
        given: bool,
        holdout_every: int | None,
    ) -> None:
        super().__init__(found, options, cache)
        scenes, lengths = [item.scene for item in self.scenes], self.lengths_of_scenes
        captures = scene_keys(scenes)
        self.groups = frame_keys(scenes)
        self.origins = np.repeat([item.origin for item in self.scenes], lengths)
        self.strata = np.repeat(np.unique(digests_of(captures), return_inverse=True)[1], lengths)
        self.stated_sides, self.has_own_val = frame_sides(scenes, captures, given, holdout_every)
        # A scene that has any training clip has `num_frames` training frames, and those must have rows enough.
        self._rows_per_frame = np.array(
            [math.ceil((x.sampling.clips_per_scene or 1) / options.num_frames) for x in self.scenes]
        )
        self.run_lengths = np.repeat(self._rows_per_frame, lengths)
        self._first_run, self._first_row = offsets_of(lengths), offsets_of(lengths * self._rows_per_frame)

    def shortest_scene(self, item: ChosenScene) -> int:
        return 1  # its images still count in the leak check

    def pools(self, sides: np.ndarray) -> Iterator[Pool]:
        unused, each_is_an_anchor = np.zeros(NOWHERE, np.int64), takes_anchor(self.options.selector)
        for number, item in enumerate(self.scenes):
            own, rows_each = sides[self._first_run[number] : self._first_run[number + 1]], self._rows_per_frame[number]
            for side in set(own.tolist()) - {NOWHERE}:
                if side == TRAIN:
                    frames = np.flatnonzero((own == side) & item.scene.trainable)
                    sampling = replace(item.sampling, to_the_end=True)
                    spare = sampling.spare_clips(len(frames))
                    clips = sampling.training_clips(len(frames)) + spare
                else:
                    frames, spare = np.flatnonzero(own == side), 0
                    sampling = replace(item.sampling, low=1, high=1, to_the_end=True)
                    clips = sampling.evaluation_clips(len(frames))
                    if clips and each_is_an_anchor:
                        clips = len(frames)
                if not clips:
                    unused[side] += 1
                    continue
                first_rows = self._first_row[number] + rows_each * frames
                rows = expand_runs(first_rows, np.full(len(frames), rows_each))
                used = rows[np.arange(clips) * len(rows) // clips]
                yield Pool(number, frames.astype(np.int32), used, sampling, spare)
        for side in np.flatnonzero(unused):
            log.warning(
                "%d scene(s) have too few %s frames for a clip of num_frames=%d, so those frames are not used.",
                unused[side],
                SPLITS[side],
                self.options.num_frames,
            )
