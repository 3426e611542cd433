"""The engine for a job whose command and resources are known."""

import os
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from hpcdl.base.errors import InputError
from hpcdl.launch.engine import settle_engine
from hpcdl.launch.mpi_use import code_of, may_need_mpirun
from hpcdl.queueing.checks import python_script
from hpcdl.queueing.preflight import OWN_PYTHON
from hpcdl.runs.record import Job


def with_engine(job: Job, settled: dict[object, str] | None = None) -> Job:
    """A sweep's runs share `settled`, so that their script is read once."""
    request, cwd = job.request, Path(job.cwd)
    if request.servers:  # Horovod has no point-to-point messages
        if request.engine == "horovod":
            raise InputError("--parallel async runs on --engine torch only. Leave --engine out.")
        return replace(job, engine="torch")
    script = python_script(job.command)
    python_path = request.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    needs_mpirun = partial(may_need_mpirun, job.command, cwd, python_path)
    other_python = request.has_own_environment if request.command else job.command[0] == OWN_PYTHON
    on_gpus = job.resources.gpus > 0 and job.resources.ranks > 1
    settled = {} if settled is None else settled
    case = (code_of(job.command), script, python_path, on_gpus, job.is_builtin)
    if case not in settled:
        settled[case] = settle_engine(
            request.engine,
            script and cwd / script,
            other_python=other_python,
            on_gpus=on_gpus,
            needs_mpirun=None if job.is_builtin else needs_mpirun,
        )
    return replace(job, engine=settled[case])
