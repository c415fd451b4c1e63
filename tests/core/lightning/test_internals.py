"""Each private part of Lightning that `core/lightning/internals` relies on, so that a change fails by its name."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors import data_connector

import datamodules
from datamodules.core.lightning.internals.checkpoints import ResumingCheckpoints
from datamodules.core.lightning.internals.epoch_loop import ResumingEpochLoop
from datamodules.core.lightning.internals.fit_loop import ResumingFitLoop
from datamodules.core.lightning.internals.logged import ExactResults
from datamodules.testing import quiet_trainer

OVERRIDDEN = {
    ResumingFitLoop: "run reset on_run_start on_advance_start advance on_advance_end on_run_end teardown "
    "on_load_checkpoint _load_combined_loader_states",
    ResumingEpochLoop: "run on_run_start advance on_advance_end update_lr_schedulers _update_learning_rates",
    ResumingCheckpoints: "dump_checkpoint restore_datamodule _restore_modules_and_callbacks restore_training_state",
    ExactResults: "_extract_batch_size update_metrics",
}
ATTRIBUTES = """
    _accelerator_connector.cluster_environment _checkpoint_connector._loaded_checkpoint
    _logger_connector._callback_metrics _logger_connector._first_loop_iter _logger_connector.on_batch_start
    fit_loop._combined_loader fit_loop._combined_loader_states_to_load fit_loop._data_fetcher
    fit_loop._last_train_dl_reload_epoch fit_loop._loaded_from_state_dict fit_loop._restart_stage
    fit_loop._resuming_from_checkpoint fit_loop.epoch_progress.current.processed fit_loop.skip
    fit_loop._skip_backward fit_loop.is_resuming
    fit_loop.epoch_loop._batches_that_stepped fit_loop.epoch_loop._num_ready_batches_reached
    fit_loop.epoch_loop._results fit_loop.epoch_loop._should_accumulate fit_loop.epoch_loop._should_check_val_fx
    fit_loop.epoch_loop._skip_next_val fit_loop.epoch_loop.batch_progress.is_last_batch
    fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed
    fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed
    fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch fit_loop.epoch_loop.val_loop._results
    test_loop._results validate_loop._results strategy.lr_scheduler_configs
"""
LOCALS = {
    call._call_callback_hooks: {"trainer", "hook_name", "args", "callback", "monitoring_callbacks"},
    call._call_lightning_module_hook: {"trainer", "hook_name", "args"},
}
SEQUENCES = {
    "epoch_loop.advance": ["next(data_fetcher)", 'update_lr_schedulers("step"', '"on_train_batch_end"'],
    "epoch_loop.on_advance_end": ["_skip_next_val", "val_loop.run()", "update_plateau_schedulers=True", "+= 1"],
    "on_advance_end": ["monitoring_callbacks=False", "_module_hook", "monitoring_callbacks=True", "lr_schedulers"],
    "run": ["setup_data()", "self.skip", "self.reset()", "on_run_start()", "while not self.done"],
    "setup_data": ["_check_dataloader_iterable(", "_load_combined_loader_states()", "iter(self._data_fetcher)"],
}


@pytest.mark.parametrize(
    ("ours", "name"), [(ours, name) for ours, names in OVERRIDDEN.items() for name in names.split()], ids=str
)
def test_a_method_that_we_override_has_the_same_parameters(ours, name):
    own, theirs = (list(inspect.signature(getattr(kind, name)).parameters) for kind in (ours, ours.__base__))
    assert name in vars(ours)
    assert own == theirs


@pytest.mark.parametrize("path", ATTRIBUTES.split())
def test_an_attribute_that_we_use_exists(path):
    owner, _, name = path.rpartition(".")
    assert name in dir(attrgetter(owner)(quiet_trainer()))


@pytest.mark.parametrize("function", LOCALS, ids=lambda function: function.__name__)
def test_a_frame_that_we_read_has_its_variables(function):
    assert LOCALS[function] <= {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    assert "callable(fn)" in inspect.getsource(function)


@pytest.mark.parametrize("path", SEQUENCES)
def test_a_loop_that_we_follow_takes_its_steps_in_this_order(path):
    source = inspect.getsource(attrgetter(path)(quiet_trainer().fit_loop))
    assert re.search(".*".join(map(re.escape, SEQUENCES[path])), source, re.DOTALL)


def test_lightning_probes_a_loader_with_iter():
    assert "iter(dataloader)" in inspect.getsource(data_connector._check_dataloader_iterable)


def test_no_other_folder_imports_a_private_name_of_lightning():
    private = re.compile(r"^from lightning\S* import .*\b_\w|trainer\.(fit_loop|_\w)", re.MULTILINE)
    files = [file for file in Path(datamodules.__file__).parent.rglob("*.py") if "internals" not in file.parts]
    assert len(files) > 50
    assert not [file.name for file in files if private.search(file.read_text(encoding="utf-8"))]
