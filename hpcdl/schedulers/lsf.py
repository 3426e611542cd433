"""IBM Spectrum LSF 10.1, from its documentation."""

import json
import os
import re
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
    merge_hosts,
    output_of,
)
from hpcdl.schedulers.hostfile import read_hostfile
from hpcdl.sites.profile import Site

_STATES: dict[str, State] = {
    "PEND": "pending",
    "PSUSP": "pending",
    "WAIT": "pending",
    "PROV": "pending",
    "RUN": "running",
    "USUSP": "running",
    "SSUSP": "running",
    "DONE": "completed",
    "EXIT": "failed",
}


class Lsf(Scheduler):
    name = "lsf"
    title = "LSF"
    submit_program = "bsub"
    directive_prefix = "#BSUB"
    forbidden_in_paths = "\"'\\%$`"
    mpirun_remote_shell = "blaunch"
    open_mpi_component = "lsf"
    id_sentences = (r"Job <(\d+)> is submitted",)
    end_marks: ClassVar[Mapping[Cause, str]] = {
        "out_of_memory": "TERM_MEMLIMIT",
        "walltime": "TERM_RUNLIMIT|run time limit",
    }

    def submit(self, script: Path, site: Site) -> str:
        return self._submitted_id(self._send([], site, script))

    def task_id(self, job_id: str, index: int) -> str:
        return f"{job_id}[{index}]"

    def query(self, job_ids: Sequence[str]) -> dict[str, QueueEntry]:
        fields = "jobid jobindex stat exit_code exit_reason pend_reason"
        numbers = dict.fromkeys(job_id.partition("[")[0] for job_id in job_ids)
        reply = call(["bjobs", "-o", fields, "-json", *numbers])
        try:
            records = json.loads(reply.stdout[reply.stdout.index("{") :])["RECORDS"]
        except (ValueError, KeyError):
            raise SchedulerError(f"bjobs failed: {reply.stderr or reply.stdout}") from None
        entries = {}
        for record in records:
            if "ERROR" in record:
                continue
            job_id, index = record["JOBID"], record.get("JOBINDEX")
            reason = record.get("EXIT_REASON") or record.get("PEND_REASON") or ""
            state = _state(record["STAT"], reason)
            job_id = f"{job_id}[{index}]" if index and index != "0" else job_id
            entries[job_id] = QueueEntry(state, record["STAT"], reason)
        return entries

    def explain(self, job_id: str) -> str:
        history = re.sub(r"\n {8,}", "", call(["bhist", "-l", job_id]).stdout)  # wraps mid-word
        reasons = re.findall(r"TERM_\w+[^;\n]*", history)
        return str(reasons[-1]) if reasons else ""

    def cancel(self, job_ids: Sequence[str], *, force: bool = False) -> None:
        output_of(
            ["bkill", *(["-r"] if force else []), *job_ids],
            tolerating=["already finished", "No matching job"],
        )

    def allocation(self) -> list[Host] | None:
        # LSB_HOSTS comes last: LSF leaves it out of large jobs.
        if words := os.environ.get("LSB_MCPU_HOSTS", "").split():
            pairs = zip(words[::2], words[1::2], strict=True)
            return merge_hosts(Host(name, int(slots)) for name, slots in pairs)
        if hostfile := os.environ.get("LSB_DJOB_HOSTFILE"):
            return [Host(host.name, host.slots or 1) for host in read_hostfile(Path(hostfile))]
        return merge_hosts(Host(name, 1) for name in os.getenv("LSB_HOSTS", "").split()) or None

    def own_job_id(self) -> str | None:
        job_id, index = os.environ.get("LSB_JOBID"), int(os.environ.get("LSB_JOBINDEX") or 0)
        return self.task_id(job_id, index) if job_id and index else job_id

    def walltime_command(self) -> list[str] | None:
        job_id = self.own_job_id()
        return ["bjobs", "-l", job_id] if job_id else None

    def parse_walltime(self, reply: str) -> Walltime | None:
        limits = re.search(r"(?m)^(.*)\bRUNLIMIT\b.*\n(.*)", reply)  # headings over their values
        minutes = limits and re.match(r"\s*([\d.]+) min", limits[2][len(limits[1]) :])
        starts = re.findall(r"(?m)^\w+ (\w+ +\d+ [\d:]{8})[ \d]*: (?:\[\d+\] )?[Ss]tarted", reply)
        if not (minutes and starts):
            return None
        years = (time.localtime().tm_year - back for back in (0, 1))  # the reply has none
        dates = (time.mktime(time.strptime(f"{y} {starts[-1]}", "%Y %b %d %X")) for y in years)
        started = next(date for date in dates if date < time.time() + 86400)
        return Walltime(60 * float(minutes[1]), started_at=started)

    def remote_starts(self, hosts: Sequence[Host], remote: Sequence[int]) -> list[RemoteStart]:
        return [RemoteStart(["blaunch", hosts[index].name], str(index)) for index in remote]

    def discover(self) -> dict[str, Any]:
        queues = output_of(["bqueues", "-noheader", "-o", "queue_name"]).split()
        slots = output_of(["bhosts", "-noheader", "-o", "max"]).split()
        sizes = [int(size) for size in slots if size.isdigit() and int(size)]
        return {
            "queues": {name: {} for name in queues},
            "nodes": {
                "count": len(sizes) or None,
                "cores": sizes[0] if len(set(sizes)) == 1 else None,
            },
        }


def _state(native: str, reason: str) -> State:
    """Cancelled and timed-out jobs are both EXIT: only the reason tells them apart."""
    if native == "EXIT" and re.search("TERM_RUNLIMIT|run time limit", reason):
        return "timeout"
    if native == "EXIT" and re.search("TERM_(FORCE_)?(OWNER|ADMIN)|killed by (owner|root)", reason):
        return "cancelled"
    return _STATES.get(native, "unknown")
