import json
import subprocess
import sys
from pathlib import Path

import pytest

from hpcdl import api
from tests.support import hpcdl, hpcdl_json

APP = """
import os, pathlib, time, hydra, hpcdl
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback

@hydra.main(version_base=None, config_path=".", config_name="absent")
def main(config):
    while os.path.exists("hold"):
        time.sleep(0.1)
    hpcdl.log(1, loss=1 / config.lr)
    hydra = HydraConfig.get()
    pathlib.Path(hydra.runtime.output_dir, "got").write_text(f"{hydra.job.num} {config.out}")
    return 2 * config.lr

main()
"""
# Stands for Optuna's and the like, which need each job's value.
SWEEPER = """
import json
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper

class Asking(BasicSweeper):
    def sweep(self, arguments):
        print(json.dumps([one.return_value for batch in super().sweep(arguments) for one in batch]))
"""


def multirun(*words, status=0):
    Path("app.py").write_text(APP)
    Path("config.yaml").write_text("lr: 1\ntag: none\nout: ${tag}/${lr}\n")
    command = [sys.executable, "app.py", "-m", "-cn", "config", "hydra/launcher=hpcdl", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def test_a_multirun_is_one_array_and_returns_before_its_jobs_end(slurm):
    Path("hold").touch()
    settings = ["hydra.launcher.time=10m", "hydra.launcher.env={A:1}", "hydra.sweep.dir='o u,t'"]
    multirun("lr=2,4", "tag='a b'", *settings, "hydra.sweep.subdir=${hydra.job.num}-${lr}")
    assert len({status.array_id for status in api.status_all(["app"])}) == 1
    Path("hold").unlink()
    hpcdl("wait", "app")
    assert [one["values"] for one in hpcdl_json("best", "app")["runs"]] == [
        {"lr": "4"},
        {"lr": "2"},
    ]
    assert Path("o u,t/1-4/got").read_text() == "1 a b/4"
    assert Path("o u,t/0-2/.hydra/config.yaml").exists()


@pytest.mark.slow
def test_a_sweeper_that_needs_results_gets_them_from_packed_runs(monkeypatch):
    Path("extra/hydra_plugins/asking").mkdir(parents=True)
    Path("extra/hydra_plugins/asking/__init__.py").write_text(SWEEPER)
    monkeypatch.setenv("PYTHONPATH", str(Path("extra").absolute()))
    flags = ["hydra.sweeper._target_=hydra_plugins.asking.Asking", "hydra.launcher.pack=2"]
    done = multirun("lr=1,2,3", *flags, "hydra.sweeper.max_batch_size=2")
    assert json.loads(done.stdout) == [2, 4, 6]


@pytest.mark.slow
def test_a_failure_is_raised_when_waiting_and_a_mistake_is_one_message():
    assert "ZeroDivisionError" in multirun("lr=0", "hydra.launcher.wait=true", status=1).stderr
    said = multirun("lr=1,2", "hydra.launcher.time=90", status=2).stderr
    assert said.startswith("error: --time: '90' is not a length of time")
