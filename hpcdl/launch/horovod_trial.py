"""Two Horovod ranks on this machine, started just as a job's are."""

import io
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from hpcdl.base.errors import HpcdlError
from hpcdl.base.mpi import find_mpirun
from hpcdl.launch.allocation import Slice
from hpcdl.launch.attempt import begin_attempt, run_attempt
from hpcdl.launch.console import Console
from hpcdl.launch.placement import Node
from hpcdl.launch.signals import caught_signals
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import Job, Resources
from hpcdl.runs.request import Request
from hpcdl.schedulers.base import Host
from hpcdl.schedulers.registry import LOCAL
from hpcdl.schedulers.site_choice import site_file
from hpcdl.sites.files import load_site

_SECONDS = 300


def try_horovod(site: str | None = None) -> str:
    """What works, in a sentence. Raises HpcdlError with the reason if the ranks fail."""
    job = Job(
        name="horovod",
        command=[sys.executable, "-m", "hpcdl.engines.horovod_check"],
        cwd=os.getcwd(),
        engine="horovod",
        request=Request(engine="horovod", cpu=True, ranks_per_node=2),
        site=load_site(site_file(site, None, quiet=True)),  # for its mpirun_arguments
        resources=Resources(ranks_per_node=2),
    )
    output, here = io.StringIO(), Node(Host(os.uname().nodename), range(2), None, 0)
    with tempfile.TemporaryDirectory(prefix="hpcdl-") as folder, caught_signals() as signals:
        run, deadline = RunDir(Path(folder)), time.time() + _SECONDS
        part = Slice(scheduler=LOCAL, nodes=[here], hide_gpus=True, deadline=deadline, cwd=folder)
        console = Console(output, output)
        lease = begin_attempt(run, part)
        end = run_attempt(run, job, part, lease, signals=signals, console=console)
    if end.cause == "signal":
        raise KeyboardInterrupt
    verdict = re.search(r"Horovod \S+ works on .*", output.getvalue())
    if end.state == "completed" and verdict:
        return verdict[0]
    reason = f"they did not end in {_SECONDS} s" if end.cause == "walltime" else end.detail
    reason = reason or f"rank {end.rank} ended with {end.signal or end.exit_code}"
    raise HpcdlError(f"two ranks failed under {find_mpirun()}: {reason.rstrip('.')}.")
