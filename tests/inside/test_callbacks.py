"""Trainer and Lightning, unedited, stop when warned and resume at the same sample.

tests/stacks/test_frameworks.py does the same on two Slurm nodes, against real walltimes.
"""

import json
import os
import signal
from pathlib import Path

import pytest

from hpcdl.runs import metrics
from hpcdl.runs.directory import RunDir
from tests.jobs.helpers import ends
from tests.support import SCRIPTS, eventually, hpcdl


@pytest.mark.clocked
@pytest.mark.usefixtures("cancelling")
@pytest.mark.parametrize("script", ["trainer", "lit"])
def test_it_goes_on_with_one_curve_and_repeats_no_sample(script, other_venv):
    flags = ["--run-dir", "run", "--requeue", "--venv", other_venv, "--env", "STEPS=30"]
    hpcdl("submit", *flags, "--", "python", SCRIPTS / "plain" / f"{script}.py")
    eventually(lambda: Path("seen.txt").exists() or ends(), 300)
    os.kill(json.loads(Path("run/leases/1.json").read_text())["pid"], signal.SIGUSR1)
    eventually(ends)
    Path("hurry").touch()
    hpcdl("wait", "run")
    assert [end["reaction"] for end in ends()] == ["asked", None]
    curve = [one["iteration"] for one in metrics.read(RunDir(Path("run"))) if "loss" in one]
    assert curve == list(range(1, 61))
    assert sorted(map(int, Path("seen.txt").read_text().split())) == list(range(60))
    assert not Path("run/checkpoints.hpcdl").exists()
