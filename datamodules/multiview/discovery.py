"""Finds scenes, and hands each to the reader of its format."""

from pathlib import Path

from datamodules.core.errors import DataError
from datamodules.core.storage.paths import search
from datamodules.multiview import nerf, tum, unified
from datamodules.multiview.scene import Scene


def _is_episode(folder: Path) -> bool:
    return (folder / "metadata.json").is_file() and ((folder / "rgb").is_dir() or (folder / "lowdim").is_dir())


def _scenes_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    return [folder] if _is_episode(folder) or (folder / "rgb.txt").is_file() else nerf.files_in(folder)


def find_scenes(path: Path) -> list[Path]:
    """Episode folders, TUM folders and `transforms.json` files."""
    if path.is_file():
        return [path.parent if path.name in ("metadata.json", "rgb.txt") else path]
    scenes = [scene for folder in search(path, lambda item: bool(_scenes_in(item))) for scene in _scenes_in(folder)]
    if not scenes:
        raise DataError(f"{path}: holds no scene: no folder with a metadata.json, a transforms.json or an rgb.txt.")
    return scenes


def read_scene(path: Path, skip_missing: bool) -> Scene:
    if not path.is_dir():
        return nerf.read_scene(path, skip_missing)
    return unified.read_scene(path) if _is_episode(path) else tum.read_scene(path)
