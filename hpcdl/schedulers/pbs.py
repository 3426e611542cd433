"""PBS Pro and OpenPBS, from their documentation. Torque is a different dialect."""

import json
import os
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from hpcdl.runs.attempts import Cause, State
from hpcdl.schedulers.base import (
    Host,
    QueueEntry,
    RemoteStart,
    Scheduler,
    SchedulerError,
    Walltime,
    call,
    output_of,
)
from hpcdl.schedulers.hostfile import read_hostfile
from hpcdl.sites.profile import Site

_KILLED_AT_WALLTIME = -29
_FORGOTTEN = ["Unknown Job Id", "Job has finished"]


class Pbs(Scheduler):
    name = "pbs"
    title = "PBS"
    submit_program = "qsub"
    directive_prefix = "#PBS"
    forbidden_in_paths = " ,:#$\"'\\"
    mpirun_remote_shell = "pbs_tmrsh"
    open_mpi_component = "tm"
    can_exclude_hosts = False
    deletes_with_sigterm = True
    has_least_walltime = True
    id_shape = r"(\d+(?:\[\])?(?:\.[A-Za-z](?:[\w.-]*\w)?)?)"
    end_marks: ClassVar[Mapping[Cause, str]] = {"walltime": "walltime"}

    def location(self) -> Path | None:
        folder = super().location()  # Grid Engine has a qsub too, but no pbsnodes
        return folder if folder and (folder / "pbsnodes").exists() else None

    def submit(self, script: Path, site: Site) -> str:
        return self._submitted_id(self._send([], site, script))

    def task_id(self, job_id: str, index: int) -> str:
        return job_id.replace("[]", f"[{index}]")

    def sibling_id(self, task_id: str, index: int) -> str:
        return re.sub(r"\[\d+\]", f"[{index}]", task_id)

    def query(self, job_ids: Sequence[str]) -> dict[str, QueueEntry]:
        # Not -x: it is an error where job history is off, which is the default.
        reply = call(["qstat", "-f", "-F", "json", *job_ids])
        if not reply.stdout.strip() and any(text in reply.stderr for text in _FORGOTTEN):
            return {}
        return {
            job_id: QueueEntry(_state(job), job["job_state"], job.get("comment", ""))
            for job_id, job in _parse(reply).get("Jobs", {}).items()
        }

    def explain(self, job_id: str) -> str:
        reply = call(["qstat", "-x", "-f", "-F", "json", job_id])
        job = {} if reply.returncode else _parse(reply).get("Jobs", {}).get(job_id, {})
        return "exceeded walltime" if job and _state(job) == "timeout" else job.get("comment", "")

    def cancel(self, job_ids: Sequence[str], *, force: bool = False) -> None:
        output_of(["qdel", *(["-W", "force"] if force else []), *job_ids], tolerating=_FORGOTTEN)

    def allocation(self) -> list[Host] | None:
        if not (nodefile := os.environ.get("PBS_NODEFILE")):
            return None
        cores = int(os.environ.get("NCPUS", 0)) or None  # the file counts MPI ranks, not cores
        return [Host(host.name, cores) for host in read_hostfile(Path(nodefile))]

    def own_job_id(self) -> str | None:
        return os.environ.get("PBS_JOBID")

    def walltime_command(self) -> list[str] | None:
        job_id = self.own_job_id()
        return ["qstat", "-f", job_id] if job_id else None

    def parse_walltime(self, reply: str) -> Walltime | None:
        clocks = re.findall(r"(?m)^ +(\w+)\.walltime = (\d+):(\d+):(\d+)", reply)
        seconds = {key: 3600 * int(h) + 60 * int(m) + int(s) for key, h, m, s in clocks}
        if not (start := re.search(r"(?m)^ +stime = (.*)", reply)) or not seconds.get(
            "Resource_List"
        ):
            return None
        started = time.mktime(time.strptime(start[1].strip()))
        return Walltime(
            seconds["Resource_List"], seconds.get("resources_used", 0), started
        )  # used lags

    def remote_starts(self, hosts: Sequence[Host], remote: Sequence[int]) -> list[RemoteStart]:
        lines = Path(os.environ["PBS_NODEFILE"]).read_text().split()  # pbsdsh counts these
        return [
            RemoteStart(["pbsdsh", "-n", str(lines.index(hosts[index].name)), "--"], str(index))
            for index in remote
        ]

    def discover(self) -> dict[str, Any]:
        queues = _parse(call(["qstat", "-Q", "-f", "-F", "json"])).get("Queue", {})
        nodes = _parse(call(["pbsnodes", "-a", "-F", "json"])).get("nodes", {})
        resources = [node.get("resources_available", {}) for node in nodes.values()]
        cores = {item["ncpus"] for item in resources if item.get("ncpus")}
        return {
            "queues": {
                name: {
                    "max_time": queue.get("resources_max", {}).get("walltime"),
                    "max_nodes": queue.get("resources_max", {}).get("nodect"),
                    "min_nodes": queue.get("resources_min", {}).get("nodect") or 1,
                }
                for name, queue in queues.items()
            },
            "nodes": {
                "count": len(nodes) or None,
                "cores": cores.pop() if len(cores) == 1 else None,
                "gpus": max((item.get("ngpus", 0) for item in resources), default=None),
            },
        }


def _parse(reply: subprocess.CompletedProcess[str]) -> dict[str, Any]:
    try:
        return dict(json.loads(reply.stdout, strict=False))
    except ValueError:
        raise SchedulerError(f"{reply.args[0]} failed: {reply.stderr or reply.stdout}") from None


def _state(job: dict[str, Any]) -> State:
    native, status = job["job_state"], job.get("Exit_status")
    if native in "QHWTM":
        return "pending"
    if native in "RESUB":
        return "running"
    if status is None:
        return "cancelled"
    return "completed" if status == 0 else "timeout" if status == _KILLED_AT_WALLTIME else "failed"
