"""The commands that put agents on the nodes: directly, by the scheduler, or by mpirun."""

import shlex
from pathlib import Path

from hpcdl.launch.context import Context
from hpcdl.launch.network import is_this_host
from hpcdl.launch.starters.mpirun import mpirun_prefix
from hpcdl.schedulers import variables
from hpcdl.schedulers.launchers import remote_starts

AGENT = ["-m", "hpcdl.launch.node.agent"]


def uses_mpirun(context: Context) -> bool:
    return context.job.engine == "horovod" and context.slice.size > 1  # alone, MPI starts by itself


def agent_commands(context: Context, ticket: Path, hostfile: Path) -> list[list[str]]:
    part = context.slice
    if part.launcher:
        return [[*part.launcher, str(ticket)]]
    agent, hosts = [*variables.own_python(), *AGENT, str(ticket)], part.hosts
    remote = [index for index, host in enumerate(hosts) if not is_this_host(host.name)]
    if uses_mpirun(context):
        prefix, identity = mpirun_prefix(context, hostfile if remote else None)
        return [[*prefix, *agent, identity]]

    starts, commands = remote_starts(context.job.site, part.scheduler, hosts, remote), []
    for start in starts:
        words = [*agent, start.identity]
        commands.append([*start.prefix, *([shlex.join(words)] if start.through_shell else words)])
    if all(start.identity.isdigit() for start in starts):  # else one command covers every host
        commands += [[*agent, str(index)] for index in range(len(hosts)) if index not in remote]
    return commands


def launcher_environment(context: Context) -> dict[str, str]:
    part = context.slice
    return variables.for_launcher(part.environment) | part.scheduler.mpirun_environment(part.hosts)
