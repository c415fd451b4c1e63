import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import Context, MultiViewDataModule
from datamodules.multiview import Scene, View, pinhole, pose_overlap, select_by_overlap
from datamodules.multiview.sample import look_at
from datamodules.multiview.sampling import ClipPlan, Pool, Sampling
from tests.multiview.formats import frames_in

ANGLES = np.linspace(0, 2 * np.pi, 200, endpoint=False)
RING = np.stack([look_at(np.array([3 * np.cos(a), 3 * np.sin(a), 0]), np.zeros(3)) for a in ANGLES])


def read_ring(path):
    return Scene([View(np.zeros((200, 2, 2, 3), np.uint8), RING, pinhole(2, 2, 0.5, 0.5))], fps=30)


def module_of(folder, split="train", **options):
    return MultiViewDataModule(
        {split: folder}, 5, reader=read_ring, fractions=(1, 0, 0), batch_size=500, cache_frames=False, **options
    )


def clips_of(loader):
    (batch,) = loader
    return batch["frame_indices"][batch["index"].argsort()].numpy()


@given(st.integers(1, 6), st.integers(1, 4), st.integers(0, 5), st.none() | st.integers(1, 90), st.integers(0, 60))
def test_clips_stay_in_their_pool_and_evaluation_reaches_both_ends(num_frames, low, more, clips_per_scene, spare):
    sampling = Sampling(num_frames, low, low + more, clips_per_scene, to_the_end=True)
    frames = 3 * np.arange(sampling.span + spare, dtype=np.int32)
    for split, count in (
        ("train", sampling.training_clips(len(frames))),
        ("val", sampling.evaluation_clips(len(frames))),
    ):
        rows = 7 + 2 * np.arange(count)
        clips = ClipPlan([Pool(0, frames, rows, sampling)], num_frames, None, None).clips(
            rows, Context(split, 1, 0, rows)
        )
        assert clips.frames.shape == (count, num_frames)
        assert (np.diff(clips.frames) == 3 * clips.strides[:, None]).all()
        assert low <= clips.strides.min() <= clips.strides.max() <= (low + more if split == "train" else low)
    assert (clips.frames[0, 0], clips.frames[-1, -1]) == (0, frames[-1])
    assert (clips.frames[1:, 0] - clips.frames[:-1, -1] <= 3).all()


def test_clips_per_scene_sets_the_training_rows_and_spreads_them(tmp_path):
    assert len(module_of(tmp_path, frame_stride=20).indices("train")) == 2
    starts = clips_of(module_of(tmp_path, frame_stride=20, clips_per_scene=40).train_dataloader())[:, 0]
    assert (starts // 3).tolist() == list(range(40))
    assert len(module_of(tmp_path, clips_per_scene=3).indices("train")) == 3
    for count in (1, 40):
        evaluation = module_of(tmp_path, "test", frame_stride=20, clips_per_scene=count).test_dataloader()
        assert clips_of(evaluation)[:, 0].tolist() == [0, 81, 119]


def test_a_random_stride_takes_every_value_that_fits_and_follows_the_seed(tmp_path):
    def module(seed):
        return module_of(tmp_path, frame_stride=(45, 80), clips_per_scene=100, seed=seed)

    (batch,) = module(0).train_dataloader()
    strides = batch["frame_indices"].diff()[:, 0]
    assert set(strides.tolist()) == {45, 46, 47, 48, 49}
    assert np.allclose(batch["fps"], 30 / strides)
    first, again, other = (clips_of(module(seed).train_dataloader()) for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def any_frames(poses, num_frames, rng):
    assert np.allclose(poses, RING)
    return rng.choice(len(poses), num_frames, replace=False)


@pytest.mark.parametrize("selector", [any_frames, "overlap"])
def test_a_selector_is_seeded_in_training_and_fixed_in_evaluation(tmp_path, selector):
    loader, again = (module_of(tmp_path, select_frames=selector).train_dataloader() for _ in range(2))
    first, second = clips_of(loader), clips_of(loader)
    assert np.array_equal(first, clips_of(again))
    assert not np.array_equal(first, second)
    fixed = [clips_of(module_of(tmp_path, "test", select_frames=selector, seed=n).test_dataloader()) for n in (0, 1)]
    assert np.array_equal(*fixed)
    assert len(np.unique(fixed[0], axis=0)) == 40


def test_evaluation_by_overlap_covers_the_scene(tmp_path):
    loader = module_of(tmp_path, "test", select_frames=select_by_overlap).test_dataloader()
    assert np.diff(frames_in(loader), prepend=0, append=199).max() <= 5


@pytest.mark.parametrize("result", [[0, 1], [0, 1, 2, 3, 200], [-1, 1, 2, 3, 4], [0.5] * 5])
def test_a_selectors_bad_result_is_refused(tmp_path, result):
    with pytest.raises(ValueError, match="5 whole numbers from 0 to 199"):
        list(module_of(tmp_path, select_frames=lambda *_: result).train_dataloader())


@given(st.integers(0, 199), st.sampled_from([1e-3, 1, 1e3]), st.integers(0, 9))
def test_overlap_chooses_distinct_posed_frames_that_look_the_same_way(anchor, scale, seed):
    poses = RING[np.random.default_rng(0).permutation(200)]
    poses[:, :3, 3] *= scale
    poses[::7] = np.nan
    chosen = select_by_overlap(poses, 6, np.random.default_rng(seed), anchor)
    assert len(set(chosen.tolist())) == 6
    assert abs(chosen[0] - anchor) == (anchor % 7 == 0)
    assert (poses[chosen, :3, 2] @ poses[chosen[0], :3, 2] >= 0.5).all()


def test_overlap_falls_with_distance_and_with_angle():
    poses = np.tile(np.eye(4), (4, 1, 1))
    poses[1:3, 0, 3] = 1.2, 9
    poses[3] = np.diag([-1, 1, -1, 1])
    assert pose_overlap(poses, 0, depth=2).tolist() == pytest.approx([1, 0.5, 0, 0], abs=0.11)
    assert select_by_overlap(poses[[0, 2, 1]], 2, np.random.default_rng(0), 0, least=0.9, depth=2).tolist() == [0, 2]


@pytest.mark.parametrize("split_by", ["scene", "frame"])
@pytest.mark.parametrize("clips", [1, 42, 500])
def test_predict_covers_a_training_scene_however_many_clips_training_takes(tmp_path, split_by, clips):
    options = {"fractions": (1, 0, 0), "split_by": split_by, "holdout_every": None, "batch_size": 500}
    module = MultiViewDataModule(tmp_path, 9, reader=read_ring, clips_per_scene=clips, cache_frames=False, **options)
    assert len(module.indices("train")) == clips
    assert frames_in(module.predict_dataloader()) == list(range(200))
    assert set(module.splits_of(module.indices("predict"))) == {"train"}
