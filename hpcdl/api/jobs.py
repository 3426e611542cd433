"""`submit`, `status`, `wait` and `cancel` for Python programs."""

import os
from collections.abc import Sequence

from hpcdl.monitor import watch as control
from hpcdl.monitor.status import Status, statuses
from hpcdl.queueing import submit as submitting
from hpcdl.runs.catalog import find_run
from hpcdl.runs.directory import RunDir
from hpcdl.runs.request import Request

RunName = Status | str | os.PathLike[str]


def submit(request: Request) -> Status:
    """Queue one run. Raises InputError, with nothing queued, if it could not work."""
    if request.sweep:
        raise ValueError("a sweep has several runs: call submit_sweep")
    return submit_sweep(request)[0]


def submit_sweep(request: Request) -> Sequence[Status]:
    return statuses(submitting.submit(request)[1])


def status(run: RunName) -> Status:
    return statuses([_find(run)])[0]


def wait(run: RunName, *, timeout_seconds: float | None = None) -> Status:
    """Returns however the run ended: look at `state`. Raises HpcdlError on the timeout."""
    return control.wait([_find(run)], timeout_seconds=timeout_seconds)[0]


def cancel(run: RunName) -> Status:
    control.cancel([_find(run)])
    return status(run)


def _find(run: RunName) -> RunDir:
    return run.run if isinstance(run, Status) else find_run(os.fspath(run))
