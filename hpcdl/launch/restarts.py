"""`--restarts`: attempts, one after another, in the same slice of an allocation."""

import time
from collections.abc import Sequence
from dataclasses import replace

from hpcdl.launch.allocation import Slice
from hpcdl.launch.attempt import begin_attempt, run_attempt
from hpcdl.launch.console import Console
from hpcdl.launch.policy import History, Limits, reason_not_to_restart
from hpcdl.launch.signals import SignalInbox
from hpcdl.runs import leases
from hpcdl.runs.attempts import AttemptEnd, record_end
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import Job
from hpcdl.runs.snapshots import newest_iteration
from hpcdl.runs.warnings import NAN, read_warnings

LEAST_SECONDS = 5.0  # of walltime, for a restart to be of use


def run_with_restarts(
    run: RunDir,
    job: Job,
    part: Slice,
    lease: leases.Lease,
    *,
    signals: SignalInbox,
    console: Console | None,
    recovery: Sequence[str] = (),
) -> AttemptEnd:
    """As `run_attempt`. The caller records the last end, which may be a later attempt's."""

    def will_restart(end: AttemptEnd) -> bool:
        if job.training:
            end.iterations = newest_iteration(run)
        newest = leases.newest_lease(run)
        is_late = bool(newest and newest.deadline and newest.deadline < time.time() + LEAST_SECONDS)
        history = replace(History.of(run), has_nan=NAN in read_warnings(run), is_late=is_late)
        reason = reason_not_to_restart(end, history, Limits.of(job))
        if reason:
            end.detail = ". ".join(filter(None, [end.detail.rstrip("."), f"No restart: {reason}"]))
        return reason is None

    while True:
        end = run_attempt(
            run,
            job,
            part,
            lease,
            signals=signals,
            console=console,
            recovery=recovery,
            will_restart=will_restart,
        )
        if not end.restarted:
            return end
        record_end(run, replace(end, continued=True))
        lease = begin_attempt(run, part)
