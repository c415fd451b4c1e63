import io
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError, RobotDataModule
from datamodules.episodes.footage import EpisodeVideo
from datamodules.episodes.tasks import number_tasks
from datamodules.robot import cameras, normalization
from datamodules.testing import DataModuleContract, assert_same
from tests.devices import META, watch
from tests.episodes.files import CAMERA, LENGTHS, assert_paired, edit_info, everything, shown, write_v3

STATE = "observation.state"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_v3(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def twelve(tmp_path_factory):
    return write_v3(tmp_path_factory.mktemp("twelve"), (5, 4, 6) * 4)


class TestContract(DataModuleContract):
    @pytest.fixture(params=[{"shuffle_block": 3, "cache_frames": False}, {"cameras": []}], ids=["blocks", "rows"])
    def make(self, twelve, request):
        return lambda **options: RobotDataModule(twelve, {"action": [0, 1]}, **request.param, **options)


@given(offsets=st.lists(st.integers(-10, 10), min_size=1, max_size=4))
def test_windows_clamp_at_the_ends_of_each_episode(small, offsets):
    batch = everything(small, windows={"action": offsets}, cameras=[])
    starts = np.cumsum([0, *LENGTHS])
    spans = [(start + t, start, start + n - 1) for start, n in zip(starts, LENGTHS, strict=False) for t in range(n)]
    assert batch["action"][..., 0].tolist() == [[min(max(t + x, a), b) for x in offsets] for t, a, b in spans]
    assert batch["action_is_pad"].tolist() == [[not a <= t + x <= b for x in offsets] for t, a, b in spans]
    assert batch[STATE].shape == (27, 2)


@pytest.mark.parametrize("offsets", [[0], [1, -2, 0]])
def test_a_camera_window_always_has_a_time_axis(small, offsets):
    batch = everything(small, windows={"top": offsets, "action": offsets}, image_size=(8, 20))
    assert batch[CAMERA].shape == (27, len(offsets), 3, 8, 20)
    assert torch.equal(shown(batch[CAMERA]), batch["action"][..., 0].long())
    assert torch.equal(batch[f"{CAMERA}_is_pad"], batch["action_is_pad"])
    (empty,) = RobotDataModule({"test": small}, {"top": offsets}).test_dataloader().shard(27, 28)
    assert empty[CAMERA].shape == (0, len(offsets), 3, 16, 16)


@pytest.mark.parametrize("method", normalization.METHODS)
def test_statistics_are_of_training_episodes_and_a_constant_gives_zero(twelve, method):
    raw = everything(twelve, cameras=[])["action"]
    module = RobotDataModule(twelve, cameras=[], normalize=method, batch_size=999)
    train = raw[module.indices("train"), 0].numpy()
    low, high = np.quantile(train, [0, 1] if method == "min_max" else [0.01, 0.99])
    centre, scale = (train.mean(), train.std()) if method == "mean_std" else ((low + high) / 2, (high - low) / 2)
    (batch,) = module.val_dataloader()
    assert np.allclose(batch["action"][:, 0], (raw[batch["index"], 0] - centre) / scale, atol=1e-5)
    assert (batch["action"][:, 1] == 0).all()
    assert torch.allclose(module.unnormalize("action", batch["action"]), raw[batch["index"]], atol=1e-5)
    assert np.allclose(module.normalize("action", raw[batch["index"]].numpy()), batch["action"])
    assert module.stats["action"]["max"].tolist() == [train.max(), 7]


@given(st.integers(1, 40), st.sampled_from([(), (3,), (2, 2)]), st.floats(-1e6, 1e6))
def test_statistics_in_chunks_equal_numpys(count, shape, shift):
    column = (np.random.default_rng(count).normal(size=(2 * count, *shape)) + shift).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(normalization, "CHUNK_VALUES", 16)
        found = normalization.statistics_of(column, np.arange(0, 2 * count, 2))
    for name in ("mean", "std", "min", "max"):
        assert np.allclose(found[name], getattr(np, name)(column[::2].astype(float), 0), rtol=1e-9, atol=1e-7)


def test_a_rollout_inverts_from_the_checkpoint_without_the_data(twelve, tmp_path):
    path = shutil.copytree(twelve, tmp_path / "data")
    module = RobotDataModule(path, {"action": [0, 1]}, cameras=[], normalize={"action": "min_max"})
    batch, file = next(iter(module.train_dataloader())), io.BytesIO()
    torch.save(module.state_dict(), file)
    shutil.rmtree(path)
    later = RobotDataModule(path)
    later.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.allclose(later.unnormalize("action", batch["action"])[:, 0, 0], batch["index"].float(), atol=1e-5)
    assert later.unnormalize(STATE, batch[STATE]) is batch[STATE]
    assert_same(later.stats, module.stats)
    assert later.task_names == {0: "lift", 1: "push"}
    with pytest.raises(ValueError, match=r"must end in shape \(2,\)"):
        later.unnormalize("action", torch.zeros(2, 1))


def test_other_data_is_scaled_and_numbered_as_in_the_checkpoint(twelve, tmp_path):
    trained = RobotDataModule(twelve, cameras=[], normalize="mean_std")
    later = RobotDataModule({"test": write_v3(tmp_path, tasks=("push", "wave"))}, cameras=[], normalize="mean_std")
    with pytest.raises(DataError, match="needs statistics from training episodes"):
        list(later.test_dataloader())
    later.load_state_dict(trained.state_dict())
    (batch,) = later.test_dataloader()
    assert torch.allclose(trained.unnormalize("action", batch["action"])[:, 0], torch.arange(27.0), atol=1e-5)
    assert dict(zip(batch["task"], batch["task_index"].tolist(), strict=True)) == {"push": 1, "wave": 2}


def test_several_datasets_keep_their_numbers_apart_or_say_how_they_differ(small, tmp_path):
    other = write_v3(tmp_path / "other", first=30, tasks=("wave", "lift"))
    assert_paired(batch := everything([small, other]))
    assert batch["episode_index"].unique_consecutive().tolist() == list(range(8))
    assert set(zip(batch["task"], batch["task_index"].tolist(), strict=True)) == {("lift", 0), ("push", 1), ("wave", 2)}
    blind = write_v3(tmp_path / "blind", first=30, cameras=())
    with pytest.raises(DataError, match=f"{CAMERA} is absent here and a colour camera there.*MixedDataModule"):
        everything([small, blind])
    assert len(everything([small, blind], cameras=[])["index"]) == 54
    edit_info(blind, fps=20)
    with pytest.raises(DataError, match="the rate is 20 frames a second here and 10"):
        everything([small, blind], cameras=[])


@given(*[st.dictionaries(st.sampled_from("abcdef"), st.none() | st.integers(0, 4))] * 2)
def test_tasks_get_distinct_numbers_and_keep_known_ones(earlier, own):
    known = number_tasks(earlier)
    numbers = number_tasks(own, known)
    assert known.items() <= numbers.items()
    assert len(set(numbers.values())) == len(earlier | own)


@pytest.mark.parametrize("choice", [{"tasks": ["push"]}, {"tasks": [1]}, {"max_episodes": 4}], ids=str)
def test_a_choice_moves_no_episode_and_keeps_every_split(twelve, choice):
    whole, part = RobotDataModule(twelve), RobotDataModule(twelve, batch_size=99, **choice)
    for split in ("train", "val", "test"):
        assert set() < set(part.indices(split)) <= set(whole.indices(split))
    assert_paired(batch := next(iter(part.train_dataloader())))
    assert part.summary()["facts"]["episodes"] == (6 if "tasks" in choice else 4)
    assert "tasks" not in choice or set(batch["task"]) == {"push"}
    with pytest.raises(DataError, match=r"has no task 'fly'\. There are: 0 \(lift\), 1 \(push\)"):
        RobotDataModule(twelve, tasks=["fly"]).setup()


@pytest.mark.parametrize(("offsets", "most"), [([0], 1), ([-1, 0], 1.5), ([-9, 0], 2)])
def test_blocks_decode_each_frame_about_once(twelve, monkeypatch, offsets, most):
    calls, read_into = [], EpisodeVideo.read_into
    monkeypatch.setattr(EpisodeVideo, "read_into", lambda *x: calls.append(len(x[1])) or read_into(*x))
    windows = {"top": offsets, "action": offsets}
    module = RobotDataModule(twelve, windows, shuffle_block=3, cache_frames=False, batch_size=4, num_workers=2)
    batches, rows = list(module.train_dataloader()), len(module.indices("train"))
    assert all(torch.equal(shown(batch[CAMERA]), batch["action"][..., 0].long()) for batch in batches)
    assert sum(calls) <= most * rows
    assert len(calls) <= len(offsets) * 0.6 * rows
    monkeypatch.setattr(cameras, "MAX_SHARED_BYTES", 4 * 16 * 16 * 3 * 4 * len(offsets) * 2)
    short_of_memory = RobotDataModule(twelve, windows, shuffle_block=3, cache_frames=False, batch_size=4)
    assert_same(list(short_of_memory.train_dataloader()), batches)


def test_blocks_follow_sample_weights(twelve):
    weights = np.arange(60) % 3 / 2
    plain, in_blocks = (
        list(RobotDataModule(twelve, shuffle_block=n, sample_weights=weights, batch_size=4).train_dataloader())
        for n in (1, 3)
    )
    assert sorted(row for x in in_blocks for row in x["index"]) == sorted(row for x in plain for row in x["index"])
    for batch in in_blocks:
        assert_paired(batch)


def test_a_batch_crosses_to_a_device_in_a_few_copies_and_never_waits(small):
    loader = RobotDataModule(small, {"top": [-1, 0]}, normalize="quantile", num_workers=0).train_dataloader()
    batch, traffic = watch(lambda: next(iter(loader.to(META))))
    assert (batch[CAMERA].device, batch[CAMERA].shape[1:]) == (META, (2, 3, 16, 16))
    assert not traffic.waits
    assert len(traffic.copies) <= 4


def test_inspection_and_the_plot(sample):
    module = RobotDataModule(sample("robot"), {"action": range(80), "wrist": [-1, 0]}, batch_size=2)
    facts = module.summary()["facts"]
    assert facts["episodes_per_task"] == {"put the red ball on the plate": 4, "put the blue ball on the plate": 4}
    assert (facts["action_min"][2], facts["action_max"][2]) == (0, 1)
    module.source.fill_cache()
    assert set(module.summary()["facts"]["frames_cached"].values()) == {1}
    figure = module.plot(next(iter(module.val_dataloader())))
    assert [(len(axes.images), len(axes.lines)) for axes in figure.axes] == [(1, 0), (1, 0), (0, 3)] * 2


@pytest.mark.parametrize(
    "bad",
    [
        {"windows": {"action": [0, 0.1]}},
        {"windows": {"action": 16}},
        {"windows": {"action": []}},
        {"windows": range(4)},
        {"normalize": "z"},
        {"normalize": {"action": "z"}},
        {"cameras": [0]},
        {"state": []},
        {"tasks": []},
        {"max_episodes": 0},
        {"shuffle_block": 0},
    ],
    ids=str,
)
def test_a_bad_argument_fails_in_the_constructor(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        RobotDataModule("nowhere", **bad)


@pytest.mark.parametrize("bad", [{"windows": {"actions": [0]}}, {"normalize": {CAMERA: "mean_std"}}], ids=str)
def test_a_key_that_the_data_lacks_is_named_with_those_it_has(small, bad):
    with pytest.raises(DataError, match=f"{next(iter(bad))} names .* one of: .*action"):
        RobotDataModule(small, **bad).setup()
