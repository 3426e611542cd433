from pathlib import Path

import pytest

from hpcdl.runs.directory import RunDir
from tests.clusters.fixtures import started
from tests.jobs.helpers import log
from tests.support import hpcdl
from tests.train.harness import difference


@pytest.mark.horovod
def test_sixty_four_nodes_equal_one_rank(monkeypatch):
    """It takes 11 GB of memory."""
    work = ["--solver", "lenet_solver.yaml", "--global-batch", 128, "--set", "max_iter=10"]
    hpcdl("train", *work, "--run-dir", "one")
    with started("slurm", NODES=64, SLURM_EXTRA_CONF="SlurmdTimeout=300") as slurm:
        slurm.use(monkeypatch)
        hpcdl("submit", "--nodes", 64, "--cpu", *work, "--run-dir", "run", "--wait")
    assert "64 ranks on 64 nodes, engine horovod" in log()
    assert len(set(Path("run/x64.hosts").read_text().split())) == 64
    assert difference(RunDir(Path("run")), RunDir(Path("one"))) < 1e-5
