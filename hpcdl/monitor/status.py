"""The state of runs: from what they recorded, and from one query of the scheduler for the rest."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hpcdl.base.errors import HpcdlError
from hpcdl.runs import leases, submissions
from hpcdl.runs.attempts import AttemptEnd, State, read_end
from hpcdl.runs.directory import RunDir
from hpcdl.runs.summary import read_summary
from hpcdl.schedulers.base import QueueEntry, SchedulerError
from hpcdl.schedulers.registry import LOCAL, scheduler_named

ACTIVE = ("pending", "running")


@dataclass(kw_only=True)
class Status:
    run: RunDir
    name: str = ""
    state: State = "unknown"
    job_id: str | None = None
    job_ids: list[str] = field(default_factory=list)  # with its spare jobs
    due_spares: list[str] = field(default_factory=list)
    scheduler: str = LOCAL.name
    attempts: int = 0
    lease: leases.Lease | None = None  # of the present job's latest attempt
    end: AttemptEnd | None = None  # of that attempt
    entry: QueueEntry | None = None
    query_error: str | None = None
    is_recorded: bool = False  # the run directory itself says that this is the end

    @property
    def is_queued(self) -> bool:
        """Whether a real scheduler has the job, and not only this machine."""
        return self.scheduler != LOCAL.name

    @property
    def array_id(self) -> str | None:
        """That of the one job that holds all the runs of this run's sweep."""
        return self.job_id and scheduler_named(self.scheduler).array_id(self.job_id)

    @property
    def shown_id(self) -> str | None:
        return self.job_id and scheduler_named(self.scheduler).shown_id(self.job_id)

    def to_json(self) -> dict[str, Any]:
        keys = ("name", "state", "job_id", "scheduler", "attempts")
        values = {key: getattr(self, key) for key in keys} | {"job_id": self.shown_id}
        return {"run": str(self.run.path), **values}


def statuses(runs: Sequence[RunDir]) -> list[Status]:
    found = [recorded_status(run) for run in runs]
    open_by_scheduler = defaultdict(list)
    for index, status in enumerate(found):
        if not status.is_recorded and status.job_id:
            open_by_scheduler[status.scheduler].append(index)
    for name, indices in open_by_scheduler.items():
        try:
            entries = scheduler_named(name).query(
                [one for i in indices for one in found[i].job_ids]
            )
        except SchedulerError as error:
            for index in indices:
                found[index].state, found[index].query_error = "unknown", str(error)
            continue
        for index in indices:
            entry = entries.get(found[index].job_id or "")
            if not entry or entry.state not in ACTIVE:
                found[index] = recorded_status(found[index].run)  # it may have ended as we asked
                entry = _spare_in_its_place(found[index], entries) or entry
            if not found[index].is_recorded:
                _add_queue_entry(found[index], entry)
    return found


def recorded_status(run: RunDir) -> Status:
    """From the run directory alone."""
    try:
        status = Status(run=run, name=read_summary(run).name)
        submission, lease = submissions.read_submission(run), leases.newest_lease(run)
        if submission:
            status.job_id, status.scheduler = submission.job_id, submission.scheduler
            status.job_ids = submission.job_ids[::-1]  # so that deleting one releases no other
            status.due_spares = submissions.due_spares(run, submission)
        status.attempts = lease.attempt if lease else 0
        if lease and lease.attempt >= (submission.first_attempt if submission else 1):
            status.lease, status.end = lease, read_end(run, lease.attempt)
    except HpcdlError as error:  # one damaged run must not hide the others
        problem = f"{run.path} is damaged: {error}"
        return Status(run=run, name=run.path.name, query_error=problem, is_recorded=True)

    status.is_recorded = True
    if status.end and status.end.state == "completed":
        status.state = "completed"
    elif status.end and not status.end.continued:
        status.state = status.end.state
    elif submissions.is_cancelled(run):
        status.state = "cancelled"
    elif submissions.setup_failure(run) is not None:
        status.state = "failed"
    else:
        status.is_recorded = False
        if status.end:  # to be continued, which holds only while the scheduler has the job
            status.state = status.end.state
        elif status.lease and not status.is_queued and leases.looks_alive(run, status.lease):
            status.state = "running"
        elif status.lease:
            status.state = leases.vanished(run, status.lease).state
    return status


def _spare_in_its_place(status: Status, entries: dict[str, QueueEntry]) -> QueueEntry | None:
    for job_id in [status.job_id or "", *status.due_spares]:  # the first, if it has just taken over
        if job_id in entries and entries[job_id].state in ACTIVE:
            status.job_id = job_id
            return entries[job_id]
    return None


def _add_queue_entry(status: Status, entry: QueueEntry | None) -> None:
    status.entry = entry
    if entry is None or (not status.is_queued and status.state == "running"):
        return
    # Only the job's own record can say "completed": a script may exit 0 having done nothing.
    if entry.state != "completed" and (entry.state in ACTIVE or not status.end):
        status.state = entry.state
