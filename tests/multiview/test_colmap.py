"""The models here are written by pycolmap."""

import shutil

import numpy as np
import pytest
import torch

from datamodules import DataError, MultiViewDataModule
from tests.multiview.formats import assert_close, clip, frames_in, save

pycolmap = pytest.importorskip("pycolmap")

SIZE = (48, 64)
MODELS = {
    "SIMPLE_PINHOLE": [60, 31, 25],
    "PINHOLE": [60, 57, 31, 25],
    "SIMPLE_RADIAL": [60, 31, 25, -0.5],
    "RADIAL": [60, 31, 25, -0.5, 0.2],
    "OPENCV": [60, 57, 31, 25, -0.5, 0.2, 0.05, -0.04],
    "FULL_OPENCV": [60, 57, 31, 25, -0.3, 0.2, 0.05, -0.04, 0.3, 0.4, 0.1, 0.2],
    "OPENCV_FISHEYE": [60, 57, 31, 25, -0.4, 0.2, 0.1, 0.3],
    "SIMPLE_RADIAL_FISHEYE": [60, 31, 25, -0.4],
    "RADIAL_FISHEYE": [60, 31, 25, -0.4, 0.3],
}


def reconstruction(model="PINHOLE", rigs=1, cameras=1, frames=5, name="{camera}/{frame}.png"):
    pycolmap.set_random_seed(0)
    options = pycolmap.SyntheticDatasetOptions()
    options.num_rigs, options.num_cameras_per_rig, options.num_frames_per_rig = rigs, cameras, frames
    options.num_points3D, options.num_points2D_without_point3D = 4, 1
    options.camera_height, options.camera_width = SIZE
    options.camera_model_id = pycolmap.CameraModelId.__members__[model]
    options.camera_params = MODELS.get(model, [60, 57, 31, 25, 0.9])
    result = pycolmap.synthesize_dataset(options)
    for image in result.images.values():  # later ids get earlier names
        image.name = name.format(camera=f"cam{image.camera_id}", frame=12 - image.frame_id)
    return result


def write(folder, model, form="binary", sparse="sparse/0"):
    """Each image shows one spot, where its camera sees the point that `spot` gives."""
    (folder / sparse).mkdir(parents=True)
    getattr(model, f"write_{form}")(str(folder / sparse))
    rows, columns = np.indices(SIZE) + 0.5
    for image in model.images.values():
        x, y = image.project_point(spot(image))
        save(
            folder / "images" / image.name,
            (255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 1.5)).astype(np.uint8),
        )
    return folder


def spot(image):
    return image.cam_from_world().inverse() * np.array([0.8 - image.image_id / 20, 0.55, 2.0])


def assert_spots_are_where_the_cameras_say(batch, model, names):
    images = {image.name: image for image in model.images.values()}
    rows, columns = np.indices(SIZE)
    assert batch["rgb"].shape[1:3] == np.shape(names)
    for (frame, view), name in np.ndenumerate(names):
        weights = batch["rgb"][0, frame, view, 0].numpy()
        found = np.array([(weights * columns).sum(), (weights * rows).sum()]) / weights.sum()
        expected = batch["cams"][0, frame, view].project(torch.tensor(spot(images[name])).float())[0]
        assert np.abs(found - expected.numpy()).max() < 0.3  # a lens skews a spot a little


@pytest.mark.parametrize("model", MODELS)
def test_each_camera_model_projects_as_colmap_does(tmp_path, model):
    made = reconstruction(model)
    binary, text = (clip(write(tmp_path / form, made, form), num_frames=5) for form in ("binary", "text"))
    assert_spots_are_where_the_cameras_say(binary, made, [[f"cam1/{frame}.png"] for frame in range(7, 12)])
    assert_close(text, binary)
    assert ("mask" in binary) == ("PINHOLE" not in model)


@pytest.mark.parametrize("form", ["binary", "text"])
@pytest.mark.parametrize(("name", "has_frames"), [("{camera}/{frame}.png", False), ("{camera} {frame}.png", True)])
def test_the_cameras_of_a_rig_are_views(tmp_path, form, name, has_frames):
    made = reconstruction(cameras=2, name=name)
    write(tmp_path, made, form, "sparse")
    for file in [] if has_frames else [*tmp_path.glob("sparse/frames.*"), *tmp_path.glob("sparse/rigs.*")]:
        file.unlink()
    names = [[name.format(camera=camera, frame=frame) for camera in ("cam2", "cam1")] for frame in range(7, 12)]
    batch = clip(tmp_path, num_frames=5, cameras=["2", "1"] if has_frames else ["cam2", "cam1"])
    assert_spots_are_where_the_cameras_say(batch, made, names)


def test_a_rigs_image_that_was_not_registered_has_no_pose(tmp_path):
    listing = write(tmp_path, reconstruction(cameras=2), "text") / "sparse/0/images.txt"
    lines = listing.read_text().splitlines()
    at = next(number for number, line in enumerate(lines) if line.endswith("cam2/8.png"))
    listing.write_text("\n".join(lines[:at] + lines[at + 2 :]))
    assert (~clip(tmp_path, num_frames=5)["pose_valid"][0]).nonzero().tolist() == [[1, 1]]


def test_cameras_that_are_no_rig_are_one_view_with_intrinsics_for_each_frame(tmp_path):
    made = reconstruction(rigs=2, frames=3, name="{frame}.png")
    made.cameras[2].params = [45, 48, 33, 22]
    batch = clip(write(tmp_path, made), num_frames=6, temporal_ratio=1)
    assert_spots_are_where_the_cameras_say(batch, made, [[f"{frame}.png"] for frame in range(6, 12)])
    assert batch["cams"].K[0, :, 0, 0, 0].tolist() == [45] * 3 + [60] * 3


def test_a_text_model_as_people_edit_it(tmp_path):
    expected = clip(write(tmp_path, reconstruction(), "text"), num_frames=5)
    listing = tmp_path / "sparse/0/images.txt"
    lines = listing.read_text().splitlines()
    for text in ("\n\n".join(lines), "\n".join(lines[4::2]), "\n\n".join(lines[4::2]).replace(" ", "\t")):
        listing.write_text(text, encoding="utf-8-sig", newline="\r\n")
        assert_close(clip(tmp_path, num_frames=5), expected)


def test_a_model_is_found_from_any_level_with_downscaled_images_and_masks(tmp_path):
    expected = clip(write(tmp_path / "capture", reconstruction()), num_frames=5)
    (tmp_path / "capture/images").rename(tmp_path / "capture/images_4")
    for path in ("", "capture/sparse", "capture/sparse/0/images.bin"):
        assert_close(clip(tmp_path / path, num_frames=5), expected)
    save(tmp_path / "capture/masks/cam1/8.png.png", np.zeros(SIZE, np.uint8))
    assert clip(tmp_path, num_frames=5)["mask"].flatten(2).any(2).tolist() == [[True, False, True, True, True]]


def test_a_missing_image_is_refused_or_skipped(tmp_path):
    (write(tmp_path, reconstruction()) / "images/cam1/9.png").unlink()
    with pytest.raises(DataError, match=r"images.bin: lists images/cam1/9.png.*skip_missing"):
        clip(tmp_path, num_frames=1)
    assert len(clip(tmp_path, num_frames=1, skip_missing=True)["index"]) == 4
    shutil.rmtree(tmp_path / "images")
    with pytest.raises(DataError, match="no images/ folder"):
        clip(tmp_path)


@pytest.mark.parametrize("form", ["binary", "text"])
def test_a_model_that_cannot_be_undistorted_is_refused(tmp_path, form):
    with pytest.raises(DataError, match=r"cameras\.\w+: .*FOV.*image_undistorter"):
        clip(write(tmp_path, reconstruction("FOV"), form))


@pytest.mark.parametrize("name", ["cameras.bin", "images.bin", "frames.bin"])
def test_a_binary_file_that_is_cut_or_declares_too_much_is_refused(tmp_path, name):
    file = write(tmp_path, reconstruction()) / "sparse/0" / name
    content = file.read_bytes()
    for damaged in [b"\xff" * 8 + content[8:], *(content[:end] for end in range(0, len(content), 23))]:
        file.write_bytes(damaged)
        with pytest.raises(DataError, match=name):
            MultiViewDataModule({"test": tmp_path}, 1).setup()


def test_nerfstudios_lists_hold_out_the_frames_of_a_rig(tmp_path):
    write(tmp_path, reconstruction(cameras=2))  # frames 7 to 11
    trained = [f"cam{camera}/{frame}.png" for camera in (1, 2) for frame in (7, 8, 9)]
    (tmp_path / "train_list.txt").write_text("\n".join(trained))
    (tmp_path / "test_list.txt").write_text("\ufeffcam2\\8.png \r\n\r\n./cam1/11.png\r\n")
    for split_by, tested in (("scene", []), ("frame", [1, 4])):
        module = MultiViewDataModule(tmp_path, 1, fractions=(1, 0, 0), split_by=split_by)
        assert (frames_in(module.train_dataloader()), frames_in(module.test_dataloader())) == ([0, 2], tested)
    (tmp_path / "test_list.txt").write_text("11.png")
    with pytest.raises(DataError, match=r"test_list\.txt: lists 11\.png"):
        clip(tmp_path, num_frames=1)
