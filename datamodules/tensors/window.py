"""Which frames of a sequence make a clip."""

from typing import Any


def valid_length(frames: int, temporal_ratio: int = 4) -> int:
    """The longest `k * temporal_ratio + 1` within `frames`, as a video autoencoder needs."""
    return max(0, frames - (frames - 1) % temporal_ratio)


def _count(name: str, value: Any, least: int) -> int:
    if not (value >= least and value % 1 == 0):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def temporal_window(frames: int, stride: int = 1, trim: int = 0, offset: float = 0.0, temporal_ratio: int = 4) -> range:
    """The places, among `frames`, of the frames to keep.

    Every `stride`-th frame is taken, then at most `trim` of those (0 for all), cut down to a valid length.
    `offset`, from 0 to 1, slides a trimmed window from the front to the very end. With no trim, or one
    longer than the sequence, the clip starts at the front.
    """
    strided, trim = range(0, frames, _count("frame_stride", stride, 1)), _count("frame_trim", trim, 0)
    if not 0 <= offset <= 1:
        raise ValueError(f"frame_offset must be a fraction from 0 to 1, not {offset!r}.")
    trimmed = 0 < trim <= len(strided)
    length = valid_length(trim if trimmed else len(strided), _count("temporal_ratio", temporal_ratio, 1))
    slack = len(strided) - length if trimmed else 0
    start = min(int(offset * (slack + 1)), slack)
    return strided[start : start + length]


def strided_fps(fps: Any, stride: int) -> Any:
    """The frame rate after striding: of a number, a tensor, a list of them, or None."""
    if isinstance(fps, list | tuple):
        return type(fps)(strided_fps(item, stride) for item in fps)
    return fps if fps is None or stride == 1 else fps / stride
