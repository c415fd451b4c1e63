"""The multi-view DataModule."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np
import torch

from datamodules.core.errors import DataError, flag, image_size_of, one_of, whole
from datamodules.core.lightning.arguments import CommonArguments
from datamodules.core.lightning.hparams import imported_function, plain
from datamodules.core.lightning.module import DataModule
from datamodules.core.source import Batch
from datamodules.core.storage.paths import Input, PathArgument, absolute
from datamodules.multiview.discovery import find_scenes
from datamodules.multiview.index import read_scenes
from datamodules.multiview.overlap import select_by_overlap
from datamodules.multiview.pixels import FITS
from datamodules.multiview.scene import Scene
from datamodules.multiview.settings import Settings, settings_for
from datamodules.multiview.source import ClipOptions, MultiViewSource, choose
from datamodules.multiview.splits import SplitByFrame, SplitByScene
from datamodules.tensors.window import valid_length

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _function(name: str, value: Any) -> Callable[..., Any] | None:
    """Checks an argument that is a function. A checkpoint gives its name."""
    if isinstance(value, str):
        value = imported_function(value) or value
    if value is not None and not callable(value):
        raise ValueError(
            f"{name} must be a function, not {value!r}. If a checkpoint named it, import its module or pass it again."
        )
    return value


class MultiViewDataModule(DataModule[MultiViewSource]):
    """Clips of posed images, with depth and masks, split by scene or by frame.

    It reads COLMAP, `transforms.json`, ScanNet, 7-Scenes, 3DMatch, TUM RGB-D and unified episodes, and any other
    format through `reader`.
    """

    def __init__(
        self,
        path: PathArgument,
        num_frames: int = 13,
        frame_stride: int | tuple[int, int] = 1,
        temporal_ratio: int = 4,
        cameras: Sequence[int | str] | None = None,
        image_size: int | tuple[int, int] | None = None,
        reference_camera: int | str | None = None,
        clip_depth: float | None = None,
        scale_depth: float | None = None,
        scale_scene: float | None = None,
        *,
        split_by: Literal["scene", "frame"] = "scene",
        holdout_every: int | None = 8,
        clips_per_scene: int | None = None,
        select_frames: Literal["overlap"] | Callable[..., Any] | None = None,
        fit: Literal["stretch", "crop", "pad"] = "stretch",
        reader: Callable[[Path], Scene | None] | None = None,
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
            frame_stride: Steps through the scene from one frame of a clip to the next. `(low, high)` draws one for
                each training clip, and evaluation takes `low`.
            temporal_ratio: The temporal compression of the video autoencoder; 1 allows any length.
            cameras: Names or numbers of the views, in order. All that have images if unset.
            image_size: (H, W), or one side. The native size if unset.
            reference_camera: If set, `cams` are relative to this camera at the clip's first frame.
            clip_depth: Depth beyond this many metres is set to it, before any scaling.
            scale_depth: Multiplies depth alone.
            scale_scene: Multiplies depth and the positions in `cams` together.
            split_by: "scene" holds out whole scenes, and "frame" holds out views of each capture.
            holdout_every: With `split_by="frame"`, frames 0, n, 2n... are test, unless the capture's files name test
                frames or the splits are given. None holds out no further frames.
            clips_per_scene: Training rows a scene. As many as fit end to end if unset.
            select_frames: `(poses, num_frames, rng) -> frame numbers`, which then takes the place of the stride.
                "overlap" is `datamodules.multiview.select_by_overlap`.
            fit: How an image meets `image_size`. "crop" and "pad" keep its proportions, about its centre.
            reader: For another format: a function from each match of `path` to a `datamodules.multiview.Scene`, or
                to None to leave it out.
            depth_unit: Metres per stored depth value, where the format's own unit does not hold.
            overrides: For each dataset folder, its own frame_stride, clips_per_scene, cameras, reference_camera or
                depth settings.
            skip_missing: Whether to leave out frames that a scene lists but that have no image, or no pose file.
            cache_frames: Whether to keep decoded frames in the cache, rather than decode them at every read.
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
            frame_stride, cameras, reference_camera, clip_depth, scale_depth, scale_scene, depth_unit, clips_per_scene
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
        self.fit = one_of("fit", fit, FITS)
        self.split_by = one_of("split_by", split_by, ("scene", "frame"))
        self.holdout_every = None if holdout_every is None else whole("holdout_every", holdout_every, 2)
        self.select_frames = (
            select_by_overlap if select_frames == "overlap" else _function("select_frames", select_frames)
        )
        self.reader = _function("reader", reader)
        self.skip_missing, self.cache_frames = flag("skip_missing", skip_missing), flag("cache_frames", cache_frames)

    @property
    def scene_paths(self) -> list[Path]:
        """The path of each `scene_idx`."""
        return [Path(item.scene.path) for item in self.source.scenes]

    def scene_cameras(self, scene_idx: int) -> Batch:
        """The cameras of every frame of a scene, without decoding a pixel.

        They are the batch's `cams`, `cams_orig`, `pose_valid` and `intrinsics_valid` for a clip of the whole scene,
        each with the leading dimensions (frames, views).
        """
        scene = range(len(self.source.scenes))[scene_idx]
        cameras = self.source.cameras(np.array([scene]), np.arange(self.source.lengths_of_scenes[scene])[None])
        return {key: torch.from_numpy(x[0]) if isinstance(x, np.ndarray) else x[0] for key, x in cameras.items()}

    def find(self, path: Path) -> list[Path]:
        return [path] if self.reader else find_scenes(path)

    def open(self, inputs: list[Input]) -> MultiViewSource:
        settings = settings_for(inputs, self.settings, self.overrides)
        scenes = read_scenes([item.path for item in inputs], self.reader, self.skip_missing, self.cache)
        options = ClipOptions(self.num_frames, self.image_size, self.fit, self.select_frames)
        if not (chosen := choose(scenes, settings, options)):
            raise DataError(f"{inputs[0].path}: was left out, and so was every other scene.")
        cache = self.cache if self.cache_frames else None
        if self.split_by == "scene":
            return SplitByScene(chosen, options, cache)
        return SplitByFrame(chosen, options, cache, any(item.split for item in inputs), self.holdout_every)

    def draw(self, figure: "Figure", batch: Batch) -> None:
        from datamodules.multiview.plot import draw

        draw(figure, batch)
