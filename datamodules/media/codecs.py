"""From the bytes of an image file to pixels. The format is told by the content, never by the name."""

import io
import re
from contextlib import suppress
from typing import IO, Any

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from datamodules.core.errors import DataError, reading
from datamodules.media.pixels import Header, Size, checked_size, resize, turn, turned_size
from datamodules.media.png import PNG, decode_png

JPEG, EXR = b"\xff\xd8\xff", b"\x76\x2f\x31\x01"
_END_OF_JPEG = b"\xff\xd9"
_BYTES_BEFORE_END = "extraneous bytes before marker 0xd9"
_HARMLESS = re.compile(r"Invalid SOS parameters|unknown JFIF|subsampling|extraneous bytes before marker 0x(?!d[0-79])")
"""What libjpeg says of the sloppy headers that some cameras write. Extra bytes within the picture's data are damage."""


def image_header(where: object, stream: IO[bytes]) -> Header:
    """The size and the orientation of an image, from the start of its file."""
    start = stream.read(len(PNG))
    stream.seek(0)
    if not start:
        raise DataError(f"{where}: is empty.")
    with reading(where, "an image", SyntaxError, RuntimeError, Image.DecompressionBombError):
        if start.startswith(EXR):
            low, high = _openexr(where).File(stream, header_only=True).header()["dataWindow"]
            return Header(checked_size(where, int(high[1]) - int(low[1]) + 1, int(high[0]) - int(low[0]) + 1))
        image: Image.Image
        if start.startswith(JPEG):  # `Image.open` has a limit of size that is below ours
            image = JpegImagePlugin.JpegImageFile(stream)
        elif start.startswith(PNG):
            image = PngImagePlugin.PngImageFile(stream)
        else:
            try:
                image = Image.open(stream)
            except Image.UnidentifiedImageError:
                raise DataError(
                    f"{where}: cannot be read as an image. It is damaged or of an unknown format."
                ) from None
        return Header(checked_size(where, image.height, image.width), _orientation(image))


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info:  # `getexif` would decode a whole PNG in search of it
        return 1
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def decode_colour(
    where: object, content: bytes, size: Size, *, upright: bool = False, on_white: bool = False
) -> tuple[np.ndarray, Size]:
    """RGB as uint8 at `size`, and the size that the picture had.

    With `upright` it is turned as its EXIF flag says. Transparency is dropped, or with `on_white` laid over white.
    """
    orientation = image_header(where, io.BytesIO(content)).orientation if upright else 1
    size = turned_size(size, orientation)
    if content.startswith(JPEG):
        picture, full_size = _decode_jpeg(where, content, size)
    else:
        picture = _as_rgb(where, decode_values(where, content), on_white)
        full_size = picture.shape[:2]
    return turn(resize(picture, size), orientation), turned_size(full_size, orientation)


def _decode_jpeg(where: object, content: bytes, size: Size | None) -> tuple[np.ndarray, Size]:
    """The picture, perhaps shrunk towards `size`, and its full size. Damage is refused."""
    with reading(where, "a JPEG image; is it damaged or cut short?"):
        try:
            return _decode_jpeg_strictly(content, size)
        except (ValueError, KeyError) as error:  # simplejpeg has no name for a rare chroma subsampling
            if _BYTES_BEFORE_END in str(error) and (found := _decode_without_padding(content, size)) is not None:
                return found
            is_unusual = isinstance(error, KeyError) or _HARMLESS.search(str(error))
            ends_in_zeros = content.endswith(bytes(64)) and not content.rstrip(b"\0").endswith(_END_OF_JPEG)
            if not is_unusual or ends_in_zeros:
                raise ValueError(error) from error
    picture = _as_rgb(where, _decode_with_opencv(where, content), on_white=False)
    return picture, picture.shape[:2]


def _decode_without_padding(content: bytes, size: Size | None) -> tuple[np.ndarray, Size] | None:
    """Some cameras put zeros before the end marker. They are no damage if the picture is whole without them."""
    data = content[: content.rfind(_END_OF_JPEG)].rstrip(b"\0")
    for own_zeros in range(3):
        with suppress(ValueError):
            return _decode_jpeg_strictly(data + bytes(own_zeros) + _END_OF_JPEG, size)
    return None


def _decode_jpeg_strictly(content: bytes, size: Size | None) -> tuple[np.ndarray, Size]:
    """Decodes at a half, a quarter or an eighth where that is no smaller than `size`."""
    height, width, _, subsampling = simplejpeg.decode_jpeg_header(content)
    least_height, least_width = size or (height, width)
    checked_size("its header", height, width)
    if subsampling not in ("444", "420", "Gray"):  # libjpeg would leave colour at half of the smaller size on one side
        least_height, least_width = 2 * least_height, 2 * least_width
    # A scale that does not divide both sides would add a part of a pixel at the edge, and so move the others.
    exact = (n for n in (8, 4, 2) if height % n == width % n == 0)
    scale = next((n for n in exact if height // n >= least_height and width // n >= least_width), 1)
    smaller = {"min_height": height // scale, "min_width": width // scale, "min_factor": scale} if scale > 1 else {}
    return simplejpeg.decode_jpeg(content, "RGB", strict=True, **smaller), (height, width)


def _as_rgb(where: object, image: np.ndarray, on_white: bool) -> np.ndarray:
    if image.dtype == np.uint16:
        image = (image >> 8).astype(np.uint8)
    if image.dtype != np.uint8:
        raise DataError(f"{where}: has {image.dtype} pixels. Colour must have 8 or 16 bits a channel.")
    if image.ndim == 2:
        return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
    if image.shape[2] == 3:
        return image
    colour = cv2.cvtColor(image, cv2.COLOR_RGBA2RGB)
    if on_white:
        alpha = cv2.cvtColor(cv2.extractChannel(image, 3), cv2.COLOR_GRAY2RGB)
        return cv2.bitwise_not(cv2.multiply(cv2.bitwise_not(colour), alpha, scale=1 / 255))
    return colour


def decode_values(where: object, content: bytes) -> np.ndarray:
    """The values as stored, of any type: `(H, W)`, or RGB or RGBA as `(H, W, C)`."""
    if content.startswith(JPEG):
        return _decode_jpeg(where, content, None)[0]
    if content.startswith(PNG) and (values := decode_png(content)) is not None:
        return values
    return _decode_exr(where, content) if content.startswith(EXR) else _decode_with_opencv(where, content)


def _decode_with_opencv(where: object, content: bytes) -> np.ndarray:
    image_header(where, io.BytesIO(content))  # which refuses a size that cannot be allocated
    with reading(where, "an image", cv2.error):
        image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if image is None:
        raise DataError(f"{where}: cannot be read as an image. It is damaged, cut short or of an unknown format.")
    if image.ndim == 2:
        return image
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB if image.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)


def _openexr(where: object) -> Any:
    try:
        import OpenEXR
    except ImportError:
        raise DataError(f"{where}: is an EXR image, which needs `pip install 'datamodules[exr]'`.") from None
    return OpenEXR


def _decode_exr(where: object, content: bytes) -> np.ndarray:
    """The channel named Z or depth, else R, G and B, else the only one."""
    image_header(where, io.BytesIO(content))
    with reading(where, "an EXR image", RuntimeError, IndexError):
        found = _openexr(where).File(io.BytesIO(content), separate_channels=True).channels()
        channels = {name: channel.pixels for name, channel in found.items() if name != "A"}
    depth = [name for name in channels if name.rpartition(".")[2].lower() in ("z", "depth")]
    if len(depth) == 1 or len(channels) == 1:
        return channels[(depth or list(channels))[0]]
    if len(channels) != 3:
        raise DataError(f"{where}: has the channels {', '.join(channels)}, and it is not clear which holds depth.")
    return np.dstack(list(channels.values()))


def as_depth(where: object, values: np.ndarray) -> np.ndarray:
    """One channel of uint16, or of float32 in which NaN, infinite and negative values are 0."""
    shape = values.shape
    if values.ndim == 3 and shape[2] in (1, 3, 4):
        first, *others = values.transpose(2, 0, 1)[:3]
        if values.dtype.kind in "fiu" and all(np.array_equal(first, other, equal_nan=True) for other in others):
            values = first
    if values.ndim != 2 or not values.size or values.dtype.kind not in "fiu" or values.itemsize == 1:
        raise DataError(
            f"{where}: has shape {shape} and type {values.dtype}. Depth is one channel, or three equal ones, of 16 "
            "bits or more."
        )
    if values.dtype.kind == "u" and values.itemsize == 2:
        return np.ascontiguousarray(values, np.uint16)
    with np.errstate(over="ignore"):
        depth = values.astype(np.float32, order="C")
    depth[~((depth > 0) & (depth < np.inf))] = 0
    return depth
