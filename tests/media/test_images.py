import io
import os
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from datamodules import DataError
from datamodules.media.images import DepthFiles, ImageFiles, MaskFiles, read_header
from datamodules.media.pixels import resize
from datamodules.media.png import decode_png
from tests.core.storage.limits import little_memory
from tests.media.files import SIZE, encoded, frames_of, picture, write_images

NOISE = np.random.default_rng(0).integers(256, size=(*SIZE, 4), dtype=np.uint8)


def one(folder, content, name="a.png", size=None, kind=ImageFiles, **options):
    (folder / name).write_bytes(content)
    return frames_of(kind(folder, [name], **options), size=size)[0]


def saved(image, kind, **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *(("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
        *(("JPEG", mode) for mode in ("RGB", "L")),
        ("BMP", "RGB"),
    ],
)
def test_pixels_equal_pillows_whatever_the_name_says(tmp_path, kind, mode):
    content = saved(Image.fromarray(np.dstack([picture(0), NOISE[..., 0]])).convert(mode), kind)
    assert np.array_equal(one(tmp_path, content), Image.open(io.BytesIO(content)).convert("RGB"))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    size=st.tuples(st.integers(130, 200), st.integers(130, 200)),
    channels=st.sampled_from([1, 3, 4]),
    dtype=st.sampled_from([np.uint8, np.uint16]),
    filters=st.sampled_from([8, 16, 32, 64, 128, 248]),
    level=st.integers(0, 3),
)
def test_the_fast_way_through_a_png_gives_what_was_saved(size, channels, dtype, filters, level):
    values = np.random.default_rng(0).integers(40, size=(*size, channels)).cumsum(1).astype(dtype).squeeze()
    options = [cv2.IMWRITE_PNG_COMPRESSION, level]
    options += [cv2.IMWRITE_PNG_FILTER, filters] if hasattr(cv2, "IMWRITE_PNG_FILTER") else []
    content = cv2.imencode(".png", values if channels == 1 else values[..., [2, 1, 0, 3][:channels]], options)[1]
    assert np.array_equal(decode_png(content.tobytes()), values)
    content[len(content) // 2] ^= 1
    assert decode_png(content.tobytes()) is None


def test_sixteen_bits_and_transparency(tmp_path):
    assert np.array_equal(one(tmp_path, encoded(picture(0).astype(np.uint16) * 257)), picture(0))
    expected = 255 - (255.0 - NOISE[..., :3]) * NOISE[..., 3:] / 255
    assert np.abs(one(tmp_path, saved(Image.fromarray(NOISE), "PNG"), on_white=True) - expected).max() <= 0.5


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x[: len(x) // 3].ljust(len(x), b"\0"),
        lambda x: x[: len(x) // 2],
        lambda x: x[:2000] + x[3000:],
        lambda x: x[:20],
        lambda x: b"",
    ],
)
@pytest.mark.parametrize("size", [None, (16, 24)])
def test_damage_names_the_file(tmp_path, suffix, damage, size):
    names = write_images(tmp_path, 3, suffix)
    (tmp_path / names[1]).write_bytes(damage(encoded(NOISE[..., :3], suffix)))
    with pytest.raises(DataError, match=f"1{suffix}: "):
        frames_of(ImageFiles(tmp_path, names), size=size)


def test_padding_after_a_jpeg_is_no_damage(tmp_path):
    content = encoded(picture(0), ".jpg")
    assert np.array_equal(one(tmp_path, content + bytes(500)), one(tmp_path, content))


@pytest.mark.parametrize("progressive", [False, True])
def test_zeros_before_the_end_marker_are_damage_only_in_place_of_data(tmp_path, progressive):
    for number in range(5):
        content = saved(Image.fromarray(picture(number)), "JPEG", progressive=progressive)
        assert np.array_equal(one(tmp_path, content[:-2] + bytes(40) + content[-2:]), one(tmp_path, content))
        with pytest.raises(DataError, match="damaged"):
            one(tmp_path, content[:-100] + bytes(900) + content[-2:])


def test_a_shrunk_jpeg_with_422_subsampling_keeps_its_colours(tmp_path):
    stripes = np.tile(np.repeat(np.uint8([[200, 80, 80], [80, 130, 130]]), 8, 0), (64, 6, 1))
    content = saved(Image.fromarray(stripes), "JPEG", quality=95, subsampling=1)
    assert np.abs(one(tmp_path, content, size=(8, 12)).astype(int) - stripes[::8, ::8]).max() < 35


@pytest.mark.parametrize(("width", "height"), [(100_000, 100_000), (0, 5)])
def test_a_declared_size_is_checked_before_decoding(tmp_path, width, height):
    names, content = write_images(tmp_path, 2), bytearray(encoded(picture(0)))
    struct.pack_into(">2I", content, 16, width, height)
    struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    (tmp_path / names[1]).write_bytes(content)
    with little_memory(), pytest.raises(DataError, match=r"1\.png: "):
        frames_of(ImageFiles(tmp_path, names))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(height=st.integers(4, 60), width=st.integers(4, 80))
def test_shrinking_neither_aliases_nor_shifts(height, width):
    stripes = np.zeros((240, 320, 3), np.uint8)
    stripes[:, ::2] = 255
    assert np.abs(resize(stripes, (height, width)) / 255 - 0.5).max() < 0.12
    ramp = np.tile(np.arange(256, dtype=np.uint8)[:, None], (240, 1, 3))
    centres = (np.arange(width) + 0.5) * 256 / width - 0.5
    assert np.abs(resize(ramp, (height, width))[0, 1:-1, 0] - centres[1:-1]).max() <= 1.5


@pytest.mark.parametrize("full", [(64, 96), (67, 99)])
@pytest.mark.parametrize("size", [(8, 12), (16, 24), (20, 20), (32, 96)])
def test_a_jpeg_decoded_small_is_the_shrunk_picture(tmp_path, full, size):
    content = saved(Image.fromarray(picture(0, full)), "JPEG", quality=95, subsampling=0)
    expected = resize(one(tmp_path, content), size).astype(int)
    assert np.abs(one(tmp_path, content, size=size) - expected).mean() < 1.5


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_exif_flag_is_followed_when_asked(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = saved(Image.fromarray(picture(0)), kind, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    assert np.array_equal(one(tmp_path, content), Image.open(io.BytesIO(content)))
    assert np.array_equal(one(tmp_path, content, upright=True), upright)
    header = read_header(tmp_path / "a.png")
    assert (header, header.upright_size) == ((SIZE, orientation), upright.shape[:2])


def test_frames_of_several_sizes_load_only_when_allowed(tmp_path):
    names = write_images(tmp_path, 3, size=(32, 48))
    (tmp_path / names[1]).write_bytes(encoded(picture(1)))
    with pytest.raises(DataError, match=r"1\.png: has size \(64, 96\)"):
        frames_of(ImageFiles(tmp_path, names))
    assert np.array_equal(frames_of(ImageFiles(tmp_path, names, any_size=True))[1], picture(1))


def test_the_cheap_check_lists_missing_and_empty_files(tmp_path):
    names = write_images(folder := tmp_path / os.fsdecode(b"caf\xe9"), 4)
    (folder / names[1]).unlink()
    (folder / names[3]).write_bytes(b"")
    with pytest.raises(DataError, match=r"1\.png: is missing.\n.*3\.png: is empty"):
        ImageFiles(folder, names).check()
    assert np.array_equal(frames_of(ImageFiles(folder, names), [2])[0], picture(2))


def test_depth_in_sixteen_bits(tmp_path):
    depth = np.array([[0, 1500], [65535, 65534]], np.uint16)
    (tmp_path / "a.png").write_bytes(encoded(depth))
    (tmp_path / "b.png").write_bytes(encoded(np.dstack([depth] * 3)))
    np.savez(tmp_path / "c.npz", depth=depth.astype(">u2"))
    track = DepthFiles(tmp_path, [None, "a.png", "b.png", "c.npz"])
    assert not track.is_float
    assert frames_of(track)[..., 0].tolist() == [[[0, 0], [0, 0]], *[[[0, 1500], [0, 65534]]] * 3]


@pytest.mark.parametrize("channels", [["Z"], ["Y"], ["R", "G", "B", "A"], "npy", "tiff"])
def test_depth_in_floats(tmp_path, channels):
    depth, name = np.array([[2.5, np.nan, 1], [-1, np.inf, 2]], np.float32), f"a.{channels}"
    if channels == "npy":
        np.save(tmp_path / name, np.asfortranarray(depth[..., None].astype(np.float64)))
    elif channels == "tiff":
        cv2.imwrite(str(tmp_path / name), depth)
    else:
        exr, name = pytest.importorskip("OpenEXR"), "a.exr"
        exr.File({"type": exr.scanlineimage}, dict.fromkeys(channels, depth)).write(str(tmp_path / name))
    track = DepthFiles(tmp_path, [name])
    assert track.is_float
    assert frames_of(track)[0, ..., 0].tolist() == [[2.5, 0, 1], [0, 0, 2]]
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 30)
    with pytest.raises(DataError, match=name):
        frames_of(track)


@pytest.mark.parametrize("values", [NOISE[..., 0], NOISE[..., :3].astype(np.uint16)])
def test_a_picture_is_not_taken_for_depth(tmp_path, values):
    with pytest.raises(DataError, match=r"a\.png: .*Depth is one channel"):
        one(tmp_path, encoded(values), kind=DepthFiles)


def test_depth_of_two_types_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((2, 2), np.int32))
    np.save(tmp_path / "b.npy", np.ones((2, 2), np.float32))
    with pytest.raises(DataError, match=r"b\.npy: holds float32"):
        frames_of(DepthFiles(tmp_path, ["a.npy", "b.npy"]))


@pytest.mark.parametrize(("name", "value"), [("a.png", 1), ("a.png", 255), ("a.jpg", 255)])
def test_masks(tmp_path, name, value):
    mask = np.zeros(SIZE, np.uint8)
    mask[5:30, 11:50] = 1
    (tmp_path / name).write_bytes(encoded(mask * value, name[1:]))
    assert np.array_equal(frames_of(MaskFiles(tmp_path, [name, None]))[..., 0], [mask, np.ones(SIZE)])


def sloppy_scan_header(content):
    """As some phones write it, with 0 for the last coefficient."""
    at = content.index(b"\xff\xda") + 12
    return content[:at] + b"\0" + content[at + 1 :]


@pytest.mark.parametrize(
    "quirk",
    [
        sloppy_scan_header,
        lambda x: x.replace(b"JFIF\0\1", b"JFIF\0\3"),
        lambda x: x.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    ],
)
def test_a_sloppy_jpeg_header_is_no_damage(tmp_path, quirk):
    content = encoded(picture(0), ".jpg")
    assert np.array_equal(one(tmp_path, quirk(content)), one(tmp_path, content))
    with pytest.raises(DataError, match=r"a\.png: "):
        one(tmp_path, quirk(content)[:900].ljust(len(content), b"\0"))


@pytest.mark.parametrize("options", [{"progressive": True}, {"subsampling": 1}, {"mode": "CMYK"}])
def test_other_kinds_of_jpeg(tmp_path, options):
    content = saved(Image.fromarray(picture(0)).convert(options.get("mode", "RGB")), "JPEG", quality=95, **options)
    assert np.abs(one(tmp_path, content) - picture(0).astype(int)).mean() < 3
