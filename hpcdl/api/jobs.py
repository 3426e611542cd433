"""Queueing runs, and following them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hpcdl.base.errors import InputError
from hpcdl.base.log import note
from hpcdl.monitor.lifecycle import Phase
from hpcdl.monitor.status import Status, recorded_status, statuses
from hpcdl.runs import catalog
from hpcdl.runs.directory import RunDir

if TYPE_CHECKING:  # `status` is run often, and must load none of the rest
    from hpcdl.monitor.explanations import Explanation
    from hpcdl.runs.request import Request

RunName = Status | RunDir | str | os.PathLike[str]


class JobHandle(Status):
    """A run's status when it was last asked for, with the ways to act on the run."""

    def status(self) -> "JobHandle":
        return status(self)

    def wait(self, *, timeout_seconds: float | None = None) -> "JobHandle":
        return wait(self, timeout_seconds=timeout_seconds)

    def logs(self, *, rank: int | None = None) -> str:
        return logs(self, rank=rank)

    def why(self) -> "Explanation":
        return why(self)

    def cancel(self) -> "JobHandle":
        return cancel(self)

    def resume(self, **changes: Any) -> "JobHandle":
        return resume(self, **changes)


def submit(request: "Request") -> JobHandle:
    """Queue one run. Raises InputError, with nothing queued, if it could not work."""
    if request.is_sweep:
        raise ValueError("a sweep has several runs: call submit_sweep")
    return submit_sweep(request)[0]


def submit_sweep(request: "Request") -> Sequence[JobHandle]:
    from hpcdl.queueing import submit

    return [_just_queued(run) for run in submit.submit(request)[1]]


def resume(run: RunName, **changes: Any) -> JobHandle:
    """Queue a stopped or failed run again. `changes` are fields of its request."""
    from hpcdl.queueing import resume

    resume.resume(found := _find(run), changes)
    return _just_queued(found)


def resume_sweep(sweep: RunName, **changes: Any) -> list[JobHandle]:
    """Queue a sweep's unfinished runs again, and return those. It takes a single run too."""
    from hpcdl.queueing import resume_sweep

    if len(runs := _find_all([sweep])) == 1:
        return [resume(runs[0], **changes)]
    return [_just_queued(run) for run in resume_sweep.resume_sweep(runs, changes)]


def status(run: RunName) -> JobHandle:
    return status_all([_find(run)])[0]


def status_all(runs: Iterable[RunName] | None = None) -> list[JobHandle]:
    """Of these runs and sweeps, or of all that are known, from one query of each scheduler."""
    return _handles(statuses(catalog.known_runs() if runs is None else _find_all(runs)))


def wait(run: RunName, *, timeout_seconds: float | None = None) -> JobHandle:
    """Returns however the run ended: look at `state`. Raises HpcdlError on the timeout."""
    return wait_all([_find(run)], timeout_seconds=timeout_seconds)[0]


def wait_all(
    runs: Iterable[RunName], *, timeout_seconds: float | None = None, announce: bool = False
) -> list[JobHandle]:
    """With `announce`, each change of state is logged."""
    from hpcdl.monitor import watch
    from hpcdl.queueing.recovery import recover_if_node_is_down

    def on_change(changed: Status) -> None:
        if announce:
            note(f"{changed.name}: {changed.state}")

    found = watch.wait(
        _find_all(runs),
        timeout_seconds=timeout_seconds,
        on_change=on_change,
        on_running=recover_if_node_is_down,
    )
    return _handles(found)


def logs(run: RunName, *, rank: int | None = None) -> str:
    """The log so far: every rank's lines, prefixed, or one rank's alone."""
    return b"".join(stream_logs(run, rank=rank)).decode(errors="replace")


def stream_logs(run: RunName, *, rank: int | None = None, follow: bool = False) -> Iterator[bytes]:
    """The same in pieces. With `follow`, they go on until the run ends."""
    from hpcdl.monitor.watch import read_log

    return read_log(_find(run), rank=rank, follow=follow)


def why(run: RunName) -> "Explanation":
    from hpcdl.monitor.sweeps import explain_sweep
    from hpcdl.monitor.why import explain

    found = status_all([run])
    return explain_sweep(found, explain) if len(found) > 1 else explain(found[0])


def cancel(run: RunName) -> JobHandle:
    cancel_all([_find(run)])
    return status(run)


def cancel_all(runs: Iterable[RunName]) -> list[JobHandle]:
    """Returns the runs that there was something to cancel for, as they were."""
    from hpcdl.queueing import cancel

    found, homeless = [], []
    for run in [runs] if isinstance(runs, str) else runs:
        try:
            found += _find_all([run])
        except InputError:
            if not (isinstance(run, str) and (job := catalog.homeless_job(run))):
                raise
            homeless.append(job)
    cancelled = cancel.cancel(list(dict.fromkeys(found)))
    for scheduler, job_id, folder in homeless:
        if cancel.cancel_homeless(scheduler, job_id):
            cancelled.append(Status(run=folder, job_id=job_id, scheduler=scheduler))
    return _handles(cancelled)


def _just_queued(run: RunDir) -> JobHandle:
    """Without asking the scheduler, which has only just answered."""
    [handle] = _handles([recorded_status(run)])
    if handle.phase is Phase.UNSURE:
        handle.phase, handle.state = Phase.QUEUED, "pending"
    return handle


def _handles(found: Iterable[Status]) -> list[JobHandle]:
    return [JobHandle(**vars(one)) for one in found]


def _find(run: RunName) -> RunDir:
    if isinstance(run, Status | RunDir):
        return run.run if isinstance(run, Status) else run
    return catalog.find_run(os.fspath(run))


def _find_all(runs: Iterable[RunName]) -> list[RunDir]:
    found: list[RunDir] = []
    for run in [runs] if isinstance(runs, str) else runs:
        if isinstance(run, Status | RunDir):
            found.append(_find(run))
        else:
            found += catalog.find_runs(os.fspath(run))
    return list(dict.fromkeys(found))
