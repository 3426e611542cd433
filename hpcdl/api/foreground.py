"""Ranks that start now, on the hosts at hand: `run`, `train`, `time` and the like."""

import sys
import tempfile
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from hpcdl.launch.allocation import launch_spec
from hpcdl.launch.network import is_this_host
from hpcdl.launch.signals import SignalInbox
from hpcdl.launch.spec import LaunchSpec
from hpcdl.launch.supervisor.loop import Supervisor
from hpcdl.queueing.prepare import default_name, engine_for
from hpcdl.queueing.resources import Resources
from hpcdl.runs import catalog
from hpcdl.runs.attempts import AttemptEnd
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import TRAINER, Job
from hpcdl.runs.request import Request
from hpcdl.schedulers.registry import current_allocation
from hpcdl.schedulers.site_choice import site_file
from hpcdl.sites.files import load_site
from hpcdl.sites.profile import Site


def site_here(request: Request) -> Site:
    """The configured site if we are inside one of its jobs, else the scheduler's generic one."""
    scheduler, _ = current_allocation(request.scheduler)
    return load_site(site_file(request.site, None if request.site else scheduler.name))


def spec_here(
    request: Request,
    *,
    ranks: int | None = None,
    check_shape: bool = False,
) -> LaunchSpec:
    command = request.command or [sys.executable, *TRAINER]
    engine = engine_for(request, Path.cwd())
    return launch_spec(
        command,
        request,
        site_here(request),
        engine=engine,
        ranks=ranks,
        check_shape=check_shape,
    )


def workers(request: Request, spec: LaunchSpec) -> int:
    return spec.size - (request.parallel == "async")


def describe(request: Request, spec: LaunchSpec) -> Job:
    """The record of a foreground run, from which `resume` can make a job."""
    first = spec.nodes[0]
    nodes = len(spec.nodes) if spec.scheduler.name != "local" or request.hostfile else 1
    per_node = -(-workers(request, spec) // nodes)
    gpus = per_node if first.gpus < 0 else first.gpus
    return Job(
        name=request.name or default_name(request),
        command=spec.command,
        cwd=str(Path.cwd()),
        engine=spec.engine,
        request=replace(request, nodes=nodes, ranks_per_node=per_node, gpus=gpus or None),
        site=spec.site,
        resources=Resources(nodes=nodes, ranks_per_node=per_node, cores=first.cores, gpus=gpus),
    )


def run_dir_for(request: Request) -> RunDir:
    if request.run_dir:
        return RunDir(Path(request.run_dir).expanduser().resolve())
    return RunDir(catalog.new_run_path(request.name or default_name(request), reserve=True))


def run_unrecorded(spec: LaunchSpec) -> AttemptEnd:
    """For a command that only prints its result, and leaves no run directory."""
    is_local = all(is_this_host(node.host.name) for node in spec.nodes)
    parent = None if is_local else Path.cwd()  # which the other nodes can see
    with (
        tempfile.TemporaryDirectory(prefix=".hpcdl-", dir=parent) as folder,
        closing(SignalInbox()) as signals,
    ):
        return Supervisor(spec, RunDir(Path(folder)), 1, "progress").supervise(signals)
