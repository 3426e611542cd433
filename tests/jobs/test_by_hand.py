"""A script that `--dry-run` printed, submitted by the user."""

import subprocess
from pathlib import Path

import pytest

from tests.jobs.helpers import AWKWARD, ECHO, echoed, tiny_solver
from tests.support import eventually, hpcdl, hpcdl_json


def printed(*arguments):
    script = hpcdl("submit", "--run-dir", "run", "--dry-run", *arguments).stdout
    assert not Path("run").exists()
    Path("mine.sh").write_text(script)
    return "mine.sh"


def test_a_solver_s_script_trains_and_its_run_is_like_any_other(cluster):
    script = printed("--solver", tiny_solver(3))
    Path("tiny.yaml").unlink()
    Path("run/logs").mkdir(parents=True)
    submit = ["sbatch", "--parsable"] if cluster.scheduler == "slurm" else ["qsub", "-terse"]
    job_id = cluster.run(*submit, script).strip()
    eventually(Path("run/run.json").exists)
    hpcdl("wait", "run")
    assert hpcdl_json("status", job_id)["progress"]["iteration"] == 3


@pytest.mark.slow
def test_a_staged_sweep_keeps_its_text():
    Path("code").mkdir()
    Path("code/a.py").touch()
    sweep = ["--stage", "code", "--sweep", "n=1,2", "--", *ECHO, "{n}", *AWKWARD, "END"]
    subprocess.run(["bash", printed(*sweep)], check=True)
    assert [status["state"] for status in hpcdl_json("status", "run")] == ["completed"] * 2
    assert echoed("run/2")[0]["arguments"] == ["2", *AWKWARD, "END"]
    assert list(Path("run/stage").rglob("a.py"))
