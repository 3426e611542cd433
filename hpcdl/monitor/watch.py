"""Waiting for runs, and following their logs."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.base.timers import timers
from hpcdl.monitor.status import ACTIVE, Status, statuses
from hpcdl.runs import submissions
from hpcdl.runs.attempts import read_end
from hpcdl.runs.directory import RunDir
from hpcdl.runs.leases import attempts_started
from hpcdl.runs.summary import read_summary

MAX_POLL_SECONDS = 60.0
_GLANCE_SECONDS = 0.2


def watch(
    runs: Sequence[RunDir], on_running: Callable[[RunDir], None] = lambda run: None
) -> Iterator[list[Status]]:
    """The statuses, several times a second until all are over. The scheduler is asked seldom.

    `on_running` is called, as seldom, for each run that it says is running.
    """
    limits = timers()
    least = interval = read_summary(runs[0]).site.poll_seconds
    doubted_since: dict[RunDir, float] = {}
    while True:
        marks, found, now = [_mark(run) for run in runs], statuses(runs), time.monotonic()
        asked_at, is_over = now, True
        for status in found:
            if status.state in ACTIVE:
                doubted_since.pop(status.run, None)
                is_over = False
                if status.state == "running" and status.job_id and not status.end:
                    on_running(status.run)
            elif not status.is_recorded:
                patience = limits.scheduler_outage if status.query_error else limits.late_record
                patience = patience if status.is_queued else 1
                is_over &= now - doubted_since.setdefault(status.run, now) > patience
        yield found
        if is_over:
            return
        pause = min(interval, max(least, limits.late_record)) if doubted_since else interval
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
    on_running: Callable[[RunDir], None] = lambda run: None,
) -> list[Status]:
    seen: dict[RunDir, str] = {}
    started, found = time.monotonic(), []
    for found in watch(runs, on_running):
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
    resources = read_summary(run).resources
    ranks = (resources.nodes or 1) * resources.ranks_per_node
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


def unmet_dependency(run: RunDir, after: Sequence[str]) -> str | None:
    """Waits for those runs. Some schedulers release a held job however the one before it ended."""
    if not (others := [RunDir(Path(path)) for path in after]):
        return None
    for found in watch(others):
        is_doomed = any(s.is_recorded and s.state not in ("completed", *ACTIVE) for s in found)
        if is_doomed or submissions.is_cancelled(run):
            break
    unmet = [status for status in statuses(others) if status.state != "completed"]
    return ", ".join(f"{status.run.path} is {status.state}" for status in unmet) or None


def _mark(run: RunDir) -> tuple[int, bool]:
    """Cheap signs of a change: the latest attempt, and whether that ended the run."""
    attempt = attempts_started(run)
    end = read_end(run, attempt)
    is_final = bool(end and not end.continued) or submissions.is_cancelled(run)
    return attempt, is_final or run.setup_failure_file.exists()
