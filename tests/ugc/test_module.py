import os
import pickle
import shutil

import fsspec
import numpy as np
import pytest
import torch

from datamodules import Context, DataError, UGCDataModule
from datamodules.testing import DataModuleContract, assert_same
from transforms import pad_events


class TestContract(DataModuleContract):
    @pytest.fixture(params=[False, True], ids=["padded", "packed"])
    def make(self, sample, request):
        return lambda **options: UGCDataModule(sample("ugc"), "all", packed=request.param, **options)


@pytest.fixture
def root(sample, tmp_path):
    return shutil.copytree(sample("ugc"), tmp_path / "release")


def change(name, edit, split="A_val"):
    def damage(root):
        if name.endswith(".npy"):
            np.save(root / "features" / split / name, edit(np.load(root / "features" / split / name)))
        else:
            events = dict(np.load(root / "splits" / split / "events.npz"))
            np.savez(root / "splits" / split / "events.npz", **events | {name: edit(events[name])})

    return damage


def put(place, value):
    return lambda array: np.r_[array[:place], [value], array[place + 1 :]]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("subset", ["paired", "all"])
def test_every_event_equals_the_references(sample, reference, subset, packed):
    module = UGCDataModule(sample("ugc"), subset, ["B_train", "A_train"], packed, batch_size=5)
    oracle, seen = (
        {name: reference("ugc").load_split(sample("ugc"), name) for name in reference("ugc").SPLITS},
        [],
    )
    for batch in [*module.train_dataloader(), *module.val_dataloader(), *module.test_dataloader()]:
        ids, groups = module.event_ids(batch["index"]), module.group_ids(batch["index"])
        for row, name in enumerate(ids):
            event = oracle[name.partition("-")[0]].event(batch["event_index"][row])
            assert [name, groups[row], batch["label"][row], batch["paired"][row]] == list(event.values())[1:5]
            for key, unit in (("posts", "post"), ("regions", "image")):
                if packed:
                    items = batch[key][slice(*batch[f"{unit}_offsets"][row : row + 2])]
                else:
                    items = batch[key][row][batch[f"{unit}_mask"][row]]
                    assert not batch[key][row][~batch[f"{unit}_mask"][row]].any()
                assert_same(items.flatten(0, -2), torch.tensor(event[key]))
        seen += ids.tolist()
    assert sorted(seen) == sorted(x for split in oracle.values() for x in split.ids[split.paired | (subset == "all")])


@pytest.mark.parametrize("caps", [{}, {"max_posts": 2, "max_images": 1}, {"max_posts": 0, "max_images": 0}], ids=str)
def test_padding_a_packed_batch_gives_the_padded_one(sample, caps):
    padded = list(UGCDataModule(sample("ugc"), "all", batch_size=3, **caps).val_dataloader())
    assert_same(
        list(
            UGCDataModule(
                sample("ugc"), "all", packed=True, transform=pad_events, batch_size=3, **caps
            ).val_dataloader()
        ),
        padded,
    )
    assert not caps or max(batch["posts"].shape[1] for batch in padded) == caps["max_posts"]


@pytest.mark.parametrize("packed", [False, True])
def test_events_with_no_post_and_batches_with_no_image(root, packed):
    change("text_event_offsets.npy", lambda offsets: put(4, offsets[3])(offsets))(root)
    batch = pad_events(list(UGCDataModule(root, "all", packed=packed, batch_size=1).val_dataloader())[3])
    assert (batch["posts"].shape, batch["regions"].shape) == ((1, 0, 1024), (1, 0, 81, 1152))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("stored", "dtype"), [("<f2", torch.float16), (">f8", torch.float64)])
def test_posts_keep_their_type_in_any_byte_or_memory_order(root, stored, dtype, packed):
    expected = next(iter(UGCDataModule(root, packed=packed).val_dataloader()))
    for split in ("A_train", "A_val", "A_test"):
        change("text.npy", lambda text: text.astype(stored, order="F"), split)(root)
        change("regions.npy", np.asfortranarray, split)(root)
    assert_same(
        next(iter(UGCDataModule(root, packed=packed).val_dataloader())),
        expected | {"posts": expected["posts"].to(dtype)},
    )


def test_only_the_splits_in_use_need_to_exist(root):
    for part in ("features", "splits"):
        for name in ("B_train", "A_test"):
            shutil.rmtree(root / part / name)
    module = UGCDataModule(root)
    assert list(module.train_dataloader())
    with pytest.raises(DataError, match="A_test: is missing"):
        module.test_dataloader()
    with pytest.raises(DataError, match=r"B_train/events\.npz: is missing"):
        UGCDataModule(root, train_splits=["B_train"]).setup()


def test_the_class_count_comes_from_the_labels(root):
    change("y", put(0, 4))(root)
    assert UGCDataModule(root).num_classes == 5


def test_a_content_group_on_two_sides(root):
    change("groups", put(0, "A_train-group-0"))(root)
    with pytest.raises(DataError, match=r"train and val share 1 group.*A_train-group-0.*A_train and .*A_val"):
        UGCDataModule(root).setup()
    assert "A_train-group-0" not in UGCDataModule(root, on_overlap="drop").groups("train")


def test_fine_tuning_remembers_what_the_first_run_trained_on(root):
    state = UGCDataModule(root, train_splits=["B_train"]).state_dict()
    change("groups", put(0, "B_train-group-0"))(root)
    module = UGCDataModule(root)
    module.setup()
    with pytest.raises(DataError, match="B_train-group-0"):
        module.load_state_dict(state)


def cut(name):
    return lambda root: (root / name).write_bytes((root / name).read_bytes()[:-99])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (change("y", lambda y: y[1:]), "events.npz: .*lengths disagree"),
        (change("y", put(2, -1)), "events.npz: event 2 has label -1"),
        (change("y", put(2, 0.5)), "events.npz: y: must be a list of whole"),
        (change("ids", put(2, "A_val-event-0")), "events.npz: 1 event id.*repeated"),
        (change("ids", lambda ids: ids.astype(object)), "events.npz: .*pickled"),
        (change("paired", put(3, True)), "events.npz: the paired flag of event 3"),
        (change("text.npy", lambda text: text[:, 1:]), "text.npy: has shape"),
        (change("text.npy", lambda text: text.astype(int)), "text.npy: has shape"),
        (change("text.npy", lambda text: text[:1].astype(object)), "text.npy: .*pickled"),
        (change("regions.npy", lambda regions: regions.astype("f4")), "regions.npy: .*float16 is needed"),
        (change("text_event_offsets.npy", lambda x: x[1:]), "text_event_offsets.npy: has 6 offsets"),
        (change("text_event_offsets.npy", lambda x: x + 1), "text_event_offsets.npy: runs from 1"),
        (
            change("text_event_offsets.npy", lambda x: put(2, 0)(x).astype("u8")),
            "text_event_offsets.npy: goes backwards",
        ),
        (
            change("region_event_offsets.npy", put(1, 80)),
            "region_event_offsets.npy: event 1 starts in the middle",
        ),
        (change("region_image_offsets.npy", put(1, 80)), "region_image_offsets.npy: image 0 has 80"),
        (change("region_image_offsets.npy", lambda x: x[:0]), "region_image_offsets.npy: is empty"),
        (cut("features/A_val/regions.npy"), "regions.npy: .*cut short"),
        (cut("splits/A_val/events.npz"), "events.npz: .*cut short"),
        (lambda root: (root / "features/A_val/text.npy").unlink(), "text.npy: is missing"),
        (
            lambda root: (root / "features/A_val/text.npy").write_bytes(pickle.dumps([1])),
            "text.npy: .*pickle",
        ),
    ],
)
def test_each_fault_names_its_split_and_file(root, damage, cause):
    damage(root)
    with pytest.raises(DataError, match=f"A_val/{cause}"):
        UGCDataModule(root).setup()


def test_non_finite_features_are_found_by_the_scan_and_not_by_setup(root):
    change("regions.npy", put(85, np.full(1152, -np.inf, "f2")))(root)
    change("text.npy", put(0, np.full(1024, np.nan, "f4")))(root)
    source = UGCDataModule(root).source
    with pytest.raises(DataError, match=r"(?s)text\.npy: row 0, of event 'A_val-event-0'.*regions\.npy: row 85"):
        source.scan()


def test_the_stratum_is_the_label(root):
    change("y", lambda y: (np.arange(len(y)) == 0).astype(int), "A_train")(root)
    module = UGCDataModule(root, sample_weights="balanced", batch_size=1000)
    labels = torch.cat([batch["label"] for _ in range(8) for batch in module.train_dataloader()])
    assert 0.35 < labels.float().mean() < 0.65


def test_the_release_may_be_at_a_url(sample):
    memory = fsspec.filesystem("memory")
    memory.put(str(sample("ugc")), "/ugc-release", recursive=True)
    try:
        remote = list(UGCDataModule("memory://ugc-release").val_dataloader())
    finally:
        memory.rm("/ugc-release", recursive=True)
    assert_same(remote, list(UGCDataModule(sample("ugc")).val_dataloader()))


def test_features_that_are_rewritten_after_setup_are_refused(root):
    module = UGCDataModule(root)
    module.setup()
    change("text.npy", np.negative)(root)
    os.utime(root / "features/A_val/text.npy", ns=(0, 0))
    with pytest.raises(DataError, match=r"A_val/text\.npy: changed"):
        next(iter(module.val_dataloader()))


def test_features_that_are_cut_during_a_pass_give_an_error_and_not_a_crash(root):
    module = UGCDataModule(root, "all", batch_size=1, num_workers=0)
    module.source.rows_per_load = 1
    batches = iter(module.train_dataloader())
    next(batches)
    os.truncate(root / "features/A_train/text.npy", 0)
    with pytest.raises(DataError, match=r"A_train/text\.npy: changed size"):
        list(batches)


def test_a_batch_travels_packed_and_is_padded_on_arrival(sample):
    module = UGCDataModule(sample("ugc"), "all", batch_size=5)
    rows = module.indices("val")[:5]
    context = Context("val", 0, 0, rows, will_move=True)
    (compact,) = module.source.load([(*module.source.read_steps(context, [5]), context)])
    assert compact["regions"].dim() == 3
    assert_same(module.source.finish(compact, context), next(iter(module.val_dataloader())))
