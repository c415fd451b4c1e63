"""Where the pictures of a LeRobot dataset's episodes lie."""

import math
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from datamodules.core.errors import DataError
from datamodules.core.source import offsets_of
from datamodules.episodes.episode import DepthScale, Footage
from datamodules.episodes.formats.lerobot.metadata import Metadata, Record, real_number, whole_number
from datamodules.media.track import Size
from datamodules.media.video import video_header

DEPTH_CODES = 4095
DEPTH_DEFAULTS = {"video.depth_min": 0.01, "video.depth_max": 10.0, "video.shift": 3.5, "video.use_log": True}
DEPTH_UNITS = {"m": 1.0, "mm": 0.001}


def details_of(meta: Metadata, key: str) -> Record:
    """A camera's `info`, which older sets call `video_info`."""
    parts = [meta.features[key].get(name) for name in ("video_info", "info")]
    return {name: value for part in parts if isinstance(part, dict) for name, value in part.items()}


def is_depth(meta: Metadata, key: str) -> bool:
    details = details_of(meta, key)
    return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))


def image_depth_scale(meta: Metadata, key: str, is_float: bool) -> DepthScale:
    """With no `depth_unit`, floats are metres and integers are millimetres."""
    unit = details_of(meta, key).get("depth_unit") or ("m" if is_float else "mm")
    if not isinstance(unit, str) or unit not in DEPTH_UNITS:
        raise DataError(f"{meta.file}: {key} has depth_unit {unit!r} (valid: {', '.join(DEPTH_UNITS)}).")
    return DepthScale(DEPTH_UNITS[unit])


def _video_depth_scale(meta: Metadata, key: str) -> DepthScale:
    """Codes span the range of depths evenly, or evenly in the logarithm of depth plus a shift."""
    details = DEPTH_DEFAULTS | {name: value for name, value in details_of(meta, key).items() if value is not None}
    where = f"{meta.file}: {key}"
    low, high, shift = (real_number(where, details, f"video.{name}") for name in ("depth_min", "depth_max", "shift"))
    if high <= low or (details["video.use_log"] and low + shift <= 0):
        raise DataError(f"{where}: depths from {low} to {high} with a shift of {shift} are no range.")
    if not details["video.use_log"]:
        return DepthScale((high - low) / DEPTH_CODES, low)
    return DepthScale(math.log((high + shift) / (low + shift)) / DEPTH_CODES, math.log(low + shift), shift)


def _video_size(meta: Metadata, key: str, file: str) -> Size:
    """The size of the first video, since the declared one is sometimes stale.

    If that video is damaged, the error waits until it is read, because its episode may not be wanted.
    """
    try:
        return video_header(file).size
    except DataError:
        with suppress(KeyError, TypeError, ValueError):
            a, b, c = map(int, meta.features[key]["shape"])
            if min(a, b, c) > 0:
                return (a, b) if c in (1, 3) else (b, c)
        raise


class _Span(NamedTuple):
    """The seconds of a video file that belong to one episode."""

    start: float
    stop: float
    episode: int
    length: int
    where: str


def video_footage(
    meta: Metadata, key: str, files: list[str], listed: dict[int, tuple[str, Record]], lengths: dict[int, int]
) -> dict[int, Footage]:
    """For each episode, its part of the camera's video `files`."""
    size = _video_size(meta, key, files[0])
    depth = _video_depth_scale(meta, key) if is_depth(meta, key) else None
    if not meta.shared_files:
        return {n: Footage("video", meta.episode_path("video_path", n, key), size, {}, depth) for n in listed}
    spans: dict[str, list[_Span]] = defaultdict(list)
    for number, (where, record) in listed.items():
        start = real_number(where, record, f"videos/{key}/from_timestamp")
        stop = real_number(where, {f"videos/{key}/to_timestamp": start} | record, f"videos/{key}/to_timestamp")
        spans[_video_file(meta, key, files, where, record)].append(_Span(start, stop, number, lengths[number], where))
    footage = {}
    for file, parts in spans.items():
        for number, options in _places_in(file, sorted(parts), meta.fps).items():
            footage[number] = Footage("video", file, size, options, depth)
    return footage


def _places_in(file: str, spans: list[_Span], fps: float) -> dict[int, Record]:
    """For each episode of a video, the options by which an `EpisodeVideo` finds its frames.

    LeRobot adds up rounded durations, so in a long file the spans drift, though each follows the one before and has
    the right length. The episodes' frames are then found by counting rows.
    """
    firsts = offsets_of([span.length for span in spans])
    stated = np.array([(span.start, span.stop) for span in spans]).ravel() * fps
    drift = stated - np.column_stack([firsts[:-1], firsts[1:]]).ravel()  # in frames, at each start and stop in turn
    if np.abs(np.diff(drift, prepend=0)).max() < 0.5 <= np.abs(drift).max():
        return {span.episode: {"counted": [int(firsts[n]), int(firsts[-1])]} for n, span in enumerate(spans)}
    spans = _apart(file, spans, fps)
    last = {"last_episode": spans[-1].episode, "last_time": spans[-1].start + (spans[-1].length - 1) / fps}
    return {span.episode: {"span": [span.start, span.stop], **last} for span in spans}


def _video_file(meta: Metadata, key: str, files: list[str], where: str, record: Record) -> str:
    """Some writers leave out the columns that name the file. That is safe only where there is one."""
    if f"videos/{key}/file_index" not in record and len(files) == 1:
        return files[0]
    chunk, number = (whole_number(where, record, f"videos/{key}/{name}") for name in ("chunk_index", "file_index"))
    return meta.path("video_path", chunk, number, key)


def _apart(file: str, spans: list[_Span], fps: float) -> list[_Span]:
    """Checks that each span has room for its episode's rows, and that no two share a frame.

    A span is one frame short where its writer took `to_timestamp` for the time of the last frame.
    """
    for span in spans:
        frames = round(span.stop * fps) - round(span.start * fps)
        if round(span.start * fps) < 0 or (span.stop != span.start and frames < span.length - 1):
            raise DataError(
                f"{span.where}: has {span.length:,} rows, which do not fit from {span.start:.3f} s to "
                f"{span.stop:.3f} s of {file}. Its pictures could be paired with the wrong actions."
            )
    spans = [span._replace(stop=max(span.stop, span.start + span.length / fps)) for span in spans]
    for span, following in pairwise(spans):
        if max(round(span.stop * fps), round(span.start * fps) + span.length) > round(following.start * fps):
            raise DataError(
                f"{following.where}: starts at {following.start:.3f} s of {file}, but episode {span.episode} lasts "
                f"until {span.stop:.3f} s. Their pictures could be paired with the wrong actions."
            )
    return spans
