"""Gathering the evidence for `why`: the run's records first, then the scheduler's word."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hpcdl.base.quoting import quote
from hpcdl.monitor.explanations import Explanation, explain_end
from hpcdl.monitor.status import ACTIVE, Status, statuses
from hpcdl.runs import leases, submissions
from hpcdl.runs.attempts import AttemptEnd, Cause
from hpcdl.runs.directory import RunDir
from hpcdl.runs.summary import read_summary
from hpcdl.schedulers.base import SchedulerError
from hpcdl.schedulers.registry import scheduler_named


def explain(status: Status) -> Explanation:
    run, end = status.run, status.end
    if status.query_error:
        advice = "Try again where the scheduler's commands work."
        return Explanation("unknown", f"The state is unknown: {status.query_error}", advice)
    if end and not end.continued:
        return explain_end(_with_memory_evidence(end, _cause(status, "")), run)
    if submissions.is_cancelled(run):
        return explain_end(AttemptEnd(state="cancelled", cause="cancelled"), run)
    if (failure := submissions.setup_failure(run)) is not None:
        is_module = "module load" in failure
        advice = "Check the name with `module avail`" if is_module else "Fix that"
        cause = "missing_module" if is_module else "setup"
        return Explanation(cause, f"The job's {failure}.", f"{advice}, then submit again.")
    if status.state == "running":
        return Explanation("running", "The job is running.", f"`hpcdl logs -f {quote(run.path)}`")
    return _dependency(status) or _by_scheduler(status)


def _dependency(status: Status) -> Explanation | None:
    after = read_summary(status.run).request.after
    for other in statuses([RunDir(Path(path)) for path in after]):
        if other.state in ACTIVE and status.state == "pending":
            summary = f"The job waits for {other.run.path}, which is {other.state}."
            return Explanation("pending", summary, "It starts when that run has completed.")
        if other.state != "completed" and not status.lease:
            detail = f"{other.run.path} is {other.state}"
            end = AttemptEnd(state="cancelled", cause="dependency", detail=detail)
            return explain_end(end, status.run)
    return None


def _by_scheduler(status: Status) -> Explanation:
    run, entry, said = status.run, status.entry, ""
    if status.job_id and not (entry and entry.reason):
        with suppress(SchedulerError):
            said = scheduler_named(status.scheduler).explain(status.job_id)
    if entry:
        said = f"{entry.native_state} {entry.reason or said}".strip()
    if status.state == "pending":
        summary = f"The job waits in the queue: {said}"
        advice = "Less --time or fewer --nodes usually starts sooner."
        return Explanation("pending", summary.rstrip(".") + ".", advice)
    if entry and entry.is_stuck:
        scheduler = scheduler_named(status.scheduler)
        stuck = scheduler.stuck(status.job_id or "")
        summary = f"{scheduler.title} could not start the job: {said}."
        return Explanation(stuck.cause, summary, stuck.advice)
    if status.end:
        detail = "it asked to go back in the queue, but the scheduler no longer has it"
        if refusals := re.findall(r"\w+ refused the job: .*", _tail(run.job_log)):
            detail = f"it asked to go back in the queue, but {refusals[-1]}"
        return explain_end(replace(status.end, detail=detail), run)
    if status.lease:
        cause = _cause(status, said)
        end = _with_memory_evidence(leases.vanished(run, status.lease), cause)
        if status.state == "cancelled":
            end.cause = "cancelled"
        elif cause == "node_failure" or (cause and end.cause == "lost"):
            end.cause = cause
        return explain_end(replace(end, detail=said), run)
    summary = f"The job left the queue without starting its ranks{': ' + said if said else ''}."
    advice = f"It may have been deleted. Read {run.job_log} and {run.scheduler_log}."
    return Explanation("cancelled" if status.state == "cancelled" else "unknown", summary, advice)


def _with_memory_evidence(end: AttemptEnd, cause: Cause | None) -> AttemptEnd:
    was_killed = end.cause in ("lost", "signal") or end.signal == "SIGKILL"
    return replace(end, cause=cause) if was_killed and cause == "out_of_memory" else end


def _cause(status: Status, said: str) -> Cause | None:
    """What the scheduler's word, and its log, say ended the job."""
    return scheduler_named(status.scheduler).cause_in(f"{said} {_tail(status.run.scheduler_log)}")


def _tail(log: Path) -> str:
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - 4096))
        return file.read().decode(errors="replace")
    return ""
