"""Waiting for runs, following their logs, and cancelling them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.monitor.status import ACTIVE, Status, statuses
from hpcdl.runs import submissions
from hpcdl.runs.attempts import read_end
from hpcdl.runs.directory import RunDir
from hpcdl.runs.leases import attempts_started
from hpcdl.schedulers.registry import scheduler_named

MAX_POLL_SECONDS = 60.0
CONFIRM_SECONDS = 10.0  # for a job's own record to cross the file system once it has left the queue
GIVE_UP_SECONDS = 600.0  # on a scheduler that does not answer
_GLANCE_SECONDS = 0.2


def watch(runs: Sequence[RunDir]) -> Iterator[list[Status]]:
    """The statuses, several times a second until all are over. The scheduler is asked seldom."""
    from hpcdl.queueing.recovery import recover_if_node_is_down

    least = interval = float(runs[0].record().get("site", {}).get("poll_seconds", 2))
    doubted_since: dict[RunDir, float] = {}
    while True:
        marks, found, now = [_mark(run) for run in runs], statuses(runs), time.monotonic()
        asked_at, is_over = now, True
        for status in found:
            if status.state in ACTIVE:
                doubted_since.pop(status.run, None)
                is_over = False
                if status.state == "running" and status.job_id and not status.end:
                    recover_if_node_is_down(status.run)
            elif not status.is_recorded:
                patience = GIVE_UP_SECONDS if status.query_error else CONFIRM_SECONDS
                patience = 1 if status.scheduler == "local" else patience
                is_over &= now - doubted_since.setdefault(status.run, now) > patience
        yield found
        if is_over:
            return
        pause = min(interval, max(least, CONFIRM_SECONDS)) if doubted_since else interval
        while time.monotonic() < asked_at + pause:
            time.sleep(min(least, _GLANCE_SECONDS * max(1, len(runs) / 20)))
            yield found
            if (latest := [_mark(run) for run in runs]) != marks:
                if all(is_final for _, is_final in latest):
                    break  # which needs no query
                pause = interval = least
        interval = min(interval * 1.5, max(least, MAX_POLL_SECONDS if least >= 1 else 1))


def wait(
    runs: Sequence[RunDir],
    *,
    timeout_seconds: float | None = None,
    on_change: Callable[[Status], None] = lambda status: None,
) -> list[Status]:
    seen: dict[RunDir, str] = {}
    started, found = time.monotonic(), []
    for found in watch(runs):
        for status in found:
            if seen.get(status.run) != status.state and (
                status.is_recorded or status.state in ACTIVE
            ):
                seen[status.run] = status.state
                on_change(status)
        is_late = timeout_seconds is not None and time.monotonic() - started > timeout_seconds
        if is_late and any(not status.is_recorded for status in found):
            raise HpcdlError(f"still not over after {timeout_seconds:g} s. The job goes on.")
    return found


def read_log(run: RunDir, *, rank: int | None, follow: bool) -> Iterator[bytes]:
    path = run.job_log if rank is None else run.rank_log(rank)
    resources = run.record().get("resources", {})
    ranks = resources.get("nodes", 1) * resources.get("ranks_per_node", 1)
    if rank is not None and not path.exists() and not 0 <= rank < ranks:
        raise InputError(f"--rank {rank}: this run has ranks 0 to {ranks - 1}.")
    position = 0
    for _ in watch([run]) if follow else [None]:
        if path.exists():
            with path.open("rb") as file:  # opened anew, so that NFS shows what was added
                file.seek(position)
                while chunk := file.read(1 << 20):
                    position += len(chunk)
                    yield chunk


def cancel(runs: Sequence[RunDir]) -> list[Status]:
    """Returns the runs that there was something to cancel for."""
    found = [status for status in statuses(runs) if _may_hold_a_job(status)]
    job_ids = defaultdict(list)
    for status in found:
        submissions.mark_cancelled(status.run)  # first, so that the job does not requeue itself
        if status.job_id:
            job_ids[status.scheduler].append(status.job_id)
    for name, own in job_ids.items():
        try:
            scheduler_named(name).cancel(own)
        except HpcdlError as error:
            raise HpcdlError(
                f"{error} The run is marked as cancelled, so its job will end as soon as it runs."
            ) from None
    return found


def _may_hold_a_job(status: Status) -> bool:
    is_stuck = status.entry is not None and status.entry.native_state.startswith("E")
    return not status.is_recorded and bool(status.state in ACTIVE or status.query_error or is_stuck)


def _mark(run: RunDir) -> tuple[int, bool]:
    """Cheap signs of a change: the latest attempt, and whether that ended the run."""
    attempt = attempts_started(run)
    end = read_end(run, attempt)
    is_final = bool(end and not end.continued) or submissions.is_cancelled(run)
    return attempt, is_final or run.setup_failure_file.exists()
