"""What may not be divided between splits: a room, a recording and its copies, or with `split_by="frame"` an image."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from datamodules.core.errors import reading
from datamodules.core.sides import NOWHERE, TEST, TRAIN, VAL
from datamodules.core.source import offsets_of
from datamodules.core.splitting.recordings import digests_of
from datamodules.multiview.checked import CheckedScene, CheckedView, Names

SAMPLE_BYTES = 1 << 14
_DOWNSCALED = re.compile(r"(?<=/images)_\d+(?=/)")


def _digest(*parts: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(b"\0".join(parts))


def _joined(keys: Sequence[Sequence[str]], votes: Sequence[int] | None = None) -> np.ndarray:
    """Given several keys for each item: one key for all items that share a digest, even by way of other items.

    It is the first key of the item with the most `votes`, and among those the one with the least digest, so that
    names decide only between keys of one digest.
    """
    firsts, flat = np.array([own[0] for own in keys]), np.array([key for own in keys for key in own])
    counts = [len(own) for own in keys]
    digests, digest_of_key = np.unique(digests_of(flat), return_inverse=True)
    digest_of_first = digest_of_key[offsets_of(counts)[:-1]]
    links = coo_array((np.ones(len(flat)), (np.repeat(digest_of_first, counts), digest_of_key)), (len(digests),) * 2)
    group = connected_components(links, directed=False)[1][digest_of_first]
    order = np.lexsort((firsts, digest_of_first, np.negative(votes or [0] * len(keys)), group))
    best = order[np.diff(group[order], prepend=-1) != 0]
    return firsts[best][group]


def scene_keys(scenes: Sequence[CheckedScene]) -> np.ndarray:
    """The group of each scene. Where copies join rooms, the one with the most scans stands for them all."""
    keys = [
        [*_room_keys(scene), scene.key, *links] for scene, links in zip(scenes, _links_by_image(scenes), strict=True)
    ]
    scans = Counter(own[0] for scene, own in zip(scenes, keys, strict=True) if scene.room is not None)
    return _joined(keys, [scans[own[0]] for own in keys])


def _room_keys(scene: CheckedScene) -> list[str]:
    """A room's name joins its scans. It is also the room's key, unless the format has one that survives a rename."""
    if scene.room is None:
        return []
    by_name = f"{scene.room}#{_digest(b'room', os.fsencode(scene.room))}"
    return [scene.room_key or by_name, by_name]


def _links_by_image(scenes: Sequence[CheckedScene]) -> list[list[str]]:
    """For each scene that shares its folder, or that of its images, with another recording: a key for each image file.

    Two files that list some of the same images thereby become one group, whatever their poses.
    """
    in_folder: defaultdict[str, list[int]] = defaultdict(list)
    for number, scene in enumerate(scenes):
        if scene.views[0].colour.storage == "files":
            first_image = _image_file(scene.folder, Names(scene.views[0].colour.content)[0])
            for folder in {scene.folder, first_image.rpartition(os.sep)[0]}:
                in_folder[folder].append(number)
    links: list[list[str]] = [[] for _ in scenes]
    for numbers in in_folder.values():
        if len({scenes[number].key for number in numbers}) > 1:
            for number in numbers:
                files = _image_files(scenes[number].folder, scenes[number].views[0])
                links[number] = [f"#{_digest(os.fsencode(file))}" for file in files]
    return links


def _image_file(folder: str, name: str) -> str:
    return os.path.normpath(os.path.join(folder, name))  # noqa: PTH118 (one call a frame)


def _image_files(folder: str, view: CheckedView) -> list[str]:
    return [_image_file(folder, name) for name in Names(view.colour.content)]


def _file_digest(file: str) -> str:
    """A file's length and the bytes at its middle, which tell pictures apart without reading them whole."""
    with reading(file, "a file"), open(file, "rb", buffering=0) as stream:  # noqa: PTH123 (one call a frame)
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(0, size - SAMPLE_BYTES) // 2)
        return _digest(b"%d" % size, stream.read(SAMPLE_BYTES))


def _image_keys(folder: str, view: CheckedView, in_rig: bool) -> list[str]:
    pictures, count = view.colour, len(view.poses)
    if pictures.storage == "video":
        video = _file_digest(file := str(Path(folder, Names(pictures.content)[0])))
        return [f"{Path(file).name}:{frame}#{_digest(video.encode(), b'%d' % frame)}" for frame in range(count)]
    if pictures.storage == "array":
        names = list(map(str, range(count)))
        digests = [_digest(picture.tobytes()) for picture in pictures.content]
    else:
        names = _image_files(folder, view)
        digests = list(map(_file_digest, names))

    # Different files with the same bytes are different images if their poses differ, as of a blank wall. In a rig
    # they are in any case, since one fixed camera may see nothing move while the others do.
    alike: defaultdict[str, list[int]] = defaultdict(list)
    for frame, digest in enumerate(digests):
        alike[digest].append(frame)
    for frames in alike.values():
        marks = {x: b"%d" % x if in_rig else view.poses[x].astype("<f4").tobytes() for x in frames}
        if len({names[x] for x in frames}) > 1 and len(set(marks.values())) > 1:
            for frame, mark in marks.items():
                digests[frame] = _digest(digests[frame].encode(), mark)
    return [f"{name.rpartition(os.sep)[2]}#{digest}" for name, digest in zip(names, digests, strict=True)]


def _links_by_place(scene: CheckedScene) -> list[list[str]]:
    """For each frame, a key for the path and the pose of each of its images. `images_4/` counts as `images/`.

    These join what its bytes do not: a downscaled or re-encoded image, and one that looks like others.
    """
    links: list[list[str]] = [[] for _ in range(len(scene))]
    for view in scene.views:
        if view.colour.storage == "files":
            files = _image_files(os.path.realpath(scene.folder), view)
            for own, file, pose in zip(links, files, view.poses.astype("<f4"), strict=True):
                place = _DOWNSCALED.sub("", file.rpartition(".")[0] or file)
                own.append(f"#{_digest(os.fsencode(place), pose.tobytes())}")
    return links


def frame_keys(scenes: Sequence[CheckedScene]) -> np.ndarray:
    """The group of each frame of each scene. Frames that have an image in common, in any view, are one group."""
    keys: list[list[str]] = []
    for scene in scenes:
        name = scene.key.rpartition("#")[0]
        images = zip(*(_image_keys(scene.folder, view, len(scene.views) > 1) for view in scene.views), strict=True)
        for own, links in zip(images, _links_by_place(scene), strict=True):
            keys.append([*(f"{name}/{key}" for key in own), *links])
    return _joined(keys)


def frame_sides(
    scenes: Sequence[CheckedScene], captures: np.ndarray, given: bool, holdout_every: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The side that each frame starts on, and whether its capture has a val set of its own.

    Test is what a capture's files name, or else every n-th frame, unless the user has `given` the splits. Frames that
    nothing names are in train, from which val is then cut.
    """
    named: defaultdict[str, set[int]] = defaultdict(set)
    for scene, capture in zip(scenes, captures.tolist(), strict=True):
        named[capture].update(np.unique(scene.sides).tolist())
    sides, has_own_val = [], []
    for scene, capture in zip(scenes, captures.tolist(), strict=True):
        own = np.where(scene.sides == NOWHERE, TRAIN, scene.sides).astype(np.uint8)
        if holdout_every and not given and TEST not in named[capture]:
            own[::holdout_every] = np.where(own[::holdout_every] == TRAIN, TEST, VAL)
        sides.append(own)
        has_own_val.append(np.full(len(own), VAL in named[capture]))
    return np.concatenate(sides), np.concatenate(has_own_val)
