"""What the readers share: text files, matrices, and finding the images that a file lists."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.core.errors import DataError, Problems, log, reading
from datamodules.core.splitting.recordings import recording_key
from datamodules.core.storage.paths import is_stray
from datamodules.media.images import DepthFiles

MAX_TEXT_BYTES = 1 << 28
MAX_MATRIX_BYTES = 1 << 12

_SEPARATORS = str.maketrans(",;", "  ")


def names_in(folder: Path) -> list[str]:
    """What a folder holds, but for system files. A folder that is absent holds nothing."""
    if not folder.is_dir():
        return []
    with reading(folder, "a folder"):
        return [name for name in os.listdir(folder) if not is_stray(name)]  # noqa: PTH208 (pathlib is far slower)


def _read_bytes(file: Path) -> bytes:
    if file.stat().st_size > MAX_TEXT_BYTES:
        raise DataError(f"{file}: is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
    return file.read_bytes()


def read_json(file: Path) -> dict[str, Any]:
    with reading(file, "JSON"):
        content = json.loads(_read_bytes(file))
    if not isinstance(content, dict):
        raise DataError(f"{file}: must hold a JSON object.")
    return content


def split_fields(line: str) -> list[str]:
    """The fields of a line, whether spaces, tabs, commas or semicolons separate them."""
    return line.translate(_SEPARATORS).split()


def read_text(file: Path) -> str:
    with reading(file, "UTF-8 text"):
        return _read_bytes(file).decode("utf-8-sig")


def read_lines(file: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and the fields of each line that is neither blank nor a `#` comment."""
    for number, line in enumerate(read_text(file).splitlines(), 1):
        fields = split_fields(line)
        if fields and not fields[0].startswith("#"):
            yield number, fields


def read_matrix(file: str | Path, *shapes: tuple[int, int]) -> np.ndarray:
    """A text file of numbers, row by row, as whichever of `shapes` they fill."""
    with reading(file, "a matrix"), open(file, "rb", buffering=0) as stream:  # noqa: PTH123 (one call a frame)
        content = stream.read(MAX_MATRIX_BYTES + 1)
        if len(content) > MAX_MATRIX_BYTES:
            raise ValueError(f"it is longer than {MAX_MATRIX_BYTES:,} bytes")
        numbers = np.array([float(field) for field in split_fields(content.decode("utf-8-sig"))])
    for rows, columns in shapes:
        if len(numbers) == rows * columns:
            return numbers.reshape(rows, columns)
    wanted = " or ".join(f"{rows}x{columns}" for rows, columns in shapes)
    raise DataError(f"{file}: holds {len(numbers)} numbers, where a {wanted} matrix is needed.")


def read_intrinsics(file: Path) -> np.ndarray:
    """K from a text file that holds it as 3x3, or padded to 4x4."""
    return read_matrix(file, (3, 3), (4, 4))[:3, :3]


def read_pose_files(folder: str | Path, names: Sequence[str]) -> np.ndarray:
    """(N, 4, 4) from one text file a pose."""
    poses = np.tile(np.eye(4), (len(names), 1, 1))
    with Problems() as problems:
        for pose, name in zip(poses, names, strict=True):
            try:
                matrix = read_matrix(f"{folder}/{name}", (4, 4), (3, 4))
                pose[: len(matrix)] = matrix
            except DataError as error:
                problems.add(*error.problems)
    return poses


def key_from_pose_files(name: str, folder: Path, files: Sequence[str], image: str) -> tuple[str, list[Path]]:
    """A recording's key, and the few files that it depends on."""
    chosen = [files[frame] for frame in np.linspace(0, len(files) - 1, 4).astype(int)]
    key = recording_key(name, read_pose_files(folder, chosen), folder / image)
    return key, [folder / file for file in (*chosen, image)]


def as_poses(where: object, matrices: Any, count: int) -> np.ndarray:
    """`count` 4x4 or 3x4 matrices as a new array (count, 4, 4)."""
    with reading(where, "poses", TypeError, OverflowError):
        poses = np.array(matrices, np.float64)
    if poses.shape not in ((count, 4, 4), (count, 3, 4)):
        raise DataError(f"{where}: has poses of shape {poses.shape}, where ({count}, 4, 4) is needed.")
    return poses if poses.shape[1] == 4 else np.concatenate([poses, np.tile([0, 0, 0, 1], (count, 1, 1))], 1)


def depth_files(folder: Path, names: Sequence[Any]) -> DepthFiles:
    """The track of some depth files. A PNG can only hold integers, so none is decoded to learn its type."""
    first = os.fspath(next(name for name in names if name is not None))
    return DepthFiles(folder, names, dtype=np.uint16 if first.lower().endswith(".png") else None)


def is_file(folder: Path, name: str) -> bool:
    return os.path.isfile(os.path.join(folder, name))  # noqa: PTH113, PTH118 (one call a frame)


def downscaled_folders(parent: Path, name: str) -> list[str]:
    """The folders such as `images_2` and `images_4` that stand in for `images`, with the largest pictures first."""
    matches = [re.fullmatch(rf"{re.escape(name)}_(\d+)", other) for other in names_in(parent)]
    return [match[0] for match in sorted(filter(None, matches), key=lambda match: int(match[1]))]


def report_missing(listing: Path, missing: Sequence[str], skip_missing: bool) -> None:
    """Refuses files that `listing` names but that do not exist, or says that their frames are left out."""
    if not skip_missing:
        with Problems() as problems:
            for name in missing:
                problems.add(
                    f"{listing}: lists {name}, which is missing. Pass skip_missing=True to leave such frames out."
                )
    elif missing:
        log.warning("%s: %d frame(s) lack a file, and are left out.", listing, len(missing))
