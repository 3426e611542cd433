"""Reading what bjobs prints."""

import json
import re
from collections.abc import Sequence

from hpcdl.runs.attempts import State
from hpcdl.schedulers.base import QueueEntry, SchedulerError

JSON_FIELDS = "jobid jobindex stat exit_code exit_reason pend_reason"

_NOT_FOUND = re.compile(r"Job <(\d+)[^>]*>(?: is not found|: No matching job)")
# The name, which may hold spaces, ends with an element's index. The time of submission follows.
_ROW = re.compile(r"(\d+) +\S+ +([A-Z]+) .*?(?:\[(\d+)\])? +\w{3} +\d+ \d\d:\d\d[\d: ]*")


def lacks_json(stderr: str) -> bool:
    """Whether bjobs turned down IBM's fields, as LSF's relatives and its old versions do."""
    return bool(re.search(r"not a valid field|(invalid|illegal) option", stderr, re.IGNORECASE))


def json_entries(numbers: Sequence[str], stdout: str, stderr: str) -> dict[str, QueueEntry]:
    """From `bjobs -o JSON_FIELDS -json`."""
    entries, errors = {}, [stderr]
    try:
        reply, _ = json.JSONDecoder(strict=False).raw_decode(stdout, stdout.index("{"))
        for record in reply["RECORDS"]:
            if "ERROR" in record:
                errors.append(record["ERROR"])
                continue
            reason = record.get("EXIT_REASON") or record.get("PEND_REASON") or ""
            job_id = _job_id(record["JOBID"], record.get("JOBINDEX"))
            entries[job_id] = QueueEntry(_state(record["STAT"], reason), record["STAT"], reason)
    except (ValueError, KeyError, TypeError):
        entries, errors = {}, [stderr or stdout]
    return _complete(numbers, entries, "\n".join(errors))


def table_entries(numbers: Sequence[str], stdout: str, stderr: str) -> dict[str, QueueEntry]:
    """From `bjobs -w`, which gives no reasons."""
    rows = filter(None, map(_ROW.fullmatch, stdout.splitlines()))
    entries = {_job_id(row[1], row[3]): QueueEntry(_state(row[2], ""), row[2]) for row in rows}
    return _complete(numbers, entries, stderr)


def pending_reasons(stdout: str) -> str:
    """From `bjobs -p` of one job: each is a line of its own, below the job's."""
    return "; ".join(re.findall(r"(?m)^ (\S.*);\s*$", stdout))


def _complete(
    numbers: Sequence[str], entries: dict[str, QueueEntry], errors: str
) -> dict[str, QueueEntry]:
    """A job is gone only if bjobs says so of that very job."""
    known = {job_id.partition("[")[0] for job_id in entries} | set(_NOT_FOUND.findall(errors))
    if missing := [number for number in numbers if number not in known]:
        said = " ".join(_NOT_FOUND.sub("", errors).split())[:500]
        raise SchedulerError(f"bjobs failed: {said or f'it said nothing of {missing[0]}'}")
    return entries


def _job_id(number: str, index: str | None) -> str:
    return f"{number}[{index}]" if index and index != "0" else number


def _state(native: str, reason: str) -> State:
    if native == "DONE":
        return "completed"
    if native != "EXIT":  # UNKWN and ZOMBI too: the host is out of touch, and may run the job still
        return "pending" if native in ("PEND", "PSUSP", "WAIT", "PROV") else "running"
    if re.search("TERM_RUNLIMIT|run time limit", reason):
        return "timeout"
    if re.search("TERM_(FORCE_)?(OWNER|ADMIN)|killed by (owner|root)", reason):
        return "cancelled"
    return "failed"
