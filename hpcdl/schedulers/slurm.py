"""Slurm."""

from collections.abc import Mapping
from typing import ClassVar
from hpcdl.runs.attempts import Cause
from hpcdl.base.hostlist import expand_node_list
from hpcdl.rank.environment import Position, position_in
import getpass
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpcdl.base.errors import InputError
from hpcdl.runs.attempts import State
from hpcdl.schedulers import slurm_discovery
from hpcdl.schedulers.base import (
    Host,
    QueueEntry,
    RemoteStart,
    Scheduler,
    SchedulerError,
    call,
    output_of,
)
from hpcdl.sites.profile import Site

_NATIVE_STATES: dict[State, str] = {
    "pending": "PENDING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT",
    "running": "RUNNING CONFIGURING COMPLETING RESIZING SIGNALING STAGE_OUT STOPPED SUSPENDED",
    "completed": "COMPLETED",
    "failed": "FAILED BOOT_FAIL NODE_FAIL OUT_OF_MEMORY PREEMPTED",
    "cancelled": "CANCELLED REVOKED",
    "timeout": "TIMEOUT DEADLINE",
}
_STATES = {word: state for state, words in _NATIVE_STATES.items() for word in words.split()}


class Slurm(Scheduler):
    name = "slurm"
    title = "Slurm"
    submit_program = "sbatch"
    directive_prefix = "#SBATCH"
    forbidden_in_paths = '"\\%'
    open_mpi_component = "slurm"
    has_qos = True
    exclusive_grants_cores = True
    raising_priority_needs_rights = True
    other_cluster_mark = r"(^|\s)(-M|--clusters?\b)"
    can_start_on_some_hosts = False  # srun numbers its tasks in Slurm's order, not a hostfile's
    job_variables = (
        *("SBATCH_ARRAY", "SLURM_ARRAY", "SLURM_CPU", "SLURM_JOB", "SLURM_MEM", "SLURM_STEP"),
    )
    node_variables = ("SLURM_", "SLURMD_")
    end_marks: ClassVar[Mapping[Cause, str]] = {
        "out_of_memory": "OUT_OF_MEMORY",
        "walltime": "TIMEOUT|TIME LIMIT",
        "node_failure": "NODE_FAIL",
    }

    def _refusal(self, reply: subprocess.CompletedProcess[str]) -> str:
        if "Could not establish a configuration source" in reply.stderr:
            return (
                "sbatch is installed on this machine, but belongs to no cluster. Submit from a "
                "login node, or pass --scheduler local to run here."
            )
        return super()._refusal(reply)

    def verify(self, script: str, site: Site) -> None:
        reply = self._send(["--test-only"], site, script)
        if reply.returncode:
            raise InputError(self._refusal(reply))

    def submit(self, script: Path, site: Site) -> str:
        reply = self._send(["--parsable"], site, script)
        found = re.findall(r"(?m)^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", reply.stdout)
        if reply.returncode or not found:
            raise SchedulerError(self._refusal(reply))
        return str(found[-1])

    def task_id(self, job_id: str, index: int) -> str:
        return f"{job_id}_{index}"

    def query(self, job_ids: Sequence[str]) -> dict[str, QueueEntry]:
        # By user, not by id: squeue fails on a forgotten id, and -r unfolds pending arrays.
        command = ["squeue", "-h", "-a", "-r", "-t", "all", "-u", getpass.getuser()]
        entries = {}
        for line in output_of([*command, "-o", "%i|%T|%r"]).splitlines():
            if line.count("|") >= 2:
                job_id, native, reason = line.strip().split("|", 2)
                reason = "" if reason == "None" else reason
                entries[job_id] = QueueEntry(_STATES.get(native, "unknown"), native, reason)
        return entries

    def explain(self, job_id: str) -> str:
        reply = call(["sacct", "-X", "-n", "-P", "-o", "State", "-j", job_id])
        return "" if reply.returncode else reply.stdout.strip()

    def cancel(self, job_ids: Sequence[str], *, force: bool = False) -> None:
        output_of(["scancel", *job_ids], tolerating=["Invalid job id", "already complet"])

    def allocation(self) -> list[Host] | None:
        if not (nodes := os.environ.get("SLURM_JOB_NODELIST")):
            return None
        names = expand_node_list(nodes)
        cpus: list[int | None] = []
        listed = os.environ.get("SLURM_JOB_CPUS_PER_NODE", "")  # 8(x2),4
        for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
            cpus += [int(count)] * int(times or 1)
        if len(cpus) != len(names):
            cpus = [None] * len(names)
        return [Host(name, slots) for name, slots in zip(names, cpus, strict=True)]

    def own_job_id(self) -> str | None:
        if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
            return self.task_id(array, int(os.environ["SLURM_ARRAY_TASK_ID"]))
        return os.environ.get("SLURM_JOB_ID")

    def task_position(self) -> Position | None:
        # The batch shell has SLURM_PROCID too, but only a step has SLURM_STEP_NUM_TASKS.
        names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE")
        return position_in(names)

    def launch_id(self) -> str | None:
        names = ("SLURM_JOB_ID", "SLURM_STEP_ID")
        return "-".join(os.environ[name] for name in names if name in os.environ) or None

    def mpirun_environment(self, hosts: Sequence[Host]) -> dict[str, str]:
        return {"SRUN_CPUS_PER_TASK": str(min(host.slots or 1 for host in hosts))}

    def remote_starts(self, hosts: Sequence[Host], remote: Sequence[int]) -> list[RemoteStart]:
        """One step over every host, this one too, so that Slurm accounts for all the ranks."""
        command = ["srun", f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", "--ntasks-per-node=1"]
        command += ["--nodelist=" + ",".join(host.name for host in hosts)]
        # srun does not inherit --cpus-per-task, and the supervisor decides when ranks stop.
        command += [f"--cpus-per-task={min(host.slots or 1 for host in hosts)}"]
        command += ["--export=ALL", "--kill-on-bad-exit=0", "--wait=0"]
        return [RemoteStart([*command, "--mpi=none"], "SLURM_PROCID")]

    def discover(self) -> dict[str, Any]:
        return slurm_discovery.discover()

    def first_profile(self) -> dict[str, Any]:
        return slurm_discovery.suggested_keys(self.discover())
