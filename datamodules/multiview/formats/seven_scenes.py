"""7-Scenes and 3DMatch: `frame-000000.color.png`, with a `.depth.png` and a `.pose.txt` beside it."""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from datamodules.core.errors import DataError
from datamodules.multiview.formats.files import (
    key_from_pose_files,
    names_in,
    read_intrinsics,
    read_lines,
    read_pose_files,
    report_missing,
)
from datamodules.multiview.scene import StoredScene, View, pinhole

_FRAME = re.compile(r"frame-(\d+)\.(color(?=\.png|\.jpe?g)|depth(?=\.png)|pose(?=\.txt))\.\w+", re.IGNORECASE)
_SEQUENCE = re.compile(r"seq(?:uence)?[-_]?(\d+)", re.IGNORECASE)
SENSOR_SIZE = (480, 640)
DEFAULT = (585.0, 585.0, 320.0, 240.0)
SPLIT_FILES = {"train": "TrainSplit.txt", "test": "TestSplit.txt"}


def is_scene(names: Collection[str]) -> bool:
    return any(match and match[2].lower() == "color" for match in map(_FRAME.fullmatch, names))


def _stated_split(room: Path, sequence: int) -> str | None:
    """The split whose file lists the sequence, as in `sequence3`. Test wins."""
    stated = None
    for split, name in SPLIT_FILES.items():
        for number, fields in read_lines(room / name) if (room / name).exists() else ():
            for field in fields:
                if not (match := _SEQUENCE.fullmatch(field)):
                    raise DataError(f"{room / name}: line {number} has {field!r}, not a name such as sequence1.")
                if int(match[1]) == sequence:
                    stated = split
    return stated


def _frame_files(folder: Path) -> defaultdict[str, dict[int, str]]:
    """The "color", "depth" and "pose" files, each by their frame number."""
    files: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_FRAME.fullmatch, sorted(names_in(folder)))):
        files[match[2].lower()][int(match[1])] = match[0]
    return files


def _room_key(room: Path) -> tuple[str | None, list[Path]]:
    """A room's key, and what it depends on. Any folder name may stand for a room, so its first sequence identifies it.

    That is the first on disk that can be read, whether or not it is among the inputs.
    """
    sources = [room]
    for _, name in sorted((int(match[1]), match.string) for match in map(_SEQUENCE.match, names_in(room)) if match):
        sources.append(room / name)
        with suppress(DataError):
            files = _frame_files(room / name)
            if numbers := sorted(files["color"].keys() & files["pose"].keys()):
                pose_files = [files["pose"][number] for number in numbers]
                key, key_files = key_from_pose_files(room.name, room / name, pose_files, files["color"][numbers[0]])
                return key, sources + key_files
    return None, sources


def read_scene(folder: Path, skip_missing: bool) -> StoredScene:
    files = _frame_files(folder)
    unposed = sorted(files["color"].keys() - files["pose"].keys())
    report_missing(folder, [f"frame-{number:06}.pose.txt" for number in unposed], skip_missing)
    numbers = sorted(files["color"].keys() & files["pose"].keys())
    if not numbers:
        raise DataError(f"{folder}: none of its images has a pose.")
    images, pose_files = ([files[kind][number] for number in numbers] for kind in ("color", "pose"))
    poses = read_pose_files(folder, pose_files)

    real = folder.resolve()
    sequence = _SEQUENCE.match(real.name)
    candidates = [place / "camera-intrinsics.txt" for place in ([folder, real.parent] if sequence else [folder])]
    calibration = next((file for file in candidates if file.exists()), None)
    if calibration:
        view = View(images, poses, read_intrinsics(calibration))
    else:
        view = View(images, poses, pinhole(*DEFAULT), size=SENSOR_SIZE, K_known=False)
    view.depth = [files["depth"].get(number) for number in numbers]

    split = _stated_split(real.parent, int(sequence[1])) if sequence else None
    unlisted = bool(sequence) and split is None and (real.parent / SPLIT_FILES["train"]).exists()
    name = f"{real.parent.name}/{real.name}" if sequence else real.name
    key, key_files = key_from_pose_files(name, folder, pose_files, images[0])
    room_key, room_files = _room_key(real.parent) if sequence else (None, [])
    return StoredScene(
        [view],
        room=real.parent.name if sequence else None,
        splits=[split] * len(numbers),
        barred=[unlisted] * len(numbers),
        folder=folder,
        calibration=calibration or folder,
        key=key,
        room_key=room_key,
        sources=[*key_files, *room_files, *candidates, *(real.parent / name for name in SPLIT_FILES.values())],
        pose_files=pose_files,
    )
