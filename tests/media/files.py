"""Generated pictures and videos."""

from fractions import Fraction

import av
import cv2
import numpy as np

from datamodules.media.store import FrameStore
from datamodules.tensors.images import as_arrays

SIZE = (64, 96)


def picture(number, size=SIZE):
    """A smooth picture that moves with `number`, and whose three channels differ."""
    rows, columns = np.indices(size)
    waves = [np.sin((columns + 2 * number) / 9), np.sin((rows - number) / 7), np.cos((rows + columns + number) / 11)]
    return (128 + 100 * np.dstack(waves)).astype(np.uint8)


def write_images(folder, count, suffix=".png", size=SIZE, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"{number}{suffix}" for number in range(count)]
    for number, name in enumerate(names):
        (folder / name).write_bytes(encoded(picture(first + number, size), suffix))
    return names


def encoded(rgb, suffix=".png"):
    return cv2.imencode(suffix, rgb[..., ::-1] if rgb.ndim == 3 else rgb)[1].tobytes()


def write_video(file, count=40, codec="libx264", options=None, ticks=None, muxer=None, pictures=None, size=SIZE):
    """`ticks` are the frames' times in thirtieths of a second."""
    with av.open(str(file), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, 30, options=options or {})
        context = stream.codec_context
        context.height, context.width, context.thread_count = *size, 1
        context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(pictures[number] if pictures else picture(number, size), "rgb24")
            frame.pts, frame.time_base = number if ticks is None else int(ticks[number]), Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


def played(file):
    """Every frame as PyAV gives it from start to end."""
    with av.open(str(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def read(store, tracks, frames, **options):
    """Frames as `(n, H, W, C)`."""
    blocks = store.read(np.broadcast_to(tracks, len(frames)), frames, **options)
    return np.concatenate(as_arrays(blocks)).transpose(0, 2, 3, 1)


def frames_of(track, frames=None, size=None):
    return read(FrameStore([track], size or track.size, None), 0, range(track.count) if frames is None else frames)
