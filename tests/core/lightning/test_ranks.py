"""Two real ranks on gloo. All scenarios run in one job, and each test reads its part of the results."""

import json

import pytest
import torch

from tests.processes import run_together


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_together(["-m", "tests.core.lightning.ranks_job", folder])
    found = json.loads((folder / "results.json").read_text())

    def result(name):
        assert not isinstance(found[name], str), found[name]
        return found[name]

    return result


def test_synced_logs_are_true_means_and_every_rank_takes_as_many_steps(results):
    three, thirteen = results("means")
    assert three == {"constant": 1.0, "largest": 12.0, "mean_epoch": 11.0, "steps": [[10.5, 12.0]] * 2}
    assert thirteen == {"constant": 1.0, "largest": 22.0, "mean_epoch": 16.0, "steps": [[13.5, 20.0]] * 2}


def test_a_whole_run_with_weights_resumes_on_as_many_ranks(results):
    unbroken, *resumed = results("whole_run")
    assert unbroken["epoch_ends"] == 3
    assert resumed == [unbroken] * 3


def test_all_ranks_raise_if_their_data_differs(results):
    for scenario in ("other_data", "plain_loop"):
        assert ["ranks 0 and 1 differ" in error for error in results(scenario)] == [True, True]


def test_all_ranks_raise_if_one_cannot_open_its_data(results):
    first, second = results("missing_data")
    assert "rank 1 cannot open its data" in first
    assert "1.txt: no such file" in first
    assert "1.txt: no such file" in second


@pytest.mark.parametrize("scenario", ["grown_data", "grown_data_spawned"])
def test_data_that_is_added_between_fit_and_test_leaks_nothing(results, scenario):
    groups = results(scenario)
    assert len(groups["fit"]) == 80
    assert max(groups["test"]) >= 100
    assert not set(groups["fit"]) & set(groups["test"])
    assert groups["parent"] == groups["test"]


def test_one_failing_rank_writes_its_checkpoint_and_does_not_hang(results):
    assert results("one_rank_fails") == 2


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this version of torch shards on a GPU only")
def test_a_sharded_model_evaluates_an_odd_number_of_rows_one_by_one_and_resumes(results):
    unbroken, resumed = results("sharded")["results"]
    assert results("sharded")["val rows"] % 2
    assert resumed == unbroken
