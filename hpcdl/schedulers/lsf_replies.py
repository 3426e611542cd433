"""Reading what bjobs prints."""

import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hpcdl.runs.attempts import State
from hpcdl.schedulers.base import QueueEntry
from hpcdl.schedulers.commands import failure_of
from hpcdl.schedulers.job_search import Candidate

JSON_FIELDS = "jobid jobindex stat exit_code exit_reason pend_reason"

_STATES: dict[str, State] = {
    **dict.fromkeys(("PEND", "PSUSP", "WAIT", "PROV"), "pending"),
    **dict.fromkeys(("RUN", "USUSP", "SSUSP"), "running"),
    "DONE": "completed",
}
_NOT_FOUND = re.compile(r"Job <(\d+)[^>]*>(?: is not found|: No matching job)")
# The name, which may hold spaces, ends with an element's index. The time of submission follows.
_ROW = re.compile(r"(\d+) +\S+ +([A-Z]+) .*?(?:\[(\d+)\])? +\w{3} +\d+ \d\d:\d\d[\d: ]*")


def lacks_json(stderr: str) -> bool:
    """Whether bjobs turned down IBM's fields, as LSF's relatives and its old versions do."""
    return bool(re.search(r"not a valid field|(invalid|illegal) option", stderr, re.IGNORECASE))


def json_entries(numbers: Sequence[str], stdout: str, stderr: str) -> dict[str, QueueEntry]:
    """From `bjobs -o JSON_FIELDS -json`."""
    entries: dict[str, QueueEntry] = {}
    errors = [stderr]
    try:
        reply, _ = json.JSONDecoder(strict=False).raw_decode(stdout, stdout.index("{"))
        for record in reply["RECORDS"]:
            if "ERROR" in record:
                errors.append(record["ERROR"])
                continue
            reason = record.get("EXIT_REASON") or record.get("PEND_REASON") or ""
            _add(entries, _job_id(record["JOBID"], record.get("JOBINDEX")), record["STAT"], reason)
    except (ValueError, KeyError, TypeError):
        entries, errors = {}, [stderr or stdout]
    return _complete(numbers, entries, "\n".join(errors))


def table_entries(numbers: Sequence[str], stdout: str, stderr: str) -> dict[str, QueueEntry]:
    """From `bjobs -w`, which gives no reasons."""
    entries: dict[str, QueueEntry] = {}
    for row in filter(None, map(_ROW.fullmatch, stdout.splitlines())):
        _add(entries, _job_id(row[1], row[3]), row[2], "")
    return _complete(numbers, entries, stderr)


def candidates(stdout: str, stderr: str, status: int, log: Path) -> list[Candidate]:
    """From `bjobs -l`. It wraps lines anywhere, so all white space is dropped."""
    if status and not re.search("No (unfinished )?job found", stdout + stderr):
        raise failure_of("bjobs", " ".join(stderr.split()) or f"exit {status}")
    words, output = re.split(r"(?m)^Job <(\d+)", stdout), "".join(f"Output File <{log}>".split())
    found = []
    for number, details in zip(words[1::2], words[2::2], strict=True):
        text = "".join(details.split())
        tag = re.search(r"JobDescription<hpcdl-(\w+)>", text)
        found.append(Candidate(number, tag[1] if tag else None, output in text))
    return found


def requeued_and_not(event: str, history: str) -> list[str]:
    """From `bhist -l`: the jobs that were requeued, and have not since waited and seen `event`."""
    words, found = re.split(r"(?m)^Job <([^>]+)>", history), []
    for job_id, events in zip(words[1::2], words[2::2], strict=True):
        _, signal, since = "".join(events.split()).rpartition("Signal<REQUEUE")
        if signal and not re.search(f"requeued.*({event})", since):
            found.append(job_id)
    return found


def pending_reasons(stdout: str) -> str:
    """From `bjobs -p` of one job: each is a line of its own, below the job's."""
    return "; ".join(re.findall(r"(?m)^ (\S.*);\s*$", stdout))


def expected_start(stdout: str, now: float) -> float | None:
    """From `bjobs -o estimated_start_time`, which may give no year."""
    if not (found := re.match(r"\s*(?:\w{3} )?([A-Z][a-z]{2} +\d+ \d\d:\d\d)", stdout)):
        return None
    for year in (time.localtime(now).tm_year + ahead for ahead in (-1, 0, 1)):
        with suppress(ValueError):  # 29 February
            start = time.mktime(time.strptime(f"{year} {found[1]}", "%Y %b %d %H:%M"))
            if start > now - 7 * 86400:
                return start
    return None


def _complete(
    numbers: Sequence[str], entries: dict[str, QueueEntry], errors: str
) -> dict[str, QueueEntry]:
    """A job is gone only if bjobs says so of that very job."""
    known = {job_id.partition("[")[0] for job_id in entries} | set(_NOT_FOUND.findall(errors))
    if missing := [number for number in numbers if number not in known]:
        said = " ".join(_NOT_FOUND.sub("", errors).split())
        raise failure_of("bjobs", said or f"it said nothing of {missing[0]}")
    return entries


def _add(entries: dict[str, QueueEntry], job_id: str, native: str, reason: str) -> None:
    """A job that is run again after its host was lost is listed twice, once as ZOMBI."""
    if native != "ZOMBI" or job_id not in entries:
        entries[job_id] = QueueEntry(
            _state(native, reason), native, reason, is_ending=native == "ZOMBI"
        )


def _job_id(number: str, index: str | None) -> str:
    return f"{number}[{index}]" if index and index != "0" else number


def _state(native: str, reason: str) -> State:
    if native != "EXIT":  # with UNKWN or ZOMBI the host is out of touch, and may run the job still
        return _STATES.get(native, "unknown")
    if re.search("TERM_RUNLIMIT|run time limit", reason):
        return "timeout"
    if re.search("TERM_(FORCE_)?(OWNER|ADMIN)|killed by (owner|root)", reason):
        return "cancelled"
    return "failed"
