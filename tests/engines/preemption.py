"""Slurm's real preemption, which sends SIGTERM to every process of the job."""

from tests.jobs.helpers import ends, log, wait_for_log
from tests.support import eventually


def check_preemption(slurm, hpcdl, command, shape=("--nodes", 2)):
    hpcdl("submit", "--run-dir", "run", *shape, "--cores", 2, "--requeue", "--", *command)
    wait_for_log("working", times=2)
    slurm.run("scontrol", "requeue", *slurm.queued())
    (end,) = eventually(ends)
    assert log().count("saved with 2 ranks") == 2, log()
    assert (end["cause"], end["resumable"], end["continued"]) == ("signal", True, True)
