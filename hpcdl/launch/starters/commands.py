"""The commands that put agents on the nodes: directly, by the scheduler, or by mpirun."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from hpcdl.base.errors import HpcdlError
from hpcdl.launch.engine import find_mpirun
from hpcdl.launch.network import is_this_host
from hpcdl.launch.spec import LaunchSpec
from hpcdl.schedulers.base import RemoteStart
from hpcdl.schedulers.local import Local

# What Python itself may need in order to start, where a launcher passes no environment.
_FOR_PYTHON = ("LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")


def uses_mpirun(spec: LaunchSpec) -> bool:
    return spec.engine == "horovod" and spec.size > 1  # alone, MPI starts by itself


def agent_commands(spec: LaunchSpec, ticket: Path, hostfile: Path) -> list[list[str]]:
    if spec.launcher:
        return [[*spec.launcher, str(ticket)]]
    agent = [sys.executable, "-m", "hpcdl.launch.node.agent", str(ticket)]
    hosts = [node.host for node in spec.nodes]
    remote = [index for index, host in enumerate(hosts) if not is_this_host(host.name)]
    needs = [f"{name}={os.environ[name]}" for name in _FOR_PYTHON if name in os.environ]
    far_agent = ["/usr/bin/env", *needs, *agent] if needs else agent
    if uses_mpirun(spec):
        prefix, identity = _mpirun(spec, hostfile if remote else None)
        return [[*prefix, *far_agent, identity]]

    starts: list[RemoteStart] = []
    if remote and spec.site.launcher == "jsrun":
        whole_nodes = ["-r", "1", "-a", "1", "-c", "ALL_CPUS", "-g", "ALL_GPUS", "-b", "none"]
        starts = [RemoteStart(["jsrun", "-n", str(len(hosts)), *whole_nodes], "JSM_NAMESPACE_RANK")]
    elif remote:
        launcher = Local() if spec.site.launcher == "ssh" else spec.scheduler
        starts = launcher.remote_starts(hosts, remote)
    commands = []
    for start in starts:
        words = [*far_agent, start.identity]
        commands.append([*start.prefix, *([shlex.join(words)] if start.through_shell else words)])
    if all(start.identity.isdigit() for start in starts):  # else one command covers every host
        commands += [[*agent, str(index)] for index in range(len(hosts)) if index not in remote]
    return commands


def launcher_environment(spec: LaunchSpec) -> dict[str, str]:
    environment = dict(os.environ)
    if spec.scheduler.name == "slurm":  # for the srun inside mpirun
        environment["SRUN_CPUS_PER_TASK"] = str(min(node.host.slots or 1 for node in spec.nodes))
    return environment


def _mpirun(spec: LaunchSpec, hostfile: Path | None) -> tuple[list[str], str]:
    if (mpirun := find_mpirun()) is None:
        raise HpcdlError(
            "the horovod engine needs mpirun, which is not on this job's PATH. "
            "Load the MPI that Horovod was built for with --module, or use --engine torch."
        )
    command = [mpirun, "-n", str(spec.size), *spec.site.mpirun_arguments]
    if not _is_open_mpi(mpirun):  # Hydra: MPICH and Intel MPI. They refuse -nodefile.
        unpinned = ["-genv", "I_MPI_PIN", "off"]
        return [*command, *unpinned, *(["-f", str(hostfile)] if hostfile else [])], "PMI_RANK"

    # The agents pin. Left alone, Open MPI would bind each of two ranks to a single core.
    command += ["--bind-to", "none", "--oversubscribe"]
    command += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    settings = {}
    if hostfile is None:
        settings = {"ras": "^slurm,gridengine,lsf,tm"}  # stay here, whatever the allocation
        settings |= {
            "plm": "isolated",
            "oob_tcp_if_include": "lo",
            "btl": "self,vader",
            "pml": "ob1",
        }
    else:
        command += ["--hostfile", str(hostfile), "--map-by", "seq"]  # a line a rank, in order
        if spec.site.launcher == "scheduler" and spec.scheduler.mpirun_remote_shell:
            settings["plm_rsh_agent"] = spec.scheduler.mpirun_remote_shell
            settings["plm_rsh_no_tree_spawn"] = "1"
        if spec.site.interface:
            settings["btl_tcp_if_include"] = settings["oob_tcp_if_include"] = spec.site.interface
    for name, value in settings.items():
        if f"OMPI_MCA_{name}" not in os.environ and name not in command:
            command += ["--mca", name, value]
    return command, "OMPI_COMM_WORLD_RANK"


def _is_open_mpi(mpirun: str) -> bool:
    if Path(mpirun).resolve().name in ("orterun", "mpirun.openmpi"):
        return True
    version = subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout
    return any(name in version for name in ("Open MPI", "OpenRTE", "Spectrum MPI"))
