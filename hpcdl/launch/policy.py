"""What follows an attempt's end. `decide` looks at nothing but its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from hpcdl.runs.attempts import AttemptEnd, read_ends
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import Job
from hpcdl.runs.submissions import is_cancelled, read_submission
from hpcdl.schedulers.registry import scheduler_named


class Next(Enum):
    FINISH = auto()
    REQUEUE = auto()
    RETRY_ELSEWHERE = auto()


@dataclass(frozen=True, kw_only=True)
class Limits:
    may_requeue: bool
    max_attempts: int
    retries: int = 0
    must_progress: bool = False  # the trainer's snapshots show whether it does
    sigterm_is_final: bool = False

    @classmethod
    def of(cls, job: Job) -> "Limits":
        return cls(
            may_requeue=job.is_resumable,
            max_attempts=job.request.max_attempts,
            retries=job.request.retries,
            must_progress=job.training is not None,
            sigterm_is_final=scheduler_named(job.site.scheduler).deletes_with_sigterm,
        )


@dataclass(frozen=True, kw_only=True)
class History:
    ends: Sequence[AttemptEnd] = ()  # of the attempts before this one
    counted_from: int = 1  # the attempt at which the limits began counting
    saved_before: int = 0  # the iteration that this attempt began from
    may_replace_job: bool = True

    @classmethod
    def of(cls, run: RunDir, saved_before: int = 0) -> "History":
        submission = read_submission(run)
        return cls(
            ends=read_ends(run),
            counted_from=submission.counted_from if submission else 1,
            saved_before=saved_before,
            may_replace_job=bool(submission and submission.job_id) and not is_cancelled(run),
        )


def decide(end: AttemptEnd, history: History, limits: Limits) -> tuple[Next, AttemptEnd]:
    """What comes next, and the end as it is to be recorded."""
    if end.cause == "node_failure":
        counted = (old for old in history.ends if old.attempt >= history.counted_from)
        failures = sum(old.cause == "node_failure" for old in counted)
        if history.may_replace_job and failures < limits.retries:
            return Next.RETRY_ELSEWHERE, replace(end, continued=True)
        return Next.FINISH, end
    if not (end.resumable and limits.may_requeue) or end.cause == "cancelled":
        return Next.FINISH, end
    if (reason := _reason_not_to_requeue(end, history, limits)) is None:
        return Next.REQUEUE, replace(end, continued=True)
    if end.cause == "signal":
        end = replace(end, state="cancelled" if end.signal == "SIGTERM" else "timeout")
    return Next.FINISH, replace(end, detail=reason)


def _reason_not_to_requeue(end: AttemptEnd, history: History, limits: Limits) -> str | None:
    if end.signal == "SIGTERM" and limits.sigterm_is_final:
        return "this scheduler sends that when a job is deleted, so it was not submitted again"
    if (attempts := end.attempt - history.counted_from + 1) >= limits.max_attempts:
        return f"that was the last of the {attempts} attempts that --max-attempts allows"
    if limits.must_progress and end.iterations == history.saved_before:
        previous = (old for old in history.ends if old.attempt == end.attempt - 1)
        is_second = any(old.iterations == history.saved_before for old in previous)
        if end.cause != "signal" or is_second:  # one preemption during start-up is bad luck
            return "the attempt made no progress, so another would make none either"
    return None
