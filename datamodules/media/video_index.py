"""Which packet of a video holds which frame, by the container's own timestamps."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from numpy.typing import ArrayLike

from datamodules.core.errors import DataError, reading
from datamodules.core.storage.digests import stamp
from datamodules.media.pixels import Header, Size, checked_size
from datamodules.media.recent import Recent

MAX_INDEX_BYTES = 1 << 29
"""The memory for the indices of all videos, which is enough for about 11 million frames."""

_NO_KEYFRAME, _CLOSED, _OPEN = range(3)
_SELF_CONTAINED = ("h264", "hevc", "av1", "vp9")
_COLOUR_FIELDS = ("color_range", "colorspace", "color_primaries", "color_trc")
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
"""The EXIF orientation for the top left corner of a display matrix."""


@dataclass(frozen=True)
class Codec:
    """What a decoder must be told. Videos that agree in it can share decoders."""

    name: str
    extradata: bytes | None
    size: Size
    colour: tuple[tuple[str, Any], ...]
    reorders: bool
    """Whether any frame is decoded before one that is shown earlier."""
    stops_at_faults: bool
    """Whether the decoder stops at every fault. H.264 finds some in any open GOP whose start it did not see."""


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """The packets of a video, in the order in which they are decoded, and its frames, in the order shown."""

    file: str
    version: list[int]
    """The file's size and modification time."""
    codec: Codec
    direct: bool
    """Whether a packet is just the bytes at its position, so that reading it needs no demuxer."""
    seconds_per_tick: float
    ticks: np.ndarray
    """The timestamp of each packet."""
    positions: np.ndarray
    sizes: np.ndarray
    frame_of: np.ndarray
    """The frame that each packet holds. Those that an edit list hides are below 0, or from `count` on."""
    packet_of: np.ndarray
    """The packet that holds each frame."""
    start_of: np.ndarray
    """For each frame, the packet of the keyframe from which it is decoded."""

    @property
    def count(self) -> int:
        return len(self.packet_of)

    @property
    def header(self) -> Header:
        return video_header(self.file)

    @cached_property
    def times(self) -> np.ndarray:
        """The seconds from the first frame to each."""
        ticks = self.ticks[self.packet_of]
        return (ticks - ticks[0]) * self.seconds_per_tick

    def nearest(self, seconds: ArrayLike) -> np.ndarray:
        """The frame that is nearest to each time."""
        times = self.times
        return np.searchsorted((times[:-1] + times[1:]) / 2, seconds)

    def frames_with(self, frame: int) -> range:
        """The frames that are decoded from the same keyframe as `frame`."""
        start = self.start_of[frame]
        return range(self.start_of.searchsorted(start), self.start_of.searchsorted(start, "right"))


def open_video(file: str) -> tuple[InputContainer, VideoStream]:
    """The container and its first video stream. A playlist that poses as a video cannot reach the network."""
    container = av.open(f"file:{file}", options={"protocol_whitelist": "file"})
    if not container.streams.video or container.streams.video[0].codec_context is None:
        container.close()
        raise DataError(f"{file}: holds no video of a known codec.")
    return container, container.streams.video[0]


def reading_video(file: str) -> Any:
    return reading(file, "a video; is it damaged or cut short?", av.FFmpegError)


def video_header(file: str | Path) -> Header:
    """The size of a video's frames, and its rotation flag as an EXIF orientation."""
    file = os.fspath(file)
    with reading_video(file):
        container, stream = open_video(file)
        with container:
            size = checked_size(file, stream.codec_context.height, stream.codec_context.width)
            stream.codec_context.thread_count = 1
            first = next(container.decode(stream), None)  # the flag comes with the frames
    matrix = first and first.side_data.get("DISPLAYMATRIX")
    if not matrix:
        return Header(size)
    corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
    return Header(size, _ORIENTATIONS.get(tuple(np.rint(corner / max(1, np.abs(corner).max()))), 1))


_indices: Recent[VideoIndex] = Recent(MAX_INDEX_BYTES, lambda index: 2048 + 48 * len(index.ticks))


def video_index(file: str | Path) -> VideoIndex:
    """The index of a video as the file is now. Making it reads every packet, and decodes none."""
    name = os.fspath(file)
    with reading_video(name):
        now = stamp(name)
        return _indices.get((name, *now), lambda: _make_index(name, now[:2]))


def timestamp(packet: av.Packet) -> int | None:
    """When a packet's frame is shown. AVI states only when it is decoded."""
    return packet.dts if packet.pts is None else packet.pts


def _make_index(file: str, version: list[int]) -> VideoIndex:
    container, stream = open_video(file)
    with container:
        context = stream.codec_context
        size = checked_size(file, context.height, context.width)
        colour = tuple((field, getattr(context, field)) for field in _COLOUR_FIELDS)
        name, extradata = context.name, context.extradata
        keyframe_kind = partial(_h264_keyframe, extradata or b"") if name == "h264" else lambda packet: _CLOSED
        direct = "mp4" in container.format.name and context.codec.canonical_name in _SELF_CONTAINED
        seconds_per_tick = float(stream.time_base or 0)
        packets = [
            (timestamp(x), x.pos or 0, x.size, x.is_keyframe and keyframe_kind(x), x.is_discard, x.is_corrupt)
            for x in container.demux(stream)
            if x.size
        ]
        if any(packet[0] is None for packet in packets) or (container.format.name == "avi" and context.has_b_frames):
            raise DataError(f"{file}: does not state when each frame is shown. Convert it to MP4.")
    ticks, positions, sizes, keys, hidden, corrupt = np.array(packets, np.int64).reshape(-1, 6).T
    hidden[: (keys > 0).argmax()] = True  # a recording that starts before its first keyframe cannot show those frames
    if hidden.all():
        raise DataError(f"{file}: holds no frames.")
    order = np.argsort(ticks, kind="stable").astype(np.int32)
    frame_of, packet_of = _number_frames(order, hidden[order].astype(bool))
    if corrupt.any():
        raise DataError(f"{file}: frame {frame_of[corrupt.argmax()]:,} is incomplete. The video is cut short.")
    # A frame that follows a keyframe in the file but is shown before it needs the keyframe before that one.
    keyframes = np.flatnonzero(keys).astype(np.int32)
    latest = np.searchsorted(np.maximum.accumulate(frame_of[keyframes]), np.arange(len(packet_of)), "right")
    start_of = np.concatenate([np.zeros(1, np.int32), keyframes])[latest]
    if (start_of > packet_of).any():
        raise DataError(f"{file}: has timestamps that jump back, so the order of its frames is unknown.")
    arrays = ticks.copy(), positions.copy(), sizes.astype(np.int32), frame_of, packet_of, start_of
    codec = Codec(
        name,
        extradata,
        size,
        colour,
        reorders=bool((np.diff(ticks) < 0).any()),
        stops_at_faults=not (keys == _OPEN).any(),
    )
    return VideoIndex(file, version, codec, direct, seconds_per_tick, *arrays)


def _h264_keyframe(extradata: bytes, packet: av.Packet) -> int:
    """What a packet is that the container calls a keyframe.

    A stream with intra refresh gives that name to frames that hold only a strip of the picture.
    """
    for unit in _h264_units(extradata, memoryview(packet)):
        if len(unit) > 1 and unit[0] & 31 == 5:  # an IDR slice
            return _CLOSED
        if len(unit) > 1 and unit[0] & 31 == 1:  # another slice, which is intra if its type is 7 or 2
            return _OPEN if unit[1] == 0b1000_1000 or unit[1] >> 4 == 0b1011 else _NO_KEYFRAME
    return _CLOSED


def _h264_units(extradata: bytes, content: memoryview) -> Iterator[bytes]:
    """The first two bytes of each NAL unit. In MP4 and Matroska a length goes before it, and elsewhere a start code."""
    if not extradata.startswith(b"\1") or len(extradata) < 5:
        yield from (bytes(content[x.end() : x.end() + 2]) for x in re.finditer(b"\0\0\1", content))
        return
    width, at = (extradata[4] & 3) + 1, 0
    while length := int.from_bytes(content[at : at + width]):
        yield bytes(content[at + width : at + width + 2])
        at += width + length


def _number_frames(order: np.ndarray, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`frame_of` and `packet_of`, given the packets in the order of their timestamps and which of those are hidden."""
    lead_in = int(hidden.argmin())
    others, others_hidden = order[lead_in:], hidden[lead_in:]
    shown = others[~others_hidden]
    frame_of = np.empty(len(order), np.int32)
    frame_of[np.concatenate([order[:lead_in], shown, others[others_hidden]])] = np.arange(len(order)) - lead_in
    return frame_of, shown
