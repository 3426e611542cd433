"""Reading what PBS's commands print."""

import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcdl.runs.attempts import State
from hpcdl.schedulers.base import QueueEntry
from hpcdl.schedulers.commands import failure_of
from hpcdl.schedulers.job_search import Candidate
from hpcdl.schedulers.variables import TAG

Record = dict[str, str]

_KILLED_AT_WALLTIME = "-29"
_JOB = re.compile(r'Job Id: (\S+)|\s+"(\d+(?:\[\d*\])?\.[\w.-]+)":\s*\{')
_JOB_FIELD = re.compile(
    r'\s+"?(job_state|comment|Exit_status|exec_host|Output_Path|depend)(?: = (.*)|":\s*(.*?),?)'
)
_TAG = re.compile(rf"[ ,]{TAG}=(\w+)")
_STATES: dict[str, State] = {
    **dict.fromkeys("QHWTM", "pending"),
    **dict.fromkeys("RBESU", "running"),
}
_FORGOTTEN = re.compile(r"Unknown Job Id (\S+)|(\S+) Job has finished")


def records(text: str) -> dict[str, Record]:
    """The attributes of each queue, server or node, from `qstat -Qf`, `-Bf` or `pbsnodes -av`."""
    found: dict[str, Record] = {}
    record: Record = {}
    for line in _unwrapped(text):
        if heading := re.fullmatch(r"(?:Queue: |Server: )?(\S+)", line):
            record = found.setdefault(heading[1], {})
        elif attribute := re.fullmatch(r" +(\S+) = (.*)", line):
            record[attribute[1]] = attribute[2].strip()
    return found


def jobs(job_ids: Sequence[str], text: str) -> dict[str, Record]:
    """A few fields of each job in `qstat -f`, by its id without the server.

    Either of qstat's forms is read line by line. The reply holds each job's environment, which
    many versions do not escape properly, and which must reach no message.
    """
    found: dict[str, Record] = {}
    record: Record = {}
    asked = set(map(without_server, job_ids))
    for line in _unwrapped(text):
        heading = _JOB.fullmatch(line)
        if heading and (name := without_server(heading[1] or heading[2])) in asked:
            record = found.setdefault(name, {})
        elif tag := _TAG.search(line):
            record.setdefault("tag", tag[1])
        elif field := _JOB_FIELD.fullmatch(line):
            record.setdefault(field[1], field[2] or (field[3] or "").strip('"'))
    return found


def entry_of(job: Record) -> QueueEntry:
    native, comment = job["job_state"], job.get("comment", "")
    is_stuck = native == "H" and "too many failed" in comment
    return QueueEntry(state_of(job), native, comment, is_stuck=is_stuck, is_ending=native == "E")


def expected_start(text: str) -> float | None:
    """From `qstat -f` of one job. PBS has one only for the jobs that it backfills around."""
    found = re.search(r"(?m)^ +estimated\.start_time = \w+ (\w{3} +\d+ [\d:]{8} \d{4})$", text)
    return time.mktime(time.strptime(found[1], "%b %d %H:%M:%S %Y")) if found else None


def candidates(listed: Mapping[str, Record], log: Path) -> list[Candidate]:
    """A folder's jobs are known by where their output goes."""
    return [
        Candidate(
            job_id,
            job.get("tag"),
            job.get("Output_Path", "").endswith(f":{log}") and job["job_state"] not in "EFX",
        )
        for job_id, job in listed.items()
    ]


def listed_jobs(job_ids: Sequence[str], stdout: str, stderr: str) -> dict[str, Record]:
    """A job is gone only if qstat says so of that very job."""
    listed = jobs(job_ids, stdout)
    gone = {without_server("".join(words)) for words in _FORGOTTEN.findall(stderr)}
    entries = {}
    for job_id in job_ids:
        job = listed.get(without_server(job_id), {})
        if "job_state" in job:
            entries[job_id] = job
        elif without_server(job_id) not in gone:
            said = " ".join(line for line in stderr.splitlines() if not _FORGOTTEN.search(line))
            raise failure_of("qstat", said or f"it said nothing of {job_id}")
    return entries


def linked(job: Record, kind: str) -> list[str]:
    """The ids in `depend = afterok:5.s@s,beforeok:7.s@s:8.s@s` under the names that begin so."""
    parts = (part.split(":") for part in job.get("depend", "").split(","))
    return [one.partition("@")[0] for name, *ids in parts if name.startswith(kind) for one in ids]


def state_of(job: Record) -> State:
    native, status = job["job_state"], job.get("Exit_status")
    if native not in ("F", "X"):
        return _STATES.get(native, "unknown")
    if status is None:
        return "cancelled"
    return (
        "completed" if status == "0" else "timeout" if status == _KILLED_AT_WALLTIME else "failed"
    )


def cores_by_host(exec_host: str) -> Counter[str]:
    """By short name, from `node01/0*2+node01/1*2+node02/0`."""
    cores: Counter[str] = Counter()
    for host, count in re.findall(r"([^+/]+)/\d+(?:\*(\d+))?", exec_host):
        cores[re.split(r"[.:]", host)[0]] += int(count or 1)
    return cores


def without_server(job_id: str) -> str:
    """PBS writes the server's name now with its domain and now without."""
    return job_id.partition(".")[0]


def _unwrapped(text: str) -> list[str]:
    is_json = text.startswith("{")  # in which a tab only indents
    return (text if is_json else text.replace("\n\t", "")).split("\n")
