"""A run's life: which state the facts put it in, and what may be done in that state.

Everything here is pure. `status.py` gathers the facts, and every command acts on the verdict.

    submit, resume -> UNSURE -> QUEUED <-> RUNNING -> LEAVING -> OVER -> submit, resume
                                   '-> STUCK

Any phase is UNSURE while the facts cannot be had. Only from OVER may a run be given a new job.
"""

import math
from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct

from hpcdl.base.timers import Timers
from hpcdl.runs.attempts import SUCCEEDED, AttemptEnd, State
from hpcdl.runs.leases import RENEW_SECONDS, Lease
from hpcdl.runs.submissions import Cancellation, Submission
from hpcdl.schedulers.base import QueueEntry

ACTIVE = ("pending", "running")
BEAT_SECONDS = 3 * RENEW_SECONDS  # a lease that was touched this recently has a live holder

_OUTSIDE_SIGNALS = ("SIGTERM", "SIGKILL", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")


class Phase(Enum):
    QUEUED = auto()
    RUNNING = auto()
    STUCK = auto()  # it failed to start, and the scheduler keeps it
    LEAVING = auto()  # cancelled, and still winding down
    UNSURE = auto()
    OVER = auto()


class Doubt(Enum):
    NO_ANSWER = auto()  # from the scheduler
    STRANGE_STATE = auto()  # the scheduler lists the job in a state that we do not know
    UNCONFIRMED = auto()  # the submit command gave no id, and the job may yet appear
    FRESH_LEASE = auto()  # the scheduler does not list the job, but it showed life just now
    LATE_RECORD = auto()  # the scheduler says completed, and the job's own record has not appeared


class Answer(Struct, frozen=True, kw_only=True):
    """The scheduler's. With neither an entry nor an error, it does not list the job."""

    job_id: str | None = None
    entry: QueueEntry | None = None
    listed: Mapping[str, QueueEntry] = {}  # spare jobs are among these
    error: str | None = None
    is_elsewhere: bool = False  # this machine does not have its commands


class Facts(Struct, frozen=True, kw_only=True):
    """What the run directory says, of the present job only."""

    submission: Submission | None = None
    has_queue: bool = False
    submitted_seconds_ago: float = math.inf  # known only while it is unconfirmed
    lease: Lease | None = None
    end: AttemptEnd | None = None
    vanished: AttemptEnd | None = None  # what to say if the lease's holder is dead
    silent_seconds: float = math.inf
    cancellation: Cancellation | None = None
    setup_failed: bool = False
    damage: str | None = None

    @property
    def is_packed(self) -> bool:
        return bool(self.submission and self.submission.is_packed)


class Verdict(Struct, frozen=True):
    phase: Phase
    state: State
    doubt: Doubt | None = None


def judge_alone(facts: Facts, timers: Timers) -> Verdict | None:
    """The verdict, if nothing that the scheduler could say would change it."""
    end, is_alive = facts.end, facts.silent_seconds < timers.lease
    if end and (end.state in SUCCEEDED or _is_conclusive(end, facts)):
        return Verdict(Phase.OVER, end.state)
    if facts.cancellation and facts.cancellation.is_accepted:
        if not is_alive:
            return _over(facts, None)
        if was_cancelled(facts):
            return Verdict(Phase.LEAVING, "cancelled")
    if facts.setup_failed and not is_alive:
        return Verdict(Phase.OVER, "failed")
    if facts.is_packed:
        return None
    if not (facts.submission and (facts.submission.job_id or facts.submission.tag)):  # no job
        return Verdict(Phase.RUNNING, "running") if is_alive else _over(facts, None)
    return None


def judge(facts: Facts, answer: Answer, timers: Timers) -> Verdict:
    if verdict := judge_alone(facts, timers):
        return verdict
    entry = answer.entry
    if facts.silent_seconds < BEAT_SECONDS:  # whatever the scheduler says, or fails to
        is_leaving = facts.cancellation and not facts.has_queue
        return (
            Verdict(Phase.LEAVING, "cancelled") if is_leaving else Verdict(Phase.RUNNING, "running")
        )
    if entry and entry.is_stuck:
        return Verdict(Phase.STUCK, "failed")
    if entry and entry.state in ACTIVE:
        return Verdict(Phase.QUEUED if entry.state == "pending" else Phase.RUNNING, entry.state)
    if (doubt := _doubt(facts, answer, timers)) is None:
        return _over(facts, entry)
    if answer.is_elsewhere and facts.cancellation:  # the user has done all that can be done here
        return _over(facts, None)
    if answer.is_elsewhere and facts.end and not facts.end.continued:  # a copy, on a laptop
        return Verdict(Phase.UNSURE, facts.end.state, doubt)
    return Verdict(Phase.UNSURE, "unknown", doubt)


def judge_packed(facts: Facts, packer: Verdict, timers: Timers) -> Verdict:
    """For a run with no job of its own. `packer` is that of its sweep's liveliest."""
    if verdict := judge_alone(facts, timers):
        return verdict
    if facts.silent_seconds < (BEAT_SECONDS if packer.phase is Phase.OVER else timers.lease):
        return Verdict(Phase.RUNNING, "running")
    if packer.phase in (Phase.QUEUED, Phase.RUNNING):
        return Verdict(Phase.QUEUED, "pending")
    if packer.phase is not Phase.OVER:
        return packer
    if packer.state != "cancelled" and (last := facts.end or facts.vanished):
        return Verdict(Phase.OVER, last.state)
    return Verdict(Phase.OVER, "cancelled" if packer.state in SUCCEEDED else packer.state)


def reason_not_to_start(facts: Facts, tag: str | None, job_id: str | None) -> str | None:
    """For a job that has just been started. Whatever was queued by mistake, this stops it."""
    if not (submission := facts.submission):
        return None
    if facts.end and facts.end.state in SUCCEEDED:
        return "the run has completed" if facts.end.state == "completed" else "the run was pruned"
    is_replaced = tag != submission.tag if tag else job_id in submission.earlier_job_ids
    return "another job has the run" if is_replaced else None


def _is_conclusive(end: AttemptEnd, facts: Facts) -> bool:
    """A scheduler that ends a job itself may put it back in the queue, and tell the job nothing."""
    from_outside = end.cause in ("signal", "node_failure", "lost") or end.signal in _OUTSIDE_SIGNALS
    is_unheard = (
        end.cause == "cancelled" and facts.cancellation and not facts.cancellation.is_accepted
    )
    may_return = from_outside or is_unheard or end.exit_code in (137, 143)
    return not end.continued and not (facts.has_queue and may_return and not facts.is_packed)


def _doubt(facts: Facts, answer: Answer, timers: Timers) -> Doubt | None:
    entry = answer.entry
    if answer.error:
        return Doubt.NO_ANSWER
    if entry and entry.state == "unknown":
        return Doubt.STRANGE_STATE
    if not answer.job_id and not facts.lease and facts.submitted_seconds_ago < timers.late_job:
        return Doubt.UNCONFIRMED
    if entry and entry.state == "completed" and not facts.end and not facts.cancellation:
        return Doubt.LATE_RECORD
    if not entry and facts.silent_seconds < timers.lease:
        return Doubt.FRESH_LEASE
    return None


def _over(facts: Facts, entry: QueueEntry | None) -> Verdict:
    end = facts.end
    state: State = "unknown"
    if end and not end.continued:
        state = end.state
    elif facts.setup_failed:
        state = "failed"
    elif was_cancelled(facts):
        state = "cancelled"
    elif end:  # it was to go on, but no job is left to do so
        state = "cancelled" if entry and entry.state == "cancelled" else end.state
    elif entry and entry.state not in ("unknown", *ACTIVE):
        # Only the job's own record can say "completed": a script may exit 0 having done nothing.
        state = "unknown" if entry.state == "completed" else entry.state
    elif facts.vanished:
        state = facts.vanished.state
    elif facts.submission and facts.submission.is_unconfirmed:
        state = "failed"
    return Verdict(Phase.OVER, state)


def was_cancelled(facts: Facts) -> bool:
    """False for a job that had died before `cancel` came."""
    if not (cancellation := facts.cancellation):
        return False
    if cancellation.was_alive or not facts.vanished:
        return True
    return facts.vanished.ended_at > cancellation.cancelled_at - BEAT_SECONDS
