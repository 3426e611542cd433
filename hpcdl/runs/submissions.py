"""Which scheduler job is working on a run, and whether the user has called it off."""

import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from hpcdl.runs.attempts import read_end
from hpcdl.runs.directory import RunDir
from hpcdl.runs.files import read_typed, write_json
from hpcdl.runs.leases import attempts_started


@dataclass(kw_only=True)
class Submission:
    scheduler: str
    job_id: str | None  # None while the run is in the foreground
    first_attempt: int = 1  # of this job; earlier attempts were other jobs'
    counted_from: int = 1  # the attempt at which --max-attempts and --retries began counting
    earlier_job_ids: list[str] = field(default_factory=list)
    submitted_at: float = field(default_factory=time.time)
    # Jobs queued ahead, each with the job that it would continue. One with None would begin the
    # run in place of `job_id`, because it waits for another of an --after run's jobs.
    spare_jobs: dict[str, str | None] = field(default_factory=dict)

    @property
    def job_ids(self) -> list[str]:
        """Every job that may yet work on the run."""
        return list(dict.fromkeys(filter(None, [self.job_id, *self.spare_jobs])))


def read_submission(run: RunDir) -> Submission | None:
    return read_typed(run.submission_file, Submission)


def write_submission(run: RunDir, submission: Submission) -> None:
    write_json(run.submission_file, asdict(submission))


def begin_submission(
    run: RunDir,
    scheduler: str,
    counted_from: int | None = None,
    *,
    first_attempt: int | None = None,
) -> Submission:
    """Record that a new job, whose id is not yet known, takes over from any before it."""
    old, first = read_submission(run), first_attempt or attempts_started(run) + 1
    submission = Submission(
        scheduler=scheduler,
        job_id=None,
        first_attempt=first,
        counted_from=counted_from or first,
        earlier_job_ids=[*old.earlier_job_ids, *filter(None, [old.job_id])] if old else [],
    )
    write_submission(run, submission)
    return submission


def due_spares(run: RunDir, submission: Submission) -> list[str]:
    """The spare jobs that would take the run over if they started now."""
    if not submission.spare_jobs or is_cancelled(run) or setup_failure(run) is not None:
        return []
    predecessor = None
    if (attempt := attempts_started(run)) >= submission.first_attempt:
        end, predecessor = read_end(run, attempt), submission.job_id
        if not (end and end.continued):
            return []
    return [
        job_id
        for job_id, after in submission.spare_jobs.items()
        if after == predecessor and job_id != submission.job_id
    ]


def spared_jobs(folders: Iterable[str]) -> list[list[str]]:
    """For each of those runs that has spare jobs, all its jobs: any of them may complete it."""
    found = (read_submission(RunDir(Path(folder))) for folder in folders)
    return [submission.job_ids for submission in found if submission and submission.spare_jobs]


def mark_cancelled(run: RunDir) -> None:
    write_json(run.cancellation_file, {"cancelled_at": time.time()})


def is_cancelled(run: RunDir) -> bool:
    return run.cancellation_file.exists()


def setup_failure(run: RunDir) -> str | None:
    try:
        return run.setup_failure_file.read_text(errors="replace").strip()
    except FileNotFoundError:
        return None


def clear_for_new_start(run: RunDir) -> None:
    run.cancellation_file.unlink(missing_ok=True)
    run.setup_failure_file.unlink(missing_ok=True)
    run.logs.mkdir(parents=True, exist_ok=True)  # without it the scheduler cannot start the job
