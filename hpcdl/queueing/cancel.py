"""Calling runs off."""

from collections import defaultdict
from collections.abc import Sequence

from hpcdl.base.errors import HpcdlError
from hpcdl.monitor.status import ACTIVE, Status, statuses
from hpcdl.runs import submissions
from hpcdl.runs.directory import RunDir
from hpcdl.schedulers.registry import scheduler_named


def cancel(runs: Sequence[RunDir]) -> list[Status]:
    """Returns the runs that there was something to cancel for."""
    found = [status for status in statuses(runs) if _may_hold_a_job(status)]
    job_ids = defaultdict(list)
    for status in found:
        submissions.mark_cancelled(status.run)  # first, so that the job does not requeue itself
        if status.job_id:
            job_ids[status.scheduler].extend(status.job_ids)
    for name, own in job_ids.items():
        try:
            scheduler_named(name).cancel(own)
        except HpcdlError as error:
            raise HpcdlError(
                f"{error} The run is marked as cancelled, so its job will end as soon as it runs."
            ) from None
    return found


def _may_hold_a_job(status: Status) -> bool:
    is_stuck = status.entry is not None and status.entry.is_stuck
    return not status.is_recorded and bool(status.state in ACTIVE or status.query_error or is_stuck)
