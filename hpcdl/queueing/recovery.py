"""What a job does about itself: `python -m hpcdl.queueing.recovery RUN [ATTEMPT ADDRESS PORT]`.

With RUN alone it queues a successor, where the scheduler cannot requeue. The rest is given when
an agent has lost its supervisor, and asks whether the first node went down with it.
"""

import sys
import time
from pathlib import Path

from hpcdl.base.errors import EXIT_CONTINUE, HpcdlError, reported_errors
from hpcdl.base.log import warn
from hpcdl.base.timers import timers
from hpcdl.launch.channel import host_answers
from hpcdl.launch.policy import History, Limits, Next, decide
from hpcdl.monitor.status import statuses
from hpcdl.queueing.resume import replace_job
from hpcdl.queueing.spares import has_successor
from hpcdl.runs import leases
from hpcdl.runs.attempts import AttemptEnd, record_end
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import read_job
from hpcdl.runs.submissions import read_submission
from hpcdl.schedulers.registry import scheduler_named

_PROBES = 4


def after_node_failure(run: RunDir, step: Next, end: AttemptEnd) -> None:
    """Record the end, retry elsewhere if allowed, and remove the job: some schedulers keep it."""
    submission = read_submission(run)
    if not record_end(run, end) or not submission or not submission.job_id:
        return  # another witness is dealing with it, or there is no job
    if step is Next.RETRY_ELSEWHERE and not has_successor(run):
        try:
            replace_job(run, avoiding=end.host)
        except HpcdlError as error:
            warn(f"cannot retry without {end.host}: {error}")
    scheduler_named(submission.scheduler).cancel([submission.job_id], force=True)


def recover_if_node_is_down(run: RunDir) -> None:
    """For a job that lost its only node, and so has nobody left to notice."""
    lease, submission = leases.newest_lease(run), read_submission(run)
    if lease and submission and leases.silent_seconds(run, lease) > timers().dead_node:
        down = scheduler_named(submission.scheduler).down_hosts()
        if lease.host.partition(".")[0] in down:
            _first_node_failed(run, lease)


def _first_node_failed(run: RunDir, lease: leases.Lease) -> None:
    end = AttemptEnd(state="failed", cause="node_failure", attempt=lease.attempt, host=lease.host)
    after_node_failure(run, *decide(end, History.of(run), Limits.of(read_job(run))))


def recover(folder: str, attempt: str = "", address: str = "", port: str = "") -> None:
    run = RunDir(Path(folder))
    if not attempt:
        if has_successor(run):
            sys.exit(EXIT_CONTINUE)
        [status] = statuses([run])
        if "cancelled" not in (status.state, status.entry and status.entry.state):  # by hand
            replace_job(run)
        return
    for _ in range(_PROBES):  # a node on its way down may still answer
        time.sleep(1)
        lease = leases.newest_lease(run)
        if lease and lease.attempt == int(attempt) and not host_answers(address, int(port)):
            _first_node_failed(run, lease)
            return


def main() -> None:
    with reported_errors():
        recover(*sys.argv[1:])


if __name__ == "__main__":
    main()
