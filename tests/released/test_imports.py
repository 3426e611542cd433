"""Programs written against the last release find their names."""

import subprocess
import sys
from importlib import import_module

import pytest

from hpcdl import moved


@pytest.mark.parametrize("old", moved.HOMES)
def test_each_old_module_forwards_to_its_new_home(old):
    module = import_module(f"hpcdl.{old}")
    for name in module.__all__:
        assert getattr(module, name) is not module
    assert not hasattr(module, "never_there")


@pytest.mark.slow
def test_a_program_of_the_last_release_runs():
    program = """
import hpcdl.report.progress
from hpcdl.api import load_net
from hpcdl.config import site_files
from hpcdl.errors import InputError, note
from hpcdl.jobs import control
from hpcdl.jobs.diagnose import diagnose
from hpcdl.jobs.request import Request
from hpcdl.jobs.resources import Resources
from hpcdl.jobs.submit import dry_run, submit
from hpcdl.launch.node import unpack_archive
from hpcdl.launch.starters import uses_mpirun
from hpcdl.runs.files import replacing

assert InputError is hpcdl.InputError and Request is hpcdl.Request
_, runs = submit(Request(command=["false"]), None)
[status] = control.wait(runs)
print(diagnose(status).cause, control.cancel(runs))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "rank_failed []\n", done.stderr
