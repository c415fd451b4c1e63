"""The cameras of a scene's frames, for the pixels of the batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from datamodules.core.source import Batch, offsets_of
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


class CameraTable:
    """The cameras of all scenes' frames, as (frame of any scene, view), so that a batch is one lookup.

    A scene's part is filled when it is first needed, since there can be thousands. Until then it takes no memory.
    """

    def __init__(
        self, scenes: Sequence[CheckedScene], views: Sequence[Sequence[CheckedView]], framing: Framing
    ) -> None:
        self._scenes, self._views, self._framing = scenes, views, framing
        self._first_frame = offsets_of([len(scene) for scene in scenes])
        shape = int(self._first_frame[-1]), len(views[0])
        K, poses = np.empty((*shape, 3, 3), np.float32), np.empty((*shape, 4, 4))
        self._table = Calibration(K, np.empty(shape, bool), poses, np.empty(shape, bool))
        self._unfilled = set(range(len(scenes)))

    def take(self, scenes: np.ndarray, frames: np.ndarray) -> Calibration:
        """New arrays (rows, T, views) for the chosen `frames` (rows, T) of `scenes` (rows)."""
        for scene in self._unfilled.intersection(scenes.tolist()):
            self.of_scene(scene)
        places = self._first_frame[scenes, None] + frames
        return Calibration(*(column.take(places, 0) for column in self._table))

    def of_scene(self, scene: int) -> Calibration:
        """The table's own arrays (frames, views), which must not be changed."""
        part = Calibration(*(x[self._first_frame[scene] : self._first_frame[scene + 1]] for x in self._table))
        if scene in self._unfilled:  # two threads may both get here, and then write the same values
            for number, view in enumerate(self._views[scene]):
                part.K[:, number], part.K_valid[:, number] = _intrinsics(view, self._framing)
                part.poses[:, number], part.pose_valid[:, number] = _poses(self._scenes[scene], view)
            self._unfilled.discard(scene)
        return part


def _intrinsics(view: CheckedView, framing: Framing) -> tuple[np.ndarray, np.ndarray]:
    """K for the batch's pixels and whether it is known, for each frame or once for all."""
    distinct = slice(1 if is_constant(view.K) and is_constant(view.sizes) else None)
    fitted = framing.intrinsics(view.K[distinct], view.sizes[distinct])
    K, valid = sanitize_intrinsics(torch.from_numpy(fitted), framing.size)
    return K.numpy(), valid.numpy() & view.K_known


def assumed_intrinsics(view: CheckedView, framing: Framing) -> int:
    """The number of the view's frames whose K is not known."""
    return int(np.broadcast_to(~_intrinsics(view, framing)[1], len(view.K)).sum())


def _poses(scene: CheckedScene, view: CheckedView) -> tuple[np.ndarray, np.ndarray]:
    """Set-up may have taken the poses from its index without looking at each one's file, so that happens here."""
    if scene.pose_files is not None:
        names = Names(scene.pose_files)
        if stamp_files(f"{scene.folder}/{name}" for name in names) != scene.pose_stamp:
            return valid_poses(read_pose_files(scene.folder, names))
    return view.poses, view.pose_valid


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
