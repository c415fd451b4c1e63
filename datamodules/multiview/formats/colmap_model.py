"""The cameras, images and rig frames of a COLMAP model, from its text or binary files. 3D points are passed over."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from datamodules.core.errors import DataError, reading
from datamodules.multiview.formats.files import read_lines

# The parameters of each camera model, in the order of the models' numbers in a binary file.
PARAMETERS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "FOV": None,
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": None,
    "RAD_TAN_THIN_PRISM_FISHEYE": None,
    "SIMPLE_DIVISION": None,
    "DIVISION": None,
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "EUCM": None,
    "EQUIRECTANGULAR": None,
}
MAX_NAME_BYTES = 4096
POINT_BYTES = 24
CAMERA_SENSOR = 0


class ModelCamera(NamedTuple):
    model: str
    height: int
    width: int
    parameters: dict[str, float]


class ModelImage(NamedTuple):
    """`pose` is world to camera, as `qw qx qy qz tx ty tz`."""

    id: int
    name: str
    camera: int
    pose: Sequence[float]


class RigFrame(NamedTuple):
    """The images that the cameras of one rig took at one moment."""

    rig: int
    images: list[int]


def _parameter_names(file: Path, model: str) -> list[str]:
    names = PARAMETERS.get(model)
    if names is None:
        raise DataError(
            f"{file}: the distortion of camera model {model} cannot be removed here. Undistort the images first, "
            "with `colmap image_undistorter`."
        )
    return names.split()


class _Binary:
    """Little-endian records. Every read is checked against the file's end, so a wild count allocates nothing."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream, self.size = stream, os.fstat(stream.fileno()).st_size

    def take(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.stream.read(struct.calcsize(f"<{layout}")))

    def records(self) -> range:
        (count,) = self.take("Q")
        if count > self.size:
            raise EOFError(f"it declares {count:,} records")
        return range(count)

    def name(self) -> str:
        start = self.stream.tell()
        name, end, _ = self.stream.read(MAX_NAME_BYTES).partition(b"\0")
        if not end:
            raise EOFError("an image's name has no end")
        self.stream.seek(start + len(name) + 1)
        return os.fsdecode(name)

    def skip(self, count: int) -> None:
        if self.stream.tell() + count > self.size:
            raise EOFError("it ends within an image's points")
        self.stream.seek(count, os.SEEK_CUR)


@contextmanager
def _binary(file: Path) -> Iterator[_Binary]:
    with reading(file, "a COLMAP file; is it cut short?", struct.error), file.open("rb") as stream:
        yield _Binary(stream)


def read_cameras(file: Path) -> dict[int, ModelCamera]:
    cameras = {}
    if file.suffix == ".bin":
        with _binary(file) as data:
            for _ in data.records():
                camera, number, width, height = data.take("IiQQ")
                model = dict(enumerate(PARAMETERS)).get(number, f"number {number}")
                names = _parameter_names(file, model)
                parameters = dict(zip(names, data.take(f"{len(names)}d"), strict=True))
                cameras[camera] = ModelCamera(model, height, width, parameters)
        return cameras
    for line, fields in read_lines(file):
        with reading(f"{file}: line {line}", "CAMERA_ID MODEL WIDTH HEIGHT PARAMS"):
            camera, model, width, height, *values = fields
            names = _parameter_names(file, model.upper())
            if len(values) != len(names):
                raise ValueError(f"{model} has {len(names)} parameters, not {len(values)}")
            parameters = dict(zip(names, map(float, values), strict=True))
            cameras[int(camera)] = ModelCamera(model.upper(), int(height), int(width), parameters)
    return cameras


def _is_points_line(fields: list[str]) -> bool:
    """Whether a line, cut at its first nine gaps, is `X Y POINT3D_ID` any number of times."""
    ids = [*fields[2:9:3], fields[-1].rsplit(None, 1)[-1]]
    whole_triples = len(fields) % 3 == 0 if len(fields) < 10 else len(fields[9].split(None, 2)) == 3
    return whole_triples and all(point.removeprefix("-").isdecimal() for point in ids)


def read_images(file: Path) -> list[ModelImage]:
    images = []
    if file.suffix == ".bin":
        with _binary(file) as data:
            for _ in data.records():
                image, *pose, camera = data.take("I7dI")
                images.append(ModelImage(image, data.name().replace("\\", "/"), camera, pose))
                data.skip(POINT_BYTES * data.take("Q")[0])
        return images
    # An image's second line lists its points. It may be empty, and editors then drop or double it.
    points_may_follow = False
    with reading(file, "UTF-8 text"), file.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
        for line, text in enumerate(lines, 1):
            fields = text.strip().split(None, 9)
            if not fields or fields[0].startswith("#"):
                continue
            if points_may_follow and _is_points_line(fields):
                points_may_follow = False
                continue
            with reading(f"{file}: line {line}", "IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME"):
                if len(fields) < 10:
                    raise ValueError(f"it has {len(fields)} fields")
                pose = [float(field) for field in fields[1:8]]
                images.append(ModelImage(int(fields[0]), fields[9].replace("\\", "/"), int(fields[8]), pose))
            points_may_follow = True
    return images


def read_frames(file: Path) -> list[RigFrame]:
    """The frames of a model that has them, as since COLMAP 3.12."""
    frames = []
    if not file.exists():
        return []
    if file.suffix == ".bin":
        with _binary(file) as data:
            for _ in data.records():
                _, rig, *_, count = data.take("II7dI")
                sensors = [data.take("iIQ") for _ in range(count)]
                frames.append(RigFrame(rig, [image for kind, _, image in sensors if kind == CAMERA_SENSOR]))
        return frames
    for line, fields in read_lines(file):
        with reading(f"{file}: line {line}", "FRAME_ID RIG_ID RIG_FROM_WORLD NUM_DATA_IDS DATA_IDS", IndexError):
            if len(fields) != 10 + 3 * int(fields[9]):
                raise ValueError(f"it has {len(fields)} fields")
            kinds_and_ids = zip(fields[10::3], fields[12::3], strict=True)
            images_taken = [int(image) for kind, image in kinds_and_ids if kind.upper() == "CAMERA"]
            frames.append(RigFrame(int(fields[1]), images_taken))
    return frames
