"""Scripts with no word of hpcdl, from a venv without it, outlive two walltimes on real Slurm."""

from collections import Counter
from pathlib import Path

import pytest

from hpcdl.runs import metrics
from hpcdl.runs.directory import RunDir
from tests.jobs.helpers import ends, log, wait_for_log
from tests.support import SCRIPTS, eventually, hpcdl, hpcdl_json

STEPS = 120


def seen():
    return Path("seen.txt").read_text().split() if Path("seen.txt").exists() else []


@pytest.mark.slurm
@pytest.mark.clocked
@pytest.mark.parametrize("script", ["trainer", "lit", "ddp"])
def test_it_outlives_two_walltimes_with_one_curve(slurm, other_venv, script, monkeypatch):
    monkeypatch.setenv("HPCDL_TIMERS", "walltime_poll=2")
    flags = ["--nodes", 2, "--cpu", "--cores", 1, "--requeue", "--time", "1h", "--grace", 900]
    command = ["--venv", other_venv, "--", "python", SCRIPTS / "plain" / f"{script}.py"]
    job_id = hpcdl_json("submit", "--run-dir", "run", *flags, *command)["job_id"]
    for attempt in (1, 2):  # the limit is cut once it trains, however long it took to start
        wait_for_log(f"attempt {attempt}:")
        enough = len(seen()) + 10
        eventually(lambda: len(seen()) >= enough or len(ends()) >= attempt, 300)  # noqa: B023
        slurm.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=15")
        eventually(lambda: len(ends()) >= attempt)  # noqa: B023
        assert ends()[-1]["continued"], log()
        slurm.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=60")
    Path("hurry").touch()
    hpcdl("wait", "run")

    assert [end["cause"] for end in ends()] == ["walltime", "walltime", "completed"]
    curve = [one["iteration"] for one in metrics.read(RunDir(Path("run"))) if "loss" in one]
    assert curve == list(range(1, STEPS + 1))
    status = hpcdl_json("status", "run")
    assert (status["progress"]["iteration"], status["warnings"]) == (STEPS, [])
    assert not Path("run/checkpoints.hpcdl").exists()
    counts = Counter(seen())
    assert len(counts) == 2 * STEPS
    assert script == "ddp" or set(counts.values()) == {1}  # that one redoes what it had not saved
