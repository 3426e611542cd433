"""Calling runs off. The scheduler is tried whatever else is broken or unknown."""

import os
import signal
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from hpcdl.base.errors import HpcdlError
from hpcdl.monitor.lifecycle import Doubt, Phase
from hpcdl.monitor.status import Status, recorded_status, statuses
from hpcdl.runs import catalog
from hpcdl.runs.directory import RunDir
from hpcdl.runs.packs import packers_in
from hpcdl.runs.submissions import Cancellation, mark_cancelled
from hpcdl.schedulers.commands import SchedulerError, persistently, within
from hpcdl.schedulers.registry import scheduler_named

ASKING_SECONDS = 15.0  # a hung query must not hold up the cancellation


def cancel(runs: Sequence[RunDir]) -> list[Status]:
    """Returns the runs that had something to cancel. Raises unless all are gone or going."""
    found = [status for status in _best_known(runs) if not _has_ended_by_itself(status)]
    alive = [status for status in found if status.may_be_alive]
    # First, so that the job does not requeue itself.
    waiting_first = sorted(alive, key=lambda status: status.phase is Phase.RUNNING)  # free no slot
    unmarked = [
        status for status in waiting_first if not _mark(status, is_accepted=status.facts.is_packed)
    ]
    by_scheduler = defaultdict(list)
    for status in (status for status in found if not status.facts.is_packed):
        by_scheduler[status.scheduler].append(status)
    problems = []
    for name, own in by_scheduler.items():
        try:
            _cancel_jobs(name, own)
        except SchedulerError as error:
            if any(status.may_be_alive for status in own):
                problems.append(str(error).rstrip(".") + ".")
    for status in unmarked:
        if status.facts.is_packed:  # its lease's holder has other runs too
            problems.append(f"cannot write in {status.run.path}.")
        elif not status.is_queued:
            problems += _kill_unmarked(status)
    _cancel_idle_packers({status.run.path.parent for status in alive if status.facts.is_packed})
    if problems:
        marked = "" if unmarked else " It is marked as cancelled, and will end as soon as it runs."
        raise HpcdlError(
            f"{' '.join(problems)} The job may still be in the queue.{marked} Try again."
        )
    return alive


def _cancel_idle_packers(sweeps: set[Path]) -> None:
    """A packed run needs only its mark. The jobs go once none of the sweep's runs is left."""
    for sweep in sweeps:
        members = map(recorded_status, catalog.runs_in(sweep))
        if not any(one.facts.is_packed and one.phase is Phase.UNSURE for one in members):
            cancel(packers_in(sweep))


def _best_known(runs: Sequence[RunDir]) -> list[Status]:
    """Without an answer, a job that had died already would be taken for one that we cancel."""
    give_up = time.monotonic() + ASKING_SECONDS
    with within(ASKING_SECONDS):
        found = statuses(runs)
        for pause in (0.1, 0.2, 0.4, 0.8):
            if time.monotonic() > give_up or all(s.doubt is not Doubt.NO_ANSWER for s in found):
                break
            time.sleep(pause)
            found = statuses(runs)
    return found


def _has_ended_by_itself(status: Status) -> bool:
    """Its id may be another job's by now. Any other is cancelled even if it is not listed."""
    return status.is_recorded and bool(status.end or status.facts.setup_failed)


def _mark(status: Status, *, is_accepted: bool) -> bool:
    earlier = status.facts.cancellation
    was_alive = status.phase is not Phase.UNSURE or bool(earlier and earlier.was_alive)
    mark = Cancellation(was_alive=was_alive, is_accepted=is_accepted)
    return mark_cancelled(status.run, mark, synced=not status.facts.is_packed)  # there are many


def _cancel_jobs(name: str, found: list[Status]) -> None:
    scheduler, unfound = scheduler_named(name), []
    job_ids = {status.run: list(status.job_ids) for status in found if status.job_ids}
    for status in (status for status in found if status.may_be_alive):
        latest = recorded_status(status.run)  # a successor may have been queued as we looked
        if latest.facts.submission != status.facts.submission or status.doubt is Doubt.NO_ANSWER:
            if latest.job_id:
                job_ids.setdefault(status.run, []).extend(latest.job_ids)
            elif latest.facts.submission and latest.facts.submission.tag:
                unfound.append(status.run)
    if listed := list(dict.fromkeys(one for own in job_ids.values() for one in own)):
        persistently(partial(scheduler.cancel, listed))
    if unfound:
        job_ids |= persistently(partial(_cancel_by_tag, name, unfound))
    for status in found:
        # With no id yet, status must go on looking for the job.
        if status.may_be_alive and (status.run in job_ids or not scheduler.has_queue):
            _mark(status, is_accepted=True)


def _cancel_by_tag(name: str, runs: list[RunDir]) -> dict[RunDir, list[str]]:
    found = statuses(runs)
    for status in (status for status in found if status.doubt is Doubt.NO_ANSWER):
        raise SchedulerError(status.query_error)
    if job_ids := {status.run: status.job_id for status in found if status.job_id}:
        scheduler_named(name).cancel(list(job_ids.values()))
    return {run: [job_id] for run, job_id in job_ids.items()}


def _kill_unmarked(status: Status) -> list[str]:
    """With no scheduler, the mark is the only gentle way to reach a job."""
    if status.lease and status.facts.silent_seconds == 0:  # it is alive, on this machine
        with suppress(OSError):
            os.kill(status.lease.pid, signal.SIGKILL)
            return []
    return [f"cannot write in {status.run.path}."]


def cancel_homeless(scheduler: str, job_id: str) -> bool:
    """For a job whose run directory has been deleted. False if it is no longer in the queue."""
    own = scheduler_named(scheduler)
    names = [job_id, own.task_id(job_id, 1)]
    entries = persistently(partial(own.query, names))
    mine = (entry for name, entry in entries.items() if own.array_id(name) == own.array_id(job_id))
    if not any(
        entry.is_stuck or entry.state in ("pending", "running", "unknown") for entry in mine
    ):
        return False
    persistently(partial(own.cancel, [job_id]))
    return True
