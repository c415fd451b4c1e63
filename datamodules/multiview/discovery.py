"""Finds scenes, and hands each to the reader of its format."""

from collections.abc import Callable, Collection
from pathlib import Path

from datamodules.core.errors import DataError
from datamodules.core.storage.paths import search
from datamodules.multiview.formats import colmap, nerf, scannet, seven_scenes, tum, unified
from datamodules.multiview.formats.files import names_in
from datamodules.multiview.scene import StoredScene

FormatReader = Callable[[Path, bool], StoredScene | None]


def _format_of(folder: Path, names: Collection[str]) -> FormatReader | None:
    """The reader for a folder that holds `names`. Where a folder is in two formats, the first here counts."""
    if "metadata.json" in names and ((folder / "rgb").is_dir() or (folder / "lowdim").is_dir()):
        return unified.read_scene
    if "rgb.txt" in names:
        return tum.read_scene
    if nerf.files_in(folder, names):
        return nerf.read_scene
    if colmap.is_scene(folder, names):
        return colmap.read_scene
    if scannet.is_scene(names):
        return scannet.read_scene
    if seven_scenes.is_scene(names):
        return seven_scenes.read_scene
    return None


def find_scenes(path: Path) -> list[Path]:
    """The folder of each scene at or below `path`, or for `transforms.json` and its kin, the file."""
    if path.is_file():
        return [path.parent if path.name in ("metadata.json", "rgb.txt", *colmap.MODEL_FILES) else path]
    scenes: list[Path] = []

    def is_scene(folder: Path) -> bool:
        names = names_in(folder)
        reader = _format_of(folder, names)
        if reader is not None:
            scenes.extend(nerf.files_in(folder, names) if reader is nerf.read_scene else [folder])
        return reader is not None

    search(path, is_scene)
    if not scenes:
        raise DataError(
            f"{path}: holds no scene: no folder with a transforms.json, a COLMAP model, a metadata.json, an rgb.txt, "
            "ScanNet's color/ and pose/, or a frame-000000.color.png. For another format, pass reader=."
        )
    return scenes


def read_scene(path: Path, skip_missing: bool) -> StoredScene | None:
    """The scene at a path that `find_scenes` gave. None if `skip_missing` leaves all of it out."""
    reader = _format_of(path, names_in(path)) if path.is_dir() else nerf.read_scene
    if reader is None:
        raise DataError(f"{path}: is not a whole scene of any known format.")
    return reader(path, skip_missing)
