"""The cameras of a scene's frames, for the pixels of the batch."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from datamodules.core.source import Batch
from datamodules.core.storage.digests import stamp_files
from datamodules.media.track import Size
from datamodules.multiview.checked import CheckedScene, CheckedView, Names, is_constant
from datamodules.multiview.checks import valid_poses
from datamodules.multiview.formats.files import read_pose_files
from datamodules.multiview.pixels import Framing
from datamodules.tensors.camera import Camera, sanitize_intrinsics


class Calibration(NamedTuple):
    """Intrinsics in float32 and poses in float64, and which of each are valid, with the same leading dimensions."""

    K: np.ndarray
    K_valid: np.ndarray
    poses: np.ndarray
    pose_valid: np.ndarray

    @staticmethod
    def empty(*shape: int) -> "Calibration":
        flags = np.empty(shape, bool)
        return Calibration(np.empty((*shape, 3, 3), np.float32), flags, np.empty((*shape, 4, 4)), flags.copy())


class SceneCameras:
    """The chosen views of one scene. Nothing is worked out before it is needed, since there can be thousands."""

    def __init__(self, scene: CheckedScene, views: Sequence[CheckedView], framing: Framing) -> None:
        self.scene, self._views, self._framing = scene, views, framing

    @cached_property
    def views(self) -> list[Calibration]:
        """Each view's calibration, frame by frame."""
        return [Calibration(*self._intrinsics(view), *self._poses(view)) for view in self._views]

    def _intrinsics(self, view: CheckedView) -> tuple[np.ndarray, np.ndarray]:
        count = len(view.K)
        distinct = slice(1 if is_constant(view.K) and is_constant(view.sizes) else count)
        fitted = self._framing.intrinsics(view.K[distinct], view.sizes[distinct])
        K, valid = sanitize_intrinsics(torch.from_numpy(fitted), self._framing.size)
        return np.broadcast_to(K.float().numpy(), (count, 3, 3)), np.broadcast_to(valid.numpy() & view.K_known, count)

    def _poses(self, view: CheckedView) -> tuple[np.ndarray, np.ndarray]:
        """Set-up may have taken the poses from its index without looking at each one's file, so that happens here."""
        scene = self.scene
        if scene.pose_files is not None:
            names = Names(scene.pose_files)
            if stamp_files(f"{scene.folder}/{name}" for name in names) != scene.pose_stamp:
                return valid_poses(read_pose_files(scene.folder, names))
        return view.poses, view.pose_valid

    def fill(self, out: Calibration, row: int, frames: np.ndarray) -> None:
        """Writes the chosen frames into one row of `out`, which has the leading dimensions (rows, frames, views)."""
        for number, view in enumerate(self.views):
            for target, values in zip(out, view, strict=True):
                target[row, :, number] = values[frames]


def camera_batch(clips: Calibration, references: np.ndarray, scales: np.ndarray, size: Size) -> Batch:
    """The batch's keys for cameras (rows, frames, views).

    Args:
        clips: The cameras in their files' own worlds. Its arrays are used up.
        references: For each row, the view to anchor on, or -1 to keep the file's world.
        scales: For each row, the factor for the positions.
        size: The size of the batch's pictures.
    """
    K, K_valid, poses, valid = clips
    original = Camera(torch.from_numpy(K), torch.from_numpy(poses.astype(np.float32)), size)
    if (anchored := references >= 0).any():
        rows = np.arange(len(references))
        first = valid[rows, :, references].argmax(1)  # the reference camera's first frame with a pose
        anchors = np.where(anchored[:, None, None], poses[rows, first, references], np.eye(4))
        valid &= (valid[rows, first, references] | ~anchored)[:, None, None]
        exact, anchor = (Camera(original.K, torch.from_numpy(x), size) for x in (poses, anchors[:, None, None]))
        poses = exact.relative_to(anchor, torch.from_numpy(valid)).Tcw.numpy()
    poses[..., :3, 3] *= scales[:, None, None, None]
    return {
        "cams": Camera(torch.from_numpy(K.copy()), torch.from_numpy(poses.astype(np.float32)), size),
        "cams_orig": original,
        "pose_valid": valid,
        "intrinsics_valid": K_valid,
    }
