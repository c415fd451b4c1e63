"""A faster way through the common kinds of PNG.

Most of the time of a PNG decoder goes to zlib. So the pixel data is inflated with ISA-L, which is more than twice as
fast, and handed to FFmpeg's decoder as a PNG that is not compressed, to undo the row filters.
"""

import struct
import threading

import av
import numpy as np
from isal import igzip_lib, isal_zlib

from datamodules.media.pixels import MAX_PIXELS
from datamodules.tensors.buffers import empty_array

PNG = b"\x89PNG\r\n\x1a\n"
LEAST_BYTES = 1 << 14
"""Smaller pictures gain nothing."""

_CHANNELS = {0: 1, 2: 3, 6: 4}
"""By colour type: grey, RGB and RGBA."""
_HEADER_END = 33
_MAX_STORED_BLOCK = 0xFFFF
_MAX_INFLATED_BYTES = 1 << 30
_END = b"\0\0\0\0IEND\xaeB`\x82"
_thread = threading.local()


def decode_png(content: bytes) -> np.ndarray | None:
    """The values as `(H, W)` or `(H, W, C)`, or None for a file that is unusual or damaged, and left to libpng."""
    if len(content) < _HEADER_END or content[8:16] != b"\0\0\0\rIHDR":
        return None
    width, height, bits, colour_type, *methods = struct.unpack_from(">2I5B", content, 16)
    if bits not in (8, 16) or colour_type not in _CHANNELS or any(methods) or width * height > MAX_PIXELS:
        return None
    channels = _CHANNELS[colour_type]
    row_bytes = width * channels * bits // 8
    size = height * (1 + row_bytes)  # each row starts with the number of its filter
    if not LEAST_BYTES <= size <= _MAX_INFLATED_BYTES or (compressed := _pixel_data(content)) is None:
        return None
    try:
        inflater = isal_zlib.decompressobj()
        rows = inflater.decompress(compressed, size + 1)
        if len(rows) != size or not inflater.eof or inflater.unused_data or max(rows[:: 1 + row_bytes]) > 4:
            return None
        packet = av.Packet(_uncompressed_png(content[:_HEADER_END], rows, compressed[-4:]))  # type: ignore[arg-type]
        packet.is_keyframe = True  # FFmpeg would add any other to the picture before it
        (frame,) = _decoder().decode(packet)
    except (igzip_lib.IsalError, av.FFmpegError, ValueError):  # type: ignore[misc]
        return None
    values = np.frombuffer(frame.planes[0], np.uint8).reshape(height, -1)[:, :row_bytes]  # type: ignore[call-overload]
    if bits == 16:
        values = values.view(">u2").astype(np.uint16)
    return values if channels == 1 else values.reshape(height, width, channels)


def _pixel_data(content: bytes) -> bytes | None:
    """The IDAT chunks joined, unless a chunk is damaged or names a transparent colour."""
    view, parts, at = memoryview(content), [], len(PNG)
    while at + 12 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        end = at + 8 + length
        if kind == b"IDAT":  # the zlib stream has a checksum of its own
            parts.append(view[at + 8 : end])
        elif kind == b"tRNS" or isal_zlib.crc32(view[at + 4 : end]).to_bytes(4) != content[end : end + 4]:
            return None
        elif kind == b"IEND":
            return b"".join(parts)
        at = end + 4
    return None


def _uncompressed_png(header: bytes, rows: bytes, checksum: bytes) -> np.ndarray:
    """A PNG whose zlib stream has stored blocks. The chunk's checksum is left at 0, since FFmpeg does not read it."""
    stream: list[bytes | memoryview] = [b"\x78\x01"]
    for start in range(0, len(rows), _MAX_STORED_BLOCK):
        block = memoryview(rows)[start : start + _MAX_STORED_BLOCK]
        stream += struct.pack("<?2H", start + len(block) == len(rows), len(block), len(block) ^ 0xFFFF), block
    stream.append(checksum)
    parts = [header, sum(map(len, stream)).to_bytes(4), b"IDAT", *stream, bytes(4), _END]
    png, at = empty_array([sum(map(len, parts))], np.uint8), 0
    for part in parts:
        png.data[at : at + len(part)] = part
        at += len(part)
    return png


def _decoder() -> av.VideoCodecContext:
    if not hasattr(_thread, "decoder"):
        _thread.decoder = av.CodecContext.create("png", "r")
        _thread.decoder.thread_count = 1
    return _thread.decoder
