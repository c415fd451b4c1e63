import copy
import inspect

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.testing import assert_same
from transforms import DataTransforms

prepare = DataTransforms().prepare_batch


def pose(x):
    matrix = torch.eye(4).repeat(2, 1, 1)
    matrix[:, 0, 3] = x
    return matrix


def intrinsics(focal):
    return torch.tensor([[focal, 0, 3], [0, focal, 2], [0, 0, 1.0]]).repeat(2, 1, 1)


def make(frames=13, cameras=("a",)):
    """Every value is its own time."""
    keys = [(time, camera) for time in range(frames) for camera in cameras]
    return {
        "rgb": {key: torch.full((2, 3, 4, 6), float(key[0])) for key in keys},
        "depth": {key: torch.full((2, 1, 4, 6), float(key[0])) for key in keys},
        "extrinsics": {key: pose(key[0]) for key in keys},
        "intrinsics": {key: intrinsics(10 + key[0]) for key in keys},
        "action": {time: torch.tensor([time, time]) for time in range(frames)},
    }


def values(entry):
    return {key if isinstance(key, int) else key[0]: int(x.flatten()[0]) for key, x in entry.items()}


def positions(batch):
    return [int(camera.position[0, 0]) for camera in batch["cams"].values()]


def as_plain(batch):
    return {
        name: {key: (x.K, x.Tcw, tuple(x.hw)) for key, x in entry.items()} if name.startswith("cams") else entry
        for name, entry in batch.items()
    }


@settings(max_examples=200)
@given(
    st.integers(1, 30),
    st.integers(1, 4),
    st.sampled_from([0, 1, 5, 9, 13, 41]),
    st.floats(0, 0.999),
    st.none() | st.floats(0.5, 20),
    st.none() | st.floats(0.1, 3),
    st.sets(st.sampled_from(["latent", "orig", "ego", "unbatched", "nan"])),
)
def test_well_formed_batches_equal_the_reference(reference, frames, stride, trim, offset, clip, scale, extras):
    batch = make(frames if stride > 1 or trim else 4 * frames - 3, ("a", 1)) | {"name": "clip"}
    if "latent" in extras:
        batch["lat_rgb"] = batch.pop("rgb")
    if "ego" in extras:
        batch["extrinsics"] |= {(time, "ego"): pose(-time) for time in batch["action"]}
    if "nan" in extras:
        batch["extrinsics"][0, "a"][0, 0, 0] = batch["intrinsics"][0, 1][1, 0, 0] = np.nan
    if "orig" in extras:
        batch["extrinsics_orig"] = {key: x + pose(5) for key, x in batch["extrinsics"].items()}
    if "unbatched" in extras:
        batch["extrinsics"] = {key: x[0] for key, x in batch["extrinsics"].items()}
    before, arguments = copy.deepcopy(batch), (30, stride, trim, offset, clip, scale)
    ours, fps = prepare(batch, *arguments)
    assert_same(batch, before)
    expected, expected_fps = reference("multiview").DataTransforms().prepare_batch(before, *arguments)
    assert (fps, ours["name"]) == (expected_fps, expected.pop("name"))
    assert ours.keys() - expected.keys() == {"name", "pose_valid", "intrinsics_valid", "prepared_fps"}
    torch.testing.assert_close(
        as_plain({name: ours[name] for name in expected}), as_plain(expected), rtol=0, atol=0, equal_nan=True
    )


def test_the_signature_is_the_references(reference):
    def parameters(function):
        return [(p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()]

    assert parameters(prepare) == parameters(reference("multiview").DataTransforms().prepare_batch)


def test_a_missing_pose_is_marked_and_shifts_nothing():
    batch = make()
    del batch["extrinsics"][2, "a"]
    out, _ = prepare(batch, frame_trim=9)
    assert positions(out) == [0, 1, 0, 3, 4, 5, 6, 7, 8]
    assert [key for key, valid in out["pose_valid"].items() if not valid.all()] == [(2, "a")]


def test_sparse_depth_stays_with_its_frame():
    batch = make(17)
    batch["depth"] = {key: x for key, x in batch["depth"].items() if key[0] % 4 == 0}
    assert values(prepare(batch, frame_stride=2)[0]["depth"]) == {0: 0, 2: 4, 4: 8, 6: 12, 8: 16}


@given(st.randoms())
def test_intrinsics_given_once_hold_throughout_whatever_the_order_of_the_dicts(rng):
    batch = make(cameras="ab")
    batch["intrinsics"] = {key: K for key, K in batch["intrinsics"].items() if key[1] == "a" or key[0] == 0}
    batch = {name: dict(rng.sample(list(x.items()), len(x))) for name, x in rng.sample(list(batch.items()), len(batch))}
    out, _ = prepare(batch, frame_trim=5, frame_offset=0.5)
    assert out["frame_indices"] == [4, 5, 6, 7, 8]
    assert [[out["cams"][time, camera].K[0, 0, 0] for time in range(5)] for camera in "ab"] == [
        [*range(14, 19)],
        [10] * 5,
    ]


def test_the_length_rule_and_renumbering_hold_without_stride_or_trim():
    batch = {"rgb": {(time - 1, camera): x for (time, camera), x in make(12)["rgb"].items()}}
    out, _ = prepare(batch)
    assert (values(out["rgb"]), out["frame_indices"]) == ({time: time for time in range(9)}, [*range(-1, 8)])


@pytest.mark.parametrize("bad", [pose(-np.inf), torch.zeros(2, 4, 4), pose(np.nan)[:, :3]])
def test_a_bad_pose_becomes_the_identity_and_is_marked(bad):
    batch = make(5)
    batch["extrinsics"][3, "a"] = bad
    out, _ = prepare(batch)
    assert_same(out["cams"][3, "a"].Tcw, pose(0))
    assert values(out["pose_valid"]) == {0: 1, 1: 1, 2: 1, 3: 0, 4: 1}


@pytest.mark.parametrize("entry", [{0: "a", 1: "b", 7: "c"}, torch.zeros(2, 13)])
def test_an_entry_that_may_or_may_not_be_temporal_is_refused_until_declared(entry):
    batch = {"extra": entry, "pairs": {("a", "b"): 1}} | make()
    with pytest.raises(ValueError, match=r"static=\['extra'\]"):
        prepare(batch, frame_stride=2)
    out, _ = DataTransforms(static=["extra"]).prepare_batch(batch, frame_stride=2)
    assert out["extra"] is entry
    assert out["pairs"] == {("a", "b"): 1}


def test_a_second_call_changes_nothing_and_returns_the_same_fps():
    first, fps = prepare(make(), 30, 3, scale_depth=2)
    for given_fps, flag in ((30, True), (fps, torch.tensor([True, True]))):
        again, second_fps = prepare(first | {"prepared": flag}, given_fps, 3, scale_depth=2)
        assert second_fps == fps == 10
        assert_same(again["depth"], first["depth"])


def test_actions_keep_their_frames_or_go():
    batch = make()
    del batch["action"][12]
    assert len(prepare(batch, frame_trim=13)[0]["action"]) == 12
    batch["action"] = {time: batch["action"][time] for time in range(3)}
    assert prepare(batch, frame_trim=5, frame_offset=0.99)[0]["action"] == {}


def test_compressed_latents_follow_a_trim_and_refuse_a_stride():
    batch = make(cameras="ab")
    del batch["rgb"]
    batch["lat_rgb"] = {
        (time, camera): torch.zeros(2, 16, side, 3) for time in range(4) for camera, side in (("a", 1), ("b", 2))
    }
    for trim, latents in ((13, 4), (5, 2)):
        out, _ = prepare(batch, frame_trim=trim)
        assert (len(out["lat_rgb"]), len(out["cams"])) == (2 * latents, 2 * trim)
        assert [out["cams"][4, camera].hw for camera in "ab"] == [(8, 24), (16, 24)]
    with pytest.raises(ValueError, match="before encoding"):
        prepare(batch, frame_stride=2)


def test_numpy_keys_flow_and_fps_in_the_batch_follow_the_window():
    batch = make() | {"fps": torch.tensor([30.0, 60.0])}
    batch["action"] = {np.int64(time): x for time, x in batch["action"].items()}
    batch["flow"] = {(3, "a"): {(6, "a"): 36, (4, "a"): 34}}
    batch["paired_flow"] = {((3, "a"), (6, "a")): 36, ((3, "a"), (4, "a")): 34}
    out, fps = prepare(batch, [30, 60], 3.0)
    assert fps == out["fps"].tolist() == [10, 20]
    assert values(out["action"]) == {time: 3 * time for time in range(5)}
    assert (out["flow"], out["paired_flow"]) == ({(1, "a"): {(2, "a"): 36}}, {((1, "a"), (2, "a")): 36})


def test_anchoring_comes_after_the_window_and_scale_scene_moves_cameras_too():
    batch = make()
    batch["extrinsics"] = {key: x.double() + pose(5e9).double() - pose(0) for key, x in batch["extrinsics"].items()}
    out, _ = DataTransforms(reference_camera="a", scale_scene=2).prepare_batch(batch, frame_trim=5, frame_offset=0.99)
    assert (positions(out), list(values(out["depth"]).values())) == ([0, 2, 4, 6, 8], [16, 18, 20, 22, 24])
    assert out["cams_orig"][1, "a"].position[0, 0] == 5e9 + 9


def test_the_offset_reaches_the_last_frame_and_a_short_clip_is_reported(caplog):
    assert prepare(make(), frame_trim=8, frame_offset=0.999)[0]["frame_indices"] == [8, 9, 10, 11, 12]
    for arguments in ({"frame_trim": 4}, {"frame_stride": 4}, {"frame_trim": 41}):
        caplog.clear()
        prepare(make(), **arguments)
        assert "of 13 frames" in caplog.text


def test_cameras_are_built_for_depth_alone_and_for_views_without_images():
    batch = make(5) | {"cams": None, "rgb": None}
    batch["extrinsics"][0, "target"] = pose(1)
    out, _ = prepare(batch)
    assert out["cams"][0, "target"].hw == out["cams"][0, "a"].hw == (4, 6)
    assert (bool(out["intrinsics_valid"][0, "target"]), bool(out["intrinsics_valid"][0, "a"].all())) == (False, True)
    assert prepare(make(5) | {"depth": None}, clip_depth=1)[0]["depth"] is None


@pytest.mark.parametrize(
    ("changes", "arguments", "cause"),
    [
        ({}, {"frame_stride": -1}, "frame_stride"),
        ({}, {"frame_stride": 1.5}, "frame_stride"),
        ({}, {"frame_offset": 7}, "frame_offset"),
        ({}, {"clip_depth": 0}, "clip_depth"),
        ({}, {"scale_depth": -1}, "scale_depth"),
        ({"extrinsics": [None, {}]}, {}, "extrinsics.*not a list"),
        ({"depth": [None]}, {"clip_depth": 1}, "depth.*not a list"),
        ({"extrinsics": {}}, {}, "no pose"),
        ({"rgb": None, "depth": None}, {}, "no single image size"),
    ],
)
def test_bad_input_gets_a_clear_error(changes, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        prepare(make() | changes, **arguments)


def test_keys_that_only_equal_times_are_not_taken_for_those_of_an_earlier_batch():
    prepare(make(5) | {"extra": {0: pose(0), 1: pose(1)}}, frame_trim=1)
    flags = {False: pose(0), True: pose(1)}
    assert list(prepare(make(5) | {"extra": flags}, frame_trim=1)[0]["extra"]) == [False, True]
