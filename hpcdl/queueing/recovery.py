"""What a job does about itself: `python -m hpcdl.queueing.recovery RUN [ATTEMPT ADDRESS PORT]`.

With RUN alone it queues a successor, where the scheduler cannot requeue. The rest is given when
an agent has lost its supervisor, and asks whether the first node went down with it.
"""

import sys
import time
from pathlib import Path

from hpcdl.base.errors import HpcdlError, reported_errors
from hpcdl.base.log import warn
from hpcdl.launch.channel import host_answers
from hpcdl.monitor.status import statuses
from hpcdl.queueing.resume import replace_job
from hpcdl.runs import leases
from hpcdl.runs.attempts import AttemptEnd, read_ends, record_end
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import read_job
from hpcdl.runs.submissions import is_cancelled, read_submission
from hpcdl.schedulers.registry import scheduler_named

SILENT_SECONDS = 30.0
_PROBES = 4


def may_retry(run: RunDir) -> bool:
    """After a node failure that is not yet recorded."""
    submission = read_submission(run)
    if not submission or not submission.job_id or is_cancelled(run):
        return False
    earlier = [old for old in read_ends(run) if old.attempt >= submission.counted_from]
    return sum(old.cause == "node_failure" for old in earlier) < read_job(run).request.retries


def after_node_failure(run: RunDir, end: AttemptEnd) -> None:
    """Record the end, retry elsewhere if allowed, and remove the job: Grid Engine would keep it."""
    submission = read_submission(run)
    if not submission or not submission.job_id:
        record_end(run, end)
        return
    end.continued = may_retry(run)
    if not record_end(run, end):
        return  # another witness is dealing with it
    if end.continued:
        try:
            replace_job(run, avoiding=end.host)
        except HpcdlError as error:
            warn(f"cannot retry without {end.host}: {error}")
    scheduler_named(submission.scheduler).cancel([submission.job_id], force=True)


def recover_if_node_is_down(run: RunDir) -> None:
    """For a job that lost its only node, and so has nobody left to notice."""
    lease, submission = leases.newest_lease(run), read_submission(run)
    if lease and submission and leases.silent_seconds(run, lease) > SILENT_SECONDS:
        down = scheduler_named(submission.scheduler).down_hosts()
        if lease.host.partition(".")[0] in down:
            _first_node_failed(run, lease)


def _first_node_failed(run: RunDir, lease: leases.Lease) -> None:
    end = AttemptEnd(state="failed", cause="node_failure", attempt=lease.attempt, host=lease.host)
    after_node_failure(run, end)


def main(folder: str, attempt: str = "", address: str = "", port: str = "") -> None:
    run = RunDir(Path(folder))
    if not attempt:
        [status] = statuses([run])
        if "cancelled" not in (status.state, status.entry and status.entry.state):  # as by qdel
            replace_job(run)
        return
    for _ in range(_PROBES):  # a node on its way down may still answer
        time.sleep(1)
        lease = leases.newest_lease(run)
        if lease and lease.attempt == int(attempt) and not host_answers(address, int(port)):
            _first_node_failed(run, lease)
            return


if __name__ == "__main__":
    with reported_errors():
        main(*sys.argv[1:])
