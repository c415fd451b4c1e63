import json

import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from tests.core.lightning import ddp_job
from tests.core.numbers import write
from tests.processes import run_together

JOB = ["-m", "tests.core.lightning.ddp_job"]


def reports(folder, world):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(world)]


def global_batches(ranks):
    return [sorted(row for rows, _ in step for row in rows) for step in zip(*(x["train"] for x in ranks), strict=True)]


@pytest.fixture
def alone(tmp_path):
    """One process on 23 training rows and 2 validation rows."""
    write(tmp_path / "rows.txt", range(29))
    ddp_job.fit(tmp_path, "auto", 1)
    (tmp_path / "split.json").unlink()
    return reports(tmp_path, 1)[0]


def assert_like(ranks, alone, done=0):
    assert global_batches(ranks) == global_batches([alone])[done:]
    scored = sorted(row for rank in ranks for rows, _ in rank["val"] for row in rows)
    assert scored == sorted(row for rows, _ in alone["val"] for row in rows)
    assert all(rank["means"] == alone["means"] for rank in ranks)


def test_ddp_shares_each_batch_and_resume_on_fewer_ranks_continues_the_epoch(tmp_path, alone):
    (tmp_path / "step=2.ckpt").unlink()
    run_together([*JOB, tmp_path, "ddp", 2, 1])
    assert_like(reports(tmp_path, 2), alone)
    ddp_job.fit(tmp_path, "auto", 1, checkpoint=tmp_path / "step=2.ckpt")
    assert_like(reports(tmp_path, 1), alone, done=2)


def test_forked_ranks_resume_on_more_ranks_than_there_are_validation_rows(tmp_path, alone):
    run_together([*JOB, tmp_path, "ddp_notebook", 3, 1, tmp_path / "step=2.ckpt"])
    assert_like(reports(tmp_path, 3), alone, done=2)


def test_torchrun_with_two_nodes(tmp_path, alone):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    torchrun.append(f"--master-port={find_free_network_port()}")
    run_together(*([*torchrun, f"--node-rank={node}", *JOB, tmp_path, "ddp", 1, 2] for node in range(2)))
    assert_like(reports(tmp_path, 2), alone)


def test_a_fabric_loop_is_sharded_by_torch_distributed(tmp_path, alone):
    run_together([*JOB, tmp_path, "fabric", 2, 1])
    assert global_batches(reports(tmp_path, 2)) == global_batches([alone])
