"""One attempt at a run: a record and a slice of the allocation in, how it ended out.

It owns nothing of the process. Its console and its signals are handed in, so that several
attempts can run side by side.
"""

from collections.abc import Sequence

from hpcdl.base.timers import timers
from hpcdl.launch.allocation import Slice
from hpcdl.launch.clock import Clock
from hpcdl.launch.console import Console
from hpcdl.launch.context import Context
from hpcdl.launch.signals import SignalInbox
from hpcdl.launch.supervisor.loop import Supervisor
from hpcdl.runs import leases, submissions
from hpcdl.runs.attempts import AttemptEnd
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import Job
from hpcdl.runs.snapshots import newest_iteration


def begin_attempt(run: RunDir, part: Slice) -> leases.Lease:
    """Take the run directory. Raises InputError if another job is writing there."""
    hosts = tuple(dict.fromkeys(host.name for host in part.hosts))
    return leases.take_lease(run, deadline=part.deadline, hosts=hosts, ranks=part.size)


def run_attempt(
    run: RunDir,
    job: Job,
    part: Slice,
    lease: leases.Lease,
    *,
    signals: SignalInbox,
    console: Console | None,
    recovery: Sequence[str] = (),
) -> AttemptEnd:
    """The caller records the end. `recovery` is run on another node if this one goes down."""

    clock = Clock(part.deadline, part.job_limit, longest_poll=timers().walltime_poll)
    recorded = lease.deadline

    def record_deadline() -> None:
        nonlocal recorded
        if (deadline := clock.deadline) != recorded:
            leases.move_deadline(run, lease, recorded := deadline)

    def is_called_off() -> bool:
        record_deadline()
        return not leases.renew(run, lease) or submissions.is_cancelled(run)

    with clock.running():
        record_deadline()
        context = Context(
            run=run, job=job, slice=part, attempt=lease.attempt, timers=timers(), clock=clock
        )
        end = Supervisor(context, console).supervise(signals, is_called_off, recovery)
    if end.state != "completed" and submissions.is_cancelled(run):
        end = AttemptEnd(
            state="cancelled", cause="cancelled", attempt=end.attempt, resumable=end.resumable
        )
    if job.training:
        end.iterations = newest_iteration(run)
    return end
