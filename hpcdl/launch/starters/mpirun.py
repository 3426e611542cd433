"""The mpirun line for Open MPI, and for Hydra (MPICH and Intel MPI)."""

import os
import subprocess
from pathlib import Path

from hpcdl.base.errors import HpcdlError
from hpcdl.launch.context import Context
from hpcdl.launch.engine import find_mpirun
from hpcdl.schedulers.registry import SCHEDULERS


def mpirun_prefix(context: Context, hostfile: Path | None) -> tuple[list[str], str]:
    """The line, and the variable that holds each task's rank. No hostfile means this node."""
    site, part = context.job.site, context.slice
    if (mpirun := find_mpirun()) is None:
        raise HpcdlError(
            "the horovod engine needs mpirun, which is not on this job's PATH. "
            "Load the MPI that Horovod was built for with --module, or use --engine torch."
        )
    command = [mpirun, "-n", str(part.size), *site.mpirun_arguments]
    if not _is_open_mpi(mpirun):  # Hydra: MPICH and Intel MPI. They refuse -nodefile.
        unpinned = ["-genv", "I_MPI_PIN", "off"]
        return [*command, *unpinned, *(["-f", str(hostfile)] if hostfile else [])], "PMI_RANK"

    # The agents pin. Left alone, Open MPI would bind each of two ranks to a single core.
    command += ["--bind-to", "none", "--oversubscribe"]
    command += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    settings = {}
    if hostfile is None:
        readers = filter(None, (one.open_mpi_component for one in SCHEDULERS.values()))
        settings = {"ras": "^" + ",".join(readers)}  # stay here, whatever the allocation
        settings |= {
            "plm": "isolated",
            "oob_tcp_if_include": "lo",
            "btl": "self,vader",
            "pml": "ob1",
        }
    else:
        command += ["--hostfile", str(hostfile), "--map-by", "seq"]  # one line per rank, in order
        if site.launcher == "scheduler" and part.scheduler.mpirun_remote_shell:
            settings["plm_rsh_agent"] = part.scheduler.mpirun_remote_shell
            settings["plm_rsh_no_tree_spawn"] = "1"
        if site.interface:
            settings["btl_tcp_if_include"] = settings["oob_tcp_if_include"] = site.interface
    for name, value in settings.items():
        if f"OMPI_MCA_{name}" not in part.environment and name not in command:
            command += ["--mca", name, value]
    return command, "OMPI_COMM_WORLD_RANK"


def _is_open_mpi(mpirun: str) -> bool:
    if Path(mpirun).resolve().name in ("orterun", "mpirun.openmpi"):
        return True
    version = subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout
    return any(name in version for name in ("Open MPI", "OpenRTE", "Spectrum MPI"))
