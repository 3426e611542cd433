import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from hpcdl.base.errors import InputError
from hpcdl.cli import options as o


def command(
    command: o.Command = None,
    ranks_per_node: o.RanksPerNode = None,
    hostfile: o.Hostfile = None,
    nodes: Annotated[int | None, Option(help="Check that there are this many.")] = None,
    gpus: o.Gpus = None,
    gpu: o.Gpu = None,
    cpu: o.Cpu = False,
    cores: o.Cores = None,
    engine: o.Engine = "auto",
    name: o.Name = None,
    run_dir: o.RunDirectory = None,
    scheduler: o.SchedulerName = None,
    site: o.SiteName = None,
    env: o.Env = None,
    before: o.Before = None,
    archive: o.Archive = None,
    container: o.Container = None,
    time: o.Time = None,
    requeue: o.Requeue = False,
    signal: o.Signal = None,
    grace: o.Grace = None,
    stall_timeout: o.StallTimeout = None,
    write_hosts: Annotated[
        Path | None, Option(metavar="FILE", help="Write the hosts there, a line a rank.")
    ] = None,
    server: Annotated[
        bool, Option("--server", help="Add a rank 0 beside them, as a parameter server.")
    ] = False,
    job: Annotated[bool, Option("--job", help="Called by the run's own job script.")] = False,
) -> None:
    """Start the ranks of a command now: in this allocation, on a hostfile, or on this machine.

    \b
    Example:
      hpcdl run --ranks-per-node 2 -- python train.py
    """
    flags = dict(locals())
    from hpcdl.api import foreground
    from hpcdl.cli.ranks import exit_unless_completed
    from hpcdl.cli.requests import request_from
    from hpcdl.launch import attempt
    from hpcdl.queueing import checks
    from hpcdl.queueing.submit import require_idle

    if not command:
        raise InputError("there is nothing to run. Write the command after --.")
    request = request_from(flags | {"parallel": "async" if server else "data"})
    if job:
        sys.exit(attempt.run_as_job(request, write_hosts))
    request = checks.with_absolute_paths(checks.without_secrets(request))
    checks.check_command(request, Path.cwd())
    spec = foreground.spec_here(request, check_shape=nodes is not None)
    spec.hostfile = write_hosts
    run = foreground.run_dir_for(request)
    require_idle(run)
    end = attempt.run_in_foreground(run, foreground.describe(request, spec), spec, "prefixed")
    exit_unless_completed(end, run, is_builtin=spec.is_builtin)
