"""The multi-view DataModule."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from datamodules.core.errors import flag, image_size_of, whole
from datamodules.core.lightning.arguments import CommonArguments
from datamodules.core.lightning.hparams import plain
from datamodules.core.lightning.module import DataModule
from datamodules.core.source import Batch
from datamodules.core.storage.paths import Input, PathArgument, absolute
from datamodules.multiview.discovery import find_scenes
from datamodules.multiview.settings import Settings, settings_for
from datamodules.multiview.source import MultiViewSource
from datamodules.tensors.window import valid_length

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MultiViewDataModule(DataModule[MultiViewSource]):
    """Posed video clips from unified episodes, `transforms.json` or TUM RGB-D, split by scene."""

    def __init__(
        self,
        path: PathArgument,
        num_frames: int = 13,
        frame_stride: int = 1,
        temporal_ratio: int = 4,
        cameras: Sequence[int | str] | None = None,
        image_size: int | tuple[int, int] | None = None,
        reference_camera: int | str | None = None,
        clip_depth: float | None = None,
        scale_depth: float | None = None,
        scale_scene: float | None = None,
        *,
        depth_unit: float | None = None,
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        skip_missing: bool = False,
        cache_frames: bool = True,
        batch_size: int = 2,
        **common: Unpack[CommonArguments],
    ) -> None:
        """Takes the arguments of `DataModule` too.

        Args:
            path: Scenes, or folders of them at any depth.
            num_frames: Frames in a clip, of the form `k * temporal_ratio + 1`.
            frame_stride: Steps through the scene from one frame of a clip to the next.
            temporal_ratio: The temporal compression of the video autoencoder; 1 allows any length.
            cameras: Names or numbers of the views, in order. All that have images if unset.
            image_size: (H, W), or one side. The native size if unset.
            reference_camera: If set, `cams` are relative to this camera at the clip's first frame.
            clip_depth: Depth beyond this many metres is set to it, before any scaling.
            scale_depth: Multiplies depth alone.
            scale_scene: Multiplies depth and the positions in `cams` together.
            depth_unit: Metres per stored depth value, where the format's own unit does not hold.
            overrides: For each dataset folder, its own frame_stride, cameras, reference_camera or depth settings.
            skip_missing: Whether to leave out frames that a `transforms.json` lists but that have no image.
            cache_frames: Whether to decode frames once into the cache, rather than at every read.
            batch_size: Clips per process.
        """
        super().__init__(path, batch_size=batch_size, **common)
        self.num_frames = whole("num_frames", num_frames, 1)
        if (shorter := valid_length(num_frames, whole("temporal_ratio", temporal_ratio, 1))) != num_frames:
            raise ValueError(
                f"num_frames must be k * {temporal_ratio} + 1, not {num_frames}. The nearest valid values are "
                f"{shorter} and {shorter + temporal_ratio}; temporal_ratio=1 allows any."
            )
        self.settings = Settings(
            frame_stride, cameras, reference_camera, clip_depth, scale_depth, scale_scene, depth_unit
        )
        if not isinstance(overrides, Mapping | None) or not all(
            isinstance(x, Mapping) for x in (overrides or {}).values()
        ):
            raise ValueError(f"overrides must give each folder a dict of settings, not {overrides!r}.")
        self.overrides = {absolute(folder): dict(changes) for folder, changes in (overrides or {}).items()}
        for changes in self.overrides.values():
            self.settings.changed(changes)
        self.hparams["overrides"] = plain(self.overrides) or None
        self.image_size = None if image_size is None else image_size_of(image_size)
        self.skip_missing, self.cache_frames = flag("skip_missing", skip_missing), flag("cache_frames", cache_frames)

    @property
    def scene_paths(self) -> list[Path]:
        """The path of each `scene_idx`."""
        return list(self.source.scene_paths)

    def find(self, path: Path) -> list[Path]:
        return find_scenes(path)

    def open(self, inputs: list[Input]) -> MultiViewSource:
        settings, cache = (
            settings_for(inputs, self.settings, self.overrides),
            self.cache if self.cache_frames else None,
        )
        return MultiViewSource(inputs, settings, self.num_frames, self.image_size, self.skip_missing, cache)

    def draw(self, figure: "Figure", batch: Batch) -> None:
        from datamodules.multiview.plot import draw

        draw(figure, batch)
