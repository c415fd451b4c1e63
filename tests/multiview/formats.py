"""One generated scene, and a writer for each format."""

import json
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from scipy.spatial.transform import Rotation

from datamodules import MultiViewDataModule
from datamodules.multiview.sample import look_at, render
from datamodules.multiview.scene import pinhole
from datamodules.testing.probes import tensors

SIZE = (24, 32)
BALLS = np.array([[0, 0, 0.5, 0.5, 1, 0.2, 0.2], [0.6, 0.8, 0.3, 0.3, 0.2, 1, 0.2]])


@dataclass
class Shot:
    rgb: np.ndarray
    millimetres: np.ndarray
    poses: np.ndarray
    K: np.ndarray


def shoot(frames=13, start=0.0, K=None, size=SIZE):
    K, angles = pinhole(30, 28, 15, 12.25) if K is None else K, start + 0.05 * np.arange(frames)
    poses = np.stack([look_at(np.array([2.5 * np.cos(a), 2.5 * np.sin(a), 1.2]), np.zeros(3)) for a in angles])
    rgb, depth = map(np.stack, zip(*(render(BALLS, K, pose, size) for pose in poses), strict=True))
    return Shot(rgb, (1000 * depth).round().astype(np.uint16), poses, K)


def save(file, image):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(cv2.imencode(file.suffix, image[..., ::-1] if image.ndim == 3 else image)[1])


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write_unified(folder, shot, video=False, inverted=False):
    count, poses = len(shot.rgb), np.linalg.inv(shot.poses) if inverted else shot.poses
    for part in ("rgb", "lowdim/cam", "depth/cam"):
        (folder / part).mkdir(parents=True)
    if video:
        writer = cv2.VideoWriter(str(folder / "rgb/cam.mp4"), cv2.VideoWriter_fourcc(*"mp4v"), 10, SIZE[::-1])
        for image in shot.rgb:
            writer.write(image[..., ::-1].copy())
        writer.release()
        np.savez(folder / "lowdim/cam.npz", intrinsics=[shot.K] * count, extrinsics=poses)
    for frame in range(0 if video else count):
        save(folder / f"rgb/cam/{frame:010}.png", shot.rgb[frame])
        np.savez(folder / f"lowdim/cam/{frame:010}.npz", intrinsics=shot.K, extrinsics=poses[frame])
        np.savez(folder / f"depth/cam/{frame:010}.npz", depth=shot.millimetres[frame])
    metadata = {
        "cameras": ["cam", "target"],
        "num_frames": count,
        "framerate": 10,
        "rgb": {"extension": "mp4" if video else "png"},
    }
    (folder / "metadata.json").write_text(
        json.dumps(metadata | {"extrinsics": {"transform": "world2cam" if inverted else None}})
    )
    return folder


def write_nerf(folder, shot):
    frames = []
    for frame, pose in enumerate(shot.poses):
        save(folder / f"images/{frame}.png", shot.rgb[frame])
        save(folder / f"depths/{frame}.png", shot.millimetres[frame])
        matrix = (pose * [1, -1, -1, 1]).tolist()
        frames.append(
            {"file_path": f"images/{frame}.png", "depth_file_path": f"depths/{frame}.png", "transform_matrix": matrix}
        )
    K = shot.K
    camera = {
        "fl_x": K[0, 0],
        "fl_y": K[1, 1],
        "cx": K[0, 2] + 0.5,
        "cy": K[1, 2] + 0.5,
        "h": shot.rgb.shape[1],
        "w": shot.rgb.shape[2],
        "fps": 10,
    }
    (folder / "transforms.json").write_text(json.dumps(camera | {"frames": frames[::-1]}))
    return folder


def write_tum(folder, shot):
    lists = {"rgb": ["# colour"], "depth": [], "groundtruth": ["1305031200.0 9 9 9 0 0 0 1"]}
    for frame, pose in enumerate(shot.poses):
        time = 1305031229.5 + frame / 10
        for kind, image, lag in (("rgb", shot.rgb[frame], 0), ("depth", shot.millimetres[frame] * 5, 0.012)):
            save(folder / f"{kind}/{frame}.png", image)
            lists[kind].append(f"{time + lag:.6f} {kind}/{frame}.png")
        lists["groundtruth"].append(
            " ".join(map(str, [time - 0.003, *pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()]))
        )
    for name, lines in (lists | {"calibration": [" ".join(map(str, shot.K[[0, 1, 0, 1], [0, 1, 2, 2]]))]}).items():
        (folder / f"{name}.txt").write_text("\n".join(lines) + "\n")
    return folder


def save_matrix(file, matrix):
    file.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(file, matrix)


def write_scannet(folder, shot, step=1):
    padded = np.eye(4)
    padded[:3, :3] = shot.K
    for sensor in ("color", "depth"):
        save_matrix(folder / f"intrinsic/intrinsic_{sensor}.txt", padded)
        save_matrix(folder / f"intrinsic/extrinsic_{sensor}.txt", np.eye(4))
    for frame, pose in enumerate(shot.poses):
        save(folder / f"color/{frame * step}.png", shot.rgb[frame])
        save(folder / f"depth/{frame * step}.png", shot.millimetres[frame])
        save_matrix(folder / f"pose/{frame * step}.txt", pose)
    return folder


def write_seven_scenes(folder, shot):
    """`folder` is a sequence, such as `room/seq-01`."""
    save_matrix(folder.parent / "camera-intrinsics.txt", shot.K)
    for frame, pose in enumerate(shot.poses):
        save(folder / f"frame-{frame:06}.color.png", shot.rgb[frame])
        save(folder / f"frame-{frame:06}.depth.png", shot.millimetres[frame])
        save_matrix(folder / f"frame-{frame:06}.pose.txt", pose)
    return folder


def clip(path, **options):
    """Every evaluation clip of `path`, as one batch."""
    return next(iter(MultiViewDataModule({"test": path}, batch_size=99, **options).test_dataloader()))


def warp_error(batch, a, b, views=(0, 0)):
    """The median difference between frame b's depth and that of frame a's points seen from b."""
    (source, target), depth = ((batch["cams"][0, t, v] for t, v in zip((a, b), views, strict=True)), batch["depth"][0])
    pixels, z = target.project(source.unproject(depth[a, views[0]]))
    x, y = pixels.round().long().unbind(-1)
    inside = (depth[a, views[0], 0] > 0) & (x >= 0) & (y >= 0) & (x < target.hw[1]) & (y < target.hw[0])
    seen = depth[b, views[1], 0, y[inside], x[inside]]
    return (seen - z[inside])[seen > 0].abs().median().item()


def assert_close(actual, expected):
    torch.testing.assert_close(dict(tensors(actual)), dict(tensors(expected)), atol=1e-4, rtol=1e-5)


def as_uint8(batch):
    """The first view's frames of all clips, as (n, H, W, 3)."""
    return (255 * batch["rgb"][:, :, 0].flatten(0, 1).movedim(1, -1)).round().byte().numpy()


def frames_in(loader):
    return sorted({frame for batch in loader for frame in batch["frame_indices"].flatten().tolist()})
