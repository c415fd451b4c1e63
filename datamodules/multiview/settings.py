"""The settings that may differ between datasets that are trained together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from datamodules.core.errors import DataError, listed, one_of, positive, whole
from datamodules.core.storage.paths import Input, is_url
from datamodules.multiview.checked import CheckedScene, CheckedView


@dataclass(frozen=True)
class Settings:
    frame_stride: int | Sequence[int] = 1
    cameras: Sequence[str | int] | None = None
    reference_camera: str | int | None = None
    clip_depth: float | None = None
    scale_depth: float | None = None
    scale_scene: float | None = None
    depth_unit: float | None = None
    clips_per_scene: int | None = None

    def __post_init__(self) -> None:
        strides = [whole("frame_stride", stride, 1) for stride in listed(self.frame_stride)]
        if len(strides) not in (1, 2) or strides[0] > strides[-1]:
            raise ValueError(f"frame_stride must be one number or (low, high), not {self.frame_stride!r}.")
        if self.clips_per_scene is not None:
            whole("clips_per_scene", self.clips_per_scene, 1)
        for name in ("clip_depth", "scale_depth", "scale_scene", "depth_unit"):
            if getattr(self, name) is not None:
                positive(name, getattr(self, name))
        if self.cameras is not None and (not isinstance(self.cameras, list | tuple) or not self.cameras):
            raise ValueError(f"cameras must be a list of names or numbers, not {self.cameras!r}.")

    @property
    def strides(self) -> tuple[int, int]:
        """The least and the greatest stride."""
        strides = listed(self.frame_stride)
        return int(strides[0]), int(strides[-1])

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        names = [field.name for field in fields(self)]
        return replace(self, **{one_of("a setting in overrides", key, names): x for key, x in changes.items()})

    def views(self, scene: CheckedScene) -> tuple[list[CheckedView], int | None]:
        """The chosen views, and the place among them of the reference camera."""
        places = [*range(len(scene.views))] if self.cameras is None else [_place(scene, x) for x in self.cameras]
        views = [scene.views[place] for place in places]
        if self.reference_camera is None:
            return views, None
        if (reference := _place(scene, self.reference_camera)) not in places:
            raise DataError(f"{scene.path}: reference_camera {self.reference_camera!r} is not among cameras.")
        return views, places.index(reference)


def _place(scene: CheckedScene, camera: str | int) -> int:
    names = [view.name for view in scene.views]
    if str(camera) in names:
        return names.index(str(camera))
    if isinstance(camera, int) and 0 <= camera < len(names):
        return camera
    raise DataError(f"{scene.path}: camera {camera!r} is not among those with images: {', '.join(names)}.")


def _lying_in(folder: str, inputs: Sequence[Input]) -> list[int]:
    """The numbers of the inputs at or below a folder or a URL."""
    if is_url(folder):  # the local copy of a URL mirrors its remote path
        remote = folder.rpartition("://")[2].strip("/")
        return [number for number, item in enumerate(inputs) if f"/{remote}/" in f"{item.path.as_posix()}/"]
    root = Path(folder).resolve()
    paths = enumerate(item.path for item in inputs)
    return [number for number, path in paths if path.is_relative_to(folder) or path.resolve().is_relative_to(root)]


def settings_for(inputs: Sequence[Input], base: Settings, overrides: Mapping[str, Mapping[str, Any]]) -> list[Settings]:
    """Each input's settings. An override holds below the folder that it names; the deepest one wins."""
    settings = [base] * len(inputs)
    for folder in sorted(overrides, key=lambda name: len(Path(name).resolve().parts)):
        below = _lying_in(folder, inputs)
        if not below:
            raise DataError(f"{folder}: is named in overrides, but no scene of path lies in it.")
        for number in below:
            settings[number] = settings[number].changed(overrides[folder])
    return settings
