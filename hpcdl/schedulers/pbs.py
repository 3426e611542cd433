"""OpenPBS and PBS Pro. Torque is a different dialect."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from hpcdl.runs.attempts import Cause
from hpcdl.schedulers import pbs_discovery, pbs_replies
from hpcdl.schedulers.base import (
    ATTACHED_MPI_DAEMONS,
    Host,
    QueueEntry,
    RemoteStart,
    Scheduler,
    SchedulerError,
    Walltime,
    call,
    call_for_each,
)
from hpcdl.schedulers.hostfile import read_hostfile
from hpcdl.sites.profile import Site

_ALREADY_OVER = "Unknown Job Id|Job has finished|finished array subjob"


class Pbs(Scheduler):
    name = "pbs"
    title = "PBS"
    submit_program = "qsub"
    directive_prefix = "#PBS"
    forbidden_in_paths = " ,:#$\"'\\"
    open_mpi_component = "tm"
    can_exclude_hosts = False
    deletes_with_sigterm = True
    has_least_walltime = True
    id_shape = r"(\d+(?:\[\])?(?:\.[A-Za-z](?:[\w.-]*\w)?)?)"
    priorities = range(-1024, 1024)
    other_cluster_mark = r"-q\s*\S*@"
    end_marks: ClassVar[Mapping[Cause, str]] = {
        "out_of_memory": r"job killed: v?mem ",
        "walltime": "walltime",
    }

    @property
    def mpirun_remote_shell(self) -> str:
        return str(Path(__file__).with_name("pbs_rsh"))

    def location(self) -> Path | None:
        folder = super().location()  # Grid Engine has a qsub too, but no pbsnodes
        return folder if folder and (folder / "pbsnodes").exists() else None

    def submit(self, script: Path, site: Site) -> str:
        return self._submitted_id(self._send([], site, script))

    def submit_spare(self, script: str, site: Site, after_failure_of: str | None) -> str:
        # Most spare jobs are deleted unused, and by default PBS would mail about each.
        options = ["-m", "e" if re.search(r"(?m)^#PBS -m \w*e", script) else "n"]
        if after_failure_of:
            script = re.sub(r"(?m)^#PBS -W depend=.*\n", "", script)
            options += ["-W", f"depend=afternotok:{after_failure_of}"]
        return self._submitted_id(self._send(options, site, script))

    def task_id(self, job_id: str, index: int) -> str:
        return job_id.replace("[]", f"[{index}]")

    def sibling_id(self, task_id: str, index: int) -> str:
        return re.sub(r"\[\d+\]", f"[{index}]", task_id)

    def dependency_id(self, job_id: str) -> str:
        return re.sub(r"\[\d+\]", "[]", job_id)  # it holds on whole arrays only

    def query(self, job_ids: Sequence[str]) -> dict[str, QueueEntry]:
        # Not -x, which needs job history; nor -F json, with which some versions list one job only.
        reply = call(["qstat", "-f", *job_ids])
        return pbs_replies.queue_entries(job_ids, reply.stdout, reply.stderr)

    def explain(self, job_id: str) -> str:
        job = self._details(job_id, "-x")
        if "job_state" in job and pbs_replies.state_of(job) == "timeout":
            return "exceeded walltime"
        return job.get("comment", "")

    def _details(self, job_id: str, *options: str) -> pbs_replies.Record:
        listed = pbs_replies.jobs(call(["qstat", *options, "-f", job_id]).stdout)
        return listed.get(pbs_replies.without_server(job_id), {})

    def cancel(self, job_ids: Sequence[str], *, force: bool = False) -> None:
        call_for_each(
            ["qdel", *(["-W", "force"] if force else []), *job_ids], tolerating=_ALREADY_OVER
        )

    def allocation(self) -> list[Host] | None:
        if not (nodefile := os.environ.get("PBS_NODEFILE")):
            return None
        # The file counts MPI ranks, and NCPUS one chunk. Only the server knows a host's chunks.
        hosts, chunk = read_hostfile(Path(nodefile)), int(os.environ.get("NCPUS", 0)) or None
        exec_host = ""
        if any(host.slots for host in hosts) and (job_id := self.own_job_id()):
            with suppress(SchedulerError):
                exec_host = self._details(job_id).get("exec_host", "")
        cores = pbs_replies.cores_by_host(exec_host)
        return [Host(host.name, cores[host.name.partition(".")[0]] or chunk) for host in hosts]

    def own_job_id(self) -> str | None:
        return os.environ.get("PBS_JOBID")

    def mpirun_environment(self, hosts: Sequence[Host]) -> dict[str, str]:
        return dict(ATTACHED_MPI_DAEMONS)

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
        first = {name: number for number, name in reversed(list(enumerate(lines)))}
        return [
            RemoteStart(["pbsdsh", "-n", str(first[hosts[index].name]), "--"], str(index))
            for index in remote
        ]

    def discover(self) -> dict[str, Any]:
        return pbs_discovery.discover()

    def discover_dialect(self) -> dict[str, Any]:
        return pbs_discovery.discover_dialect()
