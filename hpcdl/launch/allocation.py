"""Request + the hosts that we really have -> what to launch."""

import os
import time
from pathlib import Path

from hpcdl.base.errors import InputError
from hpcdl.base.units import parse_seconds
from hpcdl.launch.layout import apportion, fit_allocation, lay_out, with_server
from hpcdl.launch.node.gpus import count_gpus, granted_gpus
from hpcdl.launch.spec import ALL_GPUS, LaunchSpec, Node
from hpcdl.rank import environment as rank
from hpcdl.runs.request import Request, parse_gpu_indices
from hpcdl.schedulers.base import Host, Scheduler
from hpcdl.schedulers.hostfile import read_hostfile
from hpcdl.schedulers.local import Local
from hpcdl.schedulers.registry import current_allocation
from hpcdl.sites.profile import Site


def find_hosts(request: Request, site: Site) -> tuple[Scheduler, list[Host]]:
    scheduler, hosts = current_allocation(request.scheduler)
    if request.hostfile:
        listed = read_hostfile(Path(request.hostfile))
        is_ours = {host.name for host in listed} <= {host.name for host in hosts}
        return scheduler if is_ours and scheduler.name != "slurm" else Local(), listed
    if site.scheduler != scheduler.name:
        return scheduler, hosts
    if site.hosts_variable and (listed_in := os.environ.get(site.hosts_variable)):
        hosts = read_hostfile(Path(listed_in))
    return scheduler, hosts[1:] if site.nodes.first_is_launch_node and len(hosts) > 1 else hosts


def launch_spec(
    command: list[str],
    request: Request,
    site: Site,
    *,
    engine: str,
    ranks: int | None = None,
    check_shape: bool = False,
) -> LaunchSpec:
    """`ranks` counts all hosts. With `check_shape`, the hosts must be those the job asked for."""
    scheduler, hosts = find_hosts(request, site)
    indices = parse_gpu_indices(request.gpu)
    gpus, per_node = _gpus(request, scheduler, indices)
    per_node = request.ranks_per_node or per_node
    is_even = len({host.slots for host in hosts}) == 1 or scheduler.name != "sge"
    nodes: list[Node]
    if check_shape and not (len(hosts) == request.nodes and is_even):
        by_slots = scheduler.name == "sge" and not site.hosts_variable
        nodes = fit_allocation(
            hosts, nodes=request.nodes, ranks_per_node=per_node, gpus=gpus, by_slots=by_slots
        )
    else:
        counts = [per_node] * len(hosts)
        if request.hostfile and not request.ranks_per_node:
            counts = [host.slots or per_node for host in hosts]
        counts = apportion(ranks, counts) if ranks else counts
        slots_are_cores = request.cores is None and not request.hostfile
        nodes = lay_out(
            hosts, counts, cores=request.cores, gpus=gpus, slots_are_cores=slots_are_cores
        )
    if request.parallel == "async":
        nodes, indices = with_server(nodes, indices)
    deadlines = [rank.deadline()]
    if request.time:
        deadlines.append(time.time() + parse_seconds(request.time, "--time"))
    return LaunchSpec(
        command=command,
        nodes=nodes,
        scheduler=scheduler,
        site=site,
        engine=engine,
        gpu_indices=indices,
        hide_gpus=request.cpu or request.gpus == 0,
        environment=request.env,
        before=Path(request.before) if request.before else None,
        archive=Path(request.archive) if request.archive else None,
        container=request.container,
        deadline=min(filter(None, deadlines), default=None),
        grace_seconds=rank.grace_seconds() if request.grace is None else request.grace,
        warn_of_deadline=request.requeue,
        stop_signal=request.stop_signal(),
        stall_timeout_seconds=request.stall_timeout,
    )


def _gpus(request: Request, scheduler: Scheduler, indices: list[int] | None) -> tuple[int, int]:
    """The GPUs to take on each node, and the ranks a node that go with them."""
    if request.cpu or request.gpus is not None:
        return request.gpus or 0, len(indices or []) or request.gpus or 1
    # Where a scheduler has not said which GPUs are ours, those that we can see may be anyone's.
    may_look = request.gpu or scheduler.name == "local" or granted_gpus() is not None
    count = count_gpus() if may_look else 0
    if request.gpu and count <= max(indices or [0]):
        raise InputError(
            f"--gpu {request.gpu}: this machine has {count} GPU(s) that CUDA can see. "
            "Choose among those, or leave the flag out to use the CPU."
        )
    return len(indices or []) or (ALL_GPUS if count else 0), len(indices or []) or count or 1
