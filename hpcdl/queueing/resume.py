"""Giving a run a new job: for `resume`, and when its present job cannot go on."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hpcdl.base.errors import InputError, suggest
from hpcdl.base.log import note
from hpcdl.monitor.status import statuses
from hpcdl.queueing import checks, preflight
from hpcdl.queueing.resources import resolve_resources
from hpcdl.queueing.script import render_script
from hpcdl.queueing.submit import announce, check_can_queue, queue, require_idle, verify, waited_for
from hpcdl.runs.catalog import known_runs
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import Job, read_job
from hpcdl.runs.request import Request
from hpcdl.runs.submissions import read_submission
from hpcdl.runs.summary import summary_or_blank
from hpcdl.schedulers.registry import scheduler_named

# The rest of a request is settled in the frozen plan, the staged code or the site.
_SETTLED = {
    *("command", "solver", "overrides", "weights", "snapshot", "global_batch", "parallel", "keep"),
    *("stage_data", "engine", "ranks", "name", "run_dir", "scheduler", "site", "stage", "sweep"),
    "after",
}


def resume(run: RunDir, changes: Mapping[str, Any]) -> None:
    """`changes` are fields of the request. The frozen plan, and so the global batch, stay."""
    changeable = set(Request.__struct_fields__) - _SETTLED
    for name in changes.keys() - changeable:
        raise InputError(f"resume cannot change {name!r}. {suggest(name, changeable)}")
    if statuses([run])[0].state == "completed":
        raise InputError(f"{run.path} has completed: there is nothing to resume.")
    require_idle(run)
    job = _with_living_python(read_job(run))
    if changes.get("gpus"):
        changes = {"cpu": False, "gpu": None, "ranks_per_node": None, **changes}
    elif changes.get("cpu"):
        changes = {"gpus": None, "gpu": None, "gpu_type": None, **changes}
    request = checks.checked(replace(job.request, **changes))
    job = replace(job, request=request, resources=resolve_resources(request, job.site))
    _require_folder(job)
    if not job.is_builtin:
        checks.check_command(replace(request, command=job.command), Path(job.cwd))
    check_can_queue(job)
    if changes:
        preflight.check_trainer([job])
    announce(job)
    script = _script(job, run)
    verify(job, script)
    queue(run, {run: job}, script)


def replace_job(run: RunDir, *, avoiding: str | None = None) -> None:
    """Queue a successor to the run's present job, and make the runs that follow wait for it."""
    job, old = read_job(run), read_submission(run)
    _require_folder(job)
    if avoiding and scheduler_named(job.site.scheduler).can_exclude_hosts:
        job = replace(job, request=replace(job.request, exclude=[*job.request.exclude, avoiding]))
    script = _script(job, run)
    verify(job, script)
    queue(run, {run: job}, script, counted_from=old.counted_from if old else None)
    followers = [
        other for other in known_runs() if str(run.path) in summary_or_blank(other).request.after
    ]
    for status in statuses(followers):
        if status.state == "pending" and status.job_id:
            replace_job(status.run, avoiding=avoiding)  # the scheduler may not have noticed yet
            scheduler_named(status.scheduler).cancel(status.job_ids)


def _with_living_python(job: Job) -> Job:
    """An upgrade may have replaced the environment that the run was submitted from."""
    if Path(job.python).exists():
        return job
    note(f"{job.python} is gone, so the run goes on with {sys.executable}.")
    command = [sys.executable if word == job.python else word for word in job.command]
    return replace(job, python=sys.executable, command=command)


def _require_folder(job: Job) -> None:
    if not Path(job.cwd).is_dir():
        raise InputError(f"the run's working folder {job.cwd} is gone. Put it back to resume.")


def _script(job: Job, run: RunDir) -> str:
    return render_script(job, run, after_job_ids=waited_for(job))
