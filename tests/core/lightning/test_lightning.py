import pickle
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from datamodules import DataError, Drop7DataModule
from datamodules.testing import Probe, assert_same, quiet_trainer
from datamodules.testing.contract import add_noise
from tests.core.numbers import Numbers, sides, write


@pytest.fixture
def make(tmp_path):
    file = write(tmp_path / "rows.txt", range(40))
    return lambda **options: Numbers(file, **{"batch_size": 4, "split_method": "permutation", **options})  # 8 steps


def stream(module, trainer=None, model=None, **options):
    model = model or Probe()
    (trainer or quiet_trainer(**options)).fit(model, module)
    return model.seen["train"]


def readers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("datamodules")]


@pytest.mark.parametrize(
    "options",
    [{"num_sanity_val_steps": 2}, {"reload_dataloaders_every_n_epochs": 1}, {"precision": "bf16-mixed"}],
    ids=str,
)
def test_trainer_options_do_not_change_the_stream(make, options):
    loader = make().train_dataloader()
    seen = stream(make(), max_epochs=2, **options)
    assert seen == stream(make(), max_epochs=2)
    assert [rows for rows, _ in seen] == [batch["index"].tolist() for _ in range(2) for batch in loader]


def test_overfit_batches_repeats_the_same_batches(make):
    seen = stream(make(), max_epochs=3, overfit_batches=2)
    assert seen == seen[:2] * 3


def test_fast_dev_run_takes_one_batch_and_leaves_no_thread(make):
    assert len(stream(make(num_workers=2), fast_dev_run=True)) == 1
    assert not readers()


def test_a_second_fit_follows_its_trainer(make):
    module, trainer, expected = make(), quiet_trainer(max_epochs=1), stream(make(), max_epochs=2)
    assert stream(module, trainer) == expected[:8]
    trainer.fit_loop.max_epochs = 2
    assert stream(module, trainer) == expected[8:]
    assert stream(module, max_epochs=2) == expected


def test_looking_at_batches_does_not_disturb_a_run(make):
    class Curious(Callback):
        def look(self, trainer, *_):
            next(iter(trainer.datamodule.train_dataloader()))
            next(iter(trainer.train_dataloader))

        on_train_start = on_train_epoch_start = on_train_batch_end = look

    module = make()
    next(iter(module.train_dataloader()))
    assert stream(module, max_epochs=2, callbacks=Curious()) == stream(make(), max_epochs=2)


def test_fit_after_the_batch_size_finder_starts_at_the_beginning(make, tmp_path):
    module, trainer, model = make(), quiet_trainer(max_epochs=2, default_root_dir=tmp_path), Probe()
    size = Tuner(trainer).scale_batch_size(model, datamodule=module, max_trials=3)
    assert module.batch_size == module.hparams.batch_size == size > 4
    model.seen["train"].clear()
    assert stream(module, trainer, model) == stream(make(batch_size=size), max_epochs=2)


def test_fit_after_the_learning_rate_finder_starts_at_the_beginning(make, tmp_path):
    module, trainer, model = make(), quiet_trainer(max_epochs=2, default_root_dir=tmp_path), Probe()
    model.lr = 0.1
    Tuner(trainer).lr_find(model, datamodule=module, num_training=20, max_lr=0.01, update_attr=False)
    model.seen["train"].clear()
    assert stream(module, trainer, model) == stream(make(), max_epochs=2)


def test_predict_covers_every_row_in_source_order(make):
    assert torch.cat(quiet_trainer().predict(Probe(), make(batch_size=3))).tolist() == list(range(40))


def test_a_stage_with_no_rows_is_an_error(make):
    with pytest.raises(DataError, match="the test split has no rows"):
        quiet_trainer().test(Probe(), make(fractions=(0.5, 0.5, 0)))


def test_log_infers_the_batch_size(make):
    class Logging(Probe):
        def test_step(self, batch):
            self.log("mean", batch["key"].float().mean())

    (result,) = quiet_trainer().test(Logging(), make(batch_size=3), verbose=False)
    assert result["mean"] == pytest.approx(make().groups("test").mean())


def test_the_models_own_transfer_hook_still_runs_on_finished_batches(make):
    class Hooked(Probe):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.keys = list(batch)
            return batch

    stream(make(transform=add_noise, transform_on="device"), model=(model := Hooked()), fast_dev_run=True)
    assert model.keys == ["index", "key", "noise"]


@pytest.mark.parametrize(("where", "thread"), [("loader", "datamodules"), ("auto", "Main"), ("device", "Main")])
def test_the_hook_runs_where_it_was_asked_to(make, where, thread):
    names = set()

    def hook(batch, context):
        names.add("Main" if threading.current_thread() is caller else threading.current_thread().name[:11])
        return batch

    caller = threading.current_thread()
    stream(make(transform=hook, transform_on=where, num_workers=1), max_epochs=1)
    assert names == {thread}


def checkpoint_of(module, file):
    stream(module, trainer := quiet_trainer(max_steps=3))
    trainer.save_checkpoint(file)
    return file


def test_load_from_checkpoint_restores_paths_arguments_and_a_named_transform(make, tmp_path):
    module = make(transform=add_noise, cache_dir=Path(tmp_path / "cache"), bucket=True, fractions=(0.5, 0.25, 0.25))
    loaded = Numbers.load_from_checkpoint(checkpoint_of(module, tmp_path / "a.ckpt"), weights_only=True, split_seed=3)
    assert loaded.bucket
    assert sides(loaded) == sides(module)
    fresh = make(transform=add_noise, bucket=True, fractions=(0.5, 0.25, 0.25))
    assert_same(list(loaded.train_dataloader()), list(fresh.train_dataloader())[3:])


def test_a_transform_without_a_name_is_asked_for_and_never_silently_lost(make, tmp_path):
    file = checkpoint_of(make(transform=lambda batch, context: batch), tmp_path / "a.ckpt")
    with pytest.raises(ValueError, match="pass transform="):
        list(Numbers.load_from_checkpoint(file).val_dataloader())
    assert list(Numbers.load_from_checkpoint(file, transform=None).val_dataloader())


@pytest.mark.parametrize("stage", ["training_step", "validation_step"])
def test_an_error_in_the_model_leaves_no_thread(make, stage):
    failing = type("Failing", (Probe,), {stage: lambda self, batch: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        stream(make(num_workers=2), model=failing(), max_epochs=1, val_check_interval=2)
    assert not readers()


def test_the_tuner_stops_at_the_size_of_the_data(make, tmp_path):
    trainer = quiet_trainer(max_epochs=1, default_root_dir=tmp_path)
    assert Tuner(trainer).scale_batch_size(Probe(), datamodule=make()) == 32


def test_a_prediction_writer_gets_the_rows_of_each_batch(make):
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, prediction, batch_indices, *_):
            assert batch_indices == prediction.tolist()

        def write_on_epoch_end(self, trainer, model, predictions, batch_indices):
            self.rows = batch_indices

    quiet_trainer(callbacks=(writer := Writer("batch_and_epoch"))).predict(Probe(), make(eval_batch_size=25))
    assert writer.rows == [[list(range(25)), list(range(25, 40))]]


def test_deepspeeds_strategy_finds_the_batch_size(make):
    """DeepSpeed needs a GPU, so this calls the strategy's own method on a stand-in for the strategy."""
    model = Probe()
    stream(make(batch_size=7), model=model, fast_dev_run=True)
    assert DeepSpeedStrategy._auto_select_batch_size(SimpleNamespace(lightning_module=model)) == 7


@pytest.mark.parametrize("name", ["train_dataloaders", "datamodule"])
def test_a_trainer_of_the_other_package_is_told_the_cause(make, name):
    class Model(pytorch_lightning.LightningModule):
        training_step = configure_optimizers = lambda self, *_: None

    trainer = pytorch_lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, max_epochs=1)
    with pytest.raises(RuntimeError, match=r"import lightning\.pytorch as pl"):
        trainer.fit(Model(), **{name: make()})


def test_a_subclass_with_a_stock_loader_resumes_as_in_stock_lightning(make, tmp_path):
    class Stock(Numbers):
        def train_dataloader(self):
            return DataLoader(self.dataset("train"), 4)

    def stock():
        return Stock(make().path, split_method="permutation")

    for first in (stock(), make()):
        stream(first, trainer := quiet_trainer(max_epochs=1))
        trainer.save_checkpoint(tmp_path / "end.ckpt", weights_only=False)
        (again := quiet_trainer(max_epochs=2)).fit(model := Probe(), stock(), ckpt_path=tmp_path / "end.ckpt")
        assert (len(model.seen["train"]), again.global_step) == (8, 16)


def test_a_loader_of_ours_inside_another_iterable_moves_on_with_the_epochs(make):
    class Wrapped(Numbers):
        def train_dataloader(self):
            loader = super().train_dataloader()
            return type("Wrapper", (), {"__iter__": lambda _: iter(loader), "__len__": lambda _: len(loader)})()

    module = Wrapped(make().path, batch_size=4, split_method="permutation")
    assert stream(module, max_epochs=2) == stream(make(), max_epochs=2)


def test_a_renamed_class_finds_its_split_in_a_checkpoint_of_weights_alone(make, tmp_path):
    class Renamed(Numbers):
        pass

    saver = ModelCheckpoint(tmp_path, save_weights_only=True)
    stream(make(), max_epochs=1, callbacks=saver, enable_checkpointing=True)
    other = Renamed(make().path, split_seed=5)
    quiet_trainer().test(Probe(), other, ckpt_path=saver.best_model_path, verbose=False)
    assert sides(other) == sides(Renamed.load_from_checkpoint(saver.best_model_path, split_seed=5)) == sides(make())


def test_a_pickle_keeps_its_split_when_data_is_added(tmp_path):
    write(tmp_path / "a.txt", range(100))
    module = Numbers(tmp_path, split_method="permutation")
    before = sides(module)
    write(tmp_path / "b.txt", range(100, 130))
    after = sides(pickle.loads(pickle.dumps(module)))
    assert {split: [key for key in keys if key < 100] for split, keys in after.items()} == before
    assert sum(map(len, after.values())) == 130


def test_a_datamodule_built_inside_anothers_constructor_records_its_own_arguments(make):
    class Outer(Numbers):
        def __init__(self, path, flavour, **common):
            super().__init__(path, **common)
            self.inner = Numbers(path, batch_size=3)

    outer = Outer(make().path, "plain", batch_size=9, seed=4)
    assert (outer.hparams.flavour, outer.hparams.batch_size, outer.hparams.seed) == ("plain", 9, 4)
    assert (outer.inner.hparams.batch_size, outer.inner.hparams.seed) == (3, 0)
    assert "flavour" not in outer.inner.hparams


def test_log_takes_the_batch_size_from_the_row_numbers_without_a_warning(make):
    class Logging(Probe):
        def test_step(self, batch):
            self.log("mean", batch["key"].float().mean())

    module = make(batch_size=3, transform=lambda batch, context: batch | {"ragged": torch.zeros(17)})
    with warnings.catch_warnings(record=True, action="always") as caught:
        (result,) = quiet_trainer().test(Logging(), module, verbose=False)
    assert result["mean"] == pytest.approx(make().groups("test").mean())
    assert not [warning for warning in caught if "batch_size" in str(warning.message)]


def test_two_rows_can_be_predicted_but_not_trained_on(tmp_path):
    module = Numbers(write(tmp_path / "rows.txt", [5, 6]))
    assert torch.cat(quiet_trainer().predict(Probe(), module)).tolist() == [0, 1]
    with pytest.raises(DataError, match="cannot fill"):
        stream(module, max_epochs=1)


def test_weights_that_are_too_many_to_store_are_asked_for_again(tmp_path):
    file, weights = write(tmp_path / "rows.txt", range(10_001)), [1.0] * 10_001
    checkpoint = checkpoint_of(Numbers(file, sample_weights=weights), tmp_path / "a.ckpt")
    with pytest.raises(ValueError, match="Pass sample_weights= again"):
        Numbers.load_from_checkpoint(checkpoint)
    assert len(Numbers.load_from_checkpoint(checkpoint, sample_weights=weights).train_dataloader()) > 200


@pytest.mark.parametrize(("name", "value"), [("path", ["other"]), ("strata", [0, 1]), ("mirror", False)])
def test_an_argument_that_set_up_has_used_cannot_be_changed(sample, name, value):
    module = Drop7DataModule(sample("drop7"), mirror=True)
    module.setup()
    with pytest.raises(AttributeError, match=f"is set up, so {name} cannot change"):
        setattr(module, name, value)


@pytest.mark.parametrize(("name", "same", "other"), [("fold", 0, 1), ("split_seed", 3, 4)])
def test_the_split_cannot_be_changed_even_before_set_up(make, name, same, other):
    module = make(folds=2, fold=0, split_seed=3)
    setattr(module, name, same)
    with pytest.raises(AttributeError, match=f"Pass {name}= to a new one"):
        setattr(module, name, other)


def test_one_given_group_is_told_how_to_do_without_a_cut_for_val(tmp_path):
    with pytest.raises(DataError, match='or add a "val" to path'):
        Numbers({"train": write(tmp_path / "rows.txt", [1, 1])}).train_dataloader().current_batches()


def test_a_subclass_may_set_its_own_arguments_and_repeat_a_value_after_set_up(make):
    module = make()
    module.setup()
    module.bucket, module.path = True, list(module.path)
    assert module.bucket
