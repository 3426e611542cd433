"""The ranks find each other under other people's launchers, and `setup horovod`."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.support import ROOT, hpcdl
from tests.train.harness import free_port, launch, output

RANKS = """
from hpcdl.engines.join import joined
with joined() as engine:
    numbers, shared = engine.gather_numbers(engine.rank + 1), engine.share({"from": engine.rank})
    print(f"{engine.name} {numbers} {shared}")  # one write, or the ranks' words interleave
"""
ANSWER = "[1.0, 2.0] {'from': 0}"


@pytest.mark.slow
def test_under_torchrun():
    Path("ranks.py").write_text(RANKS)
    meeting = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *meeting]
    printed = subprocess.check_output([*command, "ranks.py"], text=True)
    assert printed.count(f"torch {ANSWER}") == 2


@pytest.mark.horovod
@pytest.mark.parametrize(("asked", "used"), [("auto", "horovod"), ("torch", "torch")])
def test_under_mpirun_which_names_no_meeting_point(asked, used):
    launch(["-c", RANKS], 2, "horovod", env={"HPCDL_ENGINE": asked})
    assert output().count(f"{used} {ANSWER}") == 2
    assert os.listdir() == ["rank0.txt"]


@pytest.mark.horovod
def test_horovod_under_another_launcher_does_not_train_alone():
    launch(["-c", RANKS], 1, env={"HPCDL_ENGINE": "horovod"}, fork=True)  # it needs no library
    launch(["-c", RANKS], 2, env={"HPCDL_ENGINE": "horovod"}, status=1, fork=True)
    assert "2 ranks were started, but Horovod sees 1" in output()


LARGE_SUMS = """
import torch
from hpcdl.engines.join import joined
with joined() as engine:
    ramp = torch.arange(2_500_001.0)
    tensors = [ramp * (engine.rank + 1), ramp * engine.rank, ramp[:0]]
    for pending in [engine.start_sum(tensor) for tensor in tensors]:
        engine.wait(pending)
    print(f"{engine.name} {tensors[0].equal(3 * ramp)} {tensors[1].equal(ramp)}")
"""


@pytest.mark.horovod
def test_horovod_adds_up_large_tensors_that_are_on_their_way_together():
    launch(["-c", LARGE_SUMS], 2, "horovod")
    assert output().count("horovod True True") == 2


@pytest.mark.slow
def test_setup_names_what_is_missing():
    done = hpcdl("setup", "horovod", env={"PATH": ""}, status=1)
    assert "needs mpirun" in done.stderr


@pytest.mark.horovod
def test_setup_installs_a_kept_wheel_and_checks_it():
    from hpcdl.engines.horovod_build import wheel_key

    # A new environment with everything but Horovod, and a wheel made of the installed one.
    venv.create("venv", symlinks=True)
    (packages,) = Path("venv").glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("horovod", "__pycache__")):
            (packages / entry.name).symlink_to(entry)
    installed = distribution("horovod")
    folder = Path("wheels", wheel_key(quick=True))
    folder.mkdir(parents=True)
    with zipfile.ZipFile(folder / f"horovod-{installed.version}-py3-none-any.whl", "w") as wheel:
        for file in installed.files:
            if file.parts[0] != ".." and file.suffix != ".pyc":
                wheel.write(file.locate(), file)

    python = Path("venv/bin/python").absolute()
    command = [python, "-m", "hpcdl", "setup", "horovod", "--quick", "--wheel-dir", "wheels"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PIP_NO_INDEX": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert "Reusing" in done.stderr
    assert "works on 2 ranks" in done.stdout, done.stderr
    assert (packages / "horovod").is_dir()


def test_a_failed_build_quotes_the_compiler_and_not_pip():
    from hpcdl.engines.horovod_build import first_error

    complaint = "group_table.h:27:52: error: 'string' is not a member of 'std'"
    output = ["calls to avoid build errors in the future.", complaint, *["  File setup.py"] * 40]
    assert first_error("\n".join(output)).startswith(complaint)
