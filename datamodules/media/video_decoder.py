"""Decoders that go to any frame of an indexed video, and a bounded pool of them."""

import io
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import av
from av.video.frame import VideoFrame
from av.video.reformatter import VideoReformatter

from datamodules.core.errors import DataError
from datamodules.media.video_index import VideoIndex, open_video, reading_video, timestamp

MAX_IDLE_DECODERS = 32
MAX_IDLE_PIXELS = 1 << 24
"""The frame sizes of all idle decoders together. Each holds several frames."""
SHORT_WAY = 4
"""Packets. A decoder that has come no further from its keyframe has no position worth keeping."""


class Decoder:
    """Feeds packets to a codec. It remembers where it stopped, and goes on from there if that is the shorter way."""

    def __init__(self, index: VideoIndex) -> None:
        self.index, self.reformatter = index, VideoReformatter()
        self._set_up()
        self._first_packet = self._next_packet = 0
        self._first_frame = 0
        """Frames before this one have been passed or dropped."""
        self._ready: dict[int, VideoFrame] = {}
        self._owed: set[int] = set()
        """Frames that the codec has been given and has not returned."""
        self._drained = True

    def _set_up(self) -> None:
        self._context = self._open()
        self._context.thread_count = 1
        codec = self.index.codec
        options: dict[str, Any] = {}
        if codec.stops_at_faults:
            options["err_detect"] = "explode+crccheck"
        if codec.reorders:  # where a stream does not say how far, H.264 would otherwise drop frames until it has learnt
            options["strict"] = "strict"
        self._context.options = options

    def close(self) -> None:
        """Closes any file that is open."""

    def _open(self) -> av.VideoCodecContext:
        raise NotImplementedError

    def _read(self, number: int) -> av.Packet:
        raise NotImplementedError

    def can_read(self, index: VideoIndex) -> bool:
        """Whether this decoder suits a video."""
        return index is self.index

    @contextmanager
    def reading(self, index: VideoIndex) -> Iterator[None]:
        """Turns to a video for the length of the block."""
        yield

    @property
    def is_far_in(self) -> bool:
        return not self._drained and self._next_packet - self._first_packet > SHORT_WAY

    def distance_to(self, index: VideoIndex, frame: int) -> int | None:
        """How many packets lie between here and a frame, or None if it is better to start at its keyframe."""
        if index is not self.index or frame < self._first_frame:
            return None
        if frame in self._ready:
            return 0
        if self._drained or not self._first_packet <= index.start_of[frame] <= self._next_packet:
            return None
        return max(0, int(index.packet_of[frame]) + 1 - self._next_packet)

    def decode(self, frames: Sequence[int]) -> Iterator[VideoFrame]:
        """The chosen frames of the video, which do not descend."""
        for frame, following in zip(frames, [*frames[1:], None], strict=True):
            if self.distance_to(self.index, frame) is None:
                self._start_at(int(self.index.start_of[frame]))
            self._first_frame = frame
            self._ready = {number: picture for number, picture in self._ready.items() if number >= frame}
            while frame not in self._ready or self._awaits_reference_of(frame):
                self._advance(frame, following)
            yield self._ready[frame]

    def _awaits_reference_of(self, frame: int) -> bool:
        """A frame that is decoded earlier and shown later may yet turn out to be corrupt, and this one with it."""
        packet_of = self.index.packet_of
        return any(packet_of[owed] < packet_of[frame] for owed in self._owed)

    def _start_at(self, packet: int) -> None:
        self._context.flush_buffers()
        self._first_packet = self._next_packet = packet
        self._ready, self._owed, self._drained = {}, set(), False

    def _advance(self, frame: int, following: int | None) -> None:
        index, number = self.index, self._next_packet
        if self._drained:
            raise self._damaged(min(self._owed, default=frame), "the decoder gives no picture for it")
        # A codec holds frames back to reorder them. Draining it gets them sooner, but loses its position.
        goes_on = self.is_far_in or (following is not None and index.start_of[following] <= number)
        if number == len(index.frame_of) or (number > index.packet_of[frame] and not goes_on):
            self._drained = True
            self._send(None, frame)
            return
        self._next_packet += 1
        held = int(index.frame_of[number])
        if held < index.frame_of[self._first_packet] <= frame:
            return  # it is shown before the keyframe, and refers to frames that were not decoded
        packet = self._read(number)
        packet.pts = packet.dts = held
        # Only in H.264 is a frame that is marked as unreferenced never needed for another.
        may_skip = held < frame and index.codec.name == "h264"
        self._context.skip_frame = "NONREF" if may_skip else "DEFAULT"
        if not may_skip and 0 <= held < index.count:
            self._owed.add(held)
        self._send(packet, held)

    def _send(self, packet: av.Packet | None, frame: int) -> None:
        try:
            pictures = self._context.decode(packet)
        except av.FFmpegError as error:
            raise self._damaged(frame, error.strerror) from error
        for picture in pictures:
            number = -1 if picture.pts is None else picture.pts
            if picture.is_corrupt:
                raise self._damaged(number, "the decoder marks it as corrupt")
            self._owed.discard(number)
            if self._owed and min(self._owed) < number:
                raise self._damaged(min(self._owed), "the decoder gives no picture for it")
            if number >= self._first_frame:
                self._ready[number] = picture

    def _damaged(self, frame: int, cause: str | None) -> DataError:
        return DataError(f"{self.index.file}: frame {max(frame, 0):,} cannot be decoded ({cause}). It is damaged.")


class DirectDecoder(Decoder):
    """Reads packets straight from their positions. It serves any video of its codec, and keeps no file open."""

    def _open(self) -> av.VideoCodecContext:
        codec = self.index.codec
        context = av.CodecContext.create(codec.name, "r")
        assert isinstance(context, av.VideoCodecContext)
        context.extradata = codec.extradata
        for field, value in codec.colour:
            setattr(context, field, value)
        return context

    def can_read(self, index: VideoIndex) -> bool:
        return index.direct and index.codec == self.index.codec

    @contextmanager
    def reading(self, index: VideoIndex) -> Iterator[None]:
        if index is not self.index:
            self.index, self._ready, self._drained = index, {}, True
        with io.FileIO(index.file) as self._file:
            yield

    def _read(self, number: int) -> av.Packet:
        # A packet that is made from a size has the zeroed padding that codecs read into.
        packet = av.Packet(int(self.index.sizes[number]))
        self._file.seek(self.index.positions[number])
        if self._file.readinto(packet) != packet.size:
            raise self._damaged(self.index.frame_of[number], "the file ends before it")
        return packet


class DemuxingDecoder(Decoder):
    """Reads packets through the container, which it keeps open."""

    def _open(self) -> av.VideoCodecContext:
        self._container, self._stream = open_video(self.index.file)
        self._packets, self._upcoming = self._demux(), 0
        return self._stream.codec_context

    def close(self) -> None:
        self._container.close()

    def _demux(self) -> Iterator[av.Packet]:
        return (packet for packet in self._container.demux(self._stream) if packet.size)

    def _start_at(self, packet: int) -> None:
        """Some containers seek roughly, so this aims further and further back until it comes by the packet."""
        ticks, back = self.index.ticks, 0
        while back < packet:
            self._container.seek(int(ticks[packet - back]), stream=self._stream)
            packets = self._demux()
            found = next((x for x in packets if x.is_keyframe and (timestamp(x) or 0) >= ticks[packet]), None)
            if found is not None and timestamp(found) == ticks[packet]:
                self._packets, self._upcoming = chain([found], packets), packet
                break
            back = 4 * back + 4
        else:
            self.close()
            self._set_up()
        super()._start_at(packet)

    def _read(self, number: int) -> av.Packet:
        for packet in self._packets:
            self._upcoming += 1
            if self._upcoming > number:
                return packet
        raise self._damaged(self.index.frame_of[number], "the file ends before it")


class _Pool:
    """Idle decoders, the one used last at the end."""

    def __init__(self) -> None:
        self.start_empty()

    def start_empty(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Decoder] = []

    def take(self, index: VideoIndex, frame: int) -> Decoder:
        """The decoder that is nearest to a frame, else one that has no position to lose, else a new one."""
        with self._lock:
            if (decoder := self._nearest(index, frame) or self._spare(index)) is not None:
                self._idle.remove(decoder)
                return decoder
        return DirectDecoder(index) if index.direct else DemuxingDecoder(index)

    def _nearest(self, index: VideoIndex, frame: int) -> Decoder | None:
        distances = {decoder: decoder.distance_to(index, frame) for decoder in self._idle if decoder.index is index}
        on_the_way = {decoder: distance for decoder, distance in distances.items() if distance is not None}
        return min(on_the_way, key=on_the_way.__getitem__, default=None)

    def _spare(self, index: VideoIndex) -> Decoder | None:
        """The one used last is still in the processor's cache. If all have a position to lose, the oldest loses it."""
        for decoder in reversed(self._idle):
            if not decoder.is_far_in and decoder.can_read(index):
                return decoder
        suited = [decoder for decoder in self._idle if decoder.can_read(index)]
        return suited[0] if len(suited) >= MAX_IDLE_DECODERS // 2 else None

    def give_back(self, decoder: Decoder) -> None:
        height, width = decoder.index.codec.size
        with self._lock:
            self._idle.append(decoder)
            while len(self._idle) > max(2, min(MAX_IDLE_DECODERS, MAX_IDLE_PIXELS // (height * width))):
                self._idle.pop(0).close()


_pool = _Pool()
if hasattr(os, "register_at_fork"):  # an open container shares its file position with the parent
    os.register_at_fork(after_in_child=_pool.start_empty)


@contextmanager
def decoder_for(index: VideoIndex, frame: int) -> Iterator[Decoder]:
    """Lends a decoder that is about to be asked for `frame`. One that fails is not used again."""
    with reading_video(index.file):
        decoder = _pool.take(index, frame)
        try:
            with decoder.reading(index):
                yield decoder
        except BaseException:
            decoder.close()
            raise
    _pool.give_back(decoder)
