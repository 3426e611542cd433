"""Putting jobs in the queue: every check first, and nothing left behind by a refusal."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.base.files import write_text
from hpcdl.base.log import note, warn
from hpcdl.base.quoting import quote
from hpcdl.monitor.status import ACTIVE, statuses
from hpcdl.queueing import checks, preflight, spares
from hpcdl.queueing.by_hand import unwritten_lines
from hpcdl.queueing.prepare import Prepared, prepare
from hpcdl.queueing.script import render_script
from hpcdl.runs import catalog, leases, submissions
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import Job, write_job
from hpcdl.runs.request import Request
from hpcdl.schedulers.registry import scheduler_named
from hpcdl.schedulers.site_choice import require_scheduler

STOPPING_SECONDS = 20.0


def dry_run(request: Request) -> str:
    prepared = prepare(request)
    folder = catalog.run_dir_for(request.run_dir, prepared.name, reserve=False)
    jobs = prepared.placed(folder)
    first = next(iter(jobs.values()))
    scheduler_named(first.site.scheduler).check_path(folder.path)
    announce(first, len(jobs))
    if problem := checks.local_shortfall(first) or preflight.trainer_shortfall(first):
        warn(problem)
    preflight.note_skipped_checks(first)
    if scheduler_named(first.site.scheduler).has_queue:
        note(f"To submit this script by hand, first run: mkdir -p {quote(folder.logs)}")
    return _script(folder, jobs, prepared.name, unwritten=list(unwritten_lines(jobs)))


def submit(request: Request) -> tuple[RunDir, list[RunDir]]:
    """Returns the run's folder and its runs: the same one, unless it is a sweep."""
    prepared = prepare(request)
    first = prepared.jobs[0]
    check_can_queue(first)
    preflight.check_trainer(prepared.jobs)
    announce(first, len(prepared.jobs))
    with _claimed_folder(request, prepared) as folder:
        jobs = prepared.placed(folder)
        script = _script(folder, jobs, prepared.name)
        verify(first, script)
        if prepared.stage:
            prepared.stage.copy(folder, first.command)
        queue(folder, jobs, script)
    return folder, list(jobs)


def check_can_queue(job: Job) -> None:
    require_scheduler(job.site)
    if problem := checks.local_shortfall(job) or preflight.trainer_shortfall(job):
        raise InputError(problem)
    checks.check_gpu_for_each_rank(job)
    checks.check_modules(job.request.modules)


def verify(job: Job, script: str) -> None:
    if job.site.verify:
        scheduler_named(job.site.scheduler).verify(script, _billed(job).site)


def queue(
    folder: RunDir, jobs: dict[RunDir, Job], script: str, *, counted_from: int | None = None
) -> None:
    """Write the runs and submit `script`. If the scheduler refuses, they are as they were."""
    first = next(iter(jobs.values()))
    scheduler, records = scheduler_named(first.site.scheduler), {}
    other_waits = spares.other_waits(first, waited_for)
    with _restored_on_failure(folder):
        submissions.clear_for_new_start(folder)
        for run, job in jobs.items():
            submissions.clear_for_new_start(run)
            write_job(run, job)
            # Before the job id is known: the job may start before the submit command returns.
            records[run] = submissions.begin_submission(run, scheduler.name, counted_from)
            if run != folder:
                write_text(run.script, render_script(job, run))
        if folder not in jobs:
            catalog.write_sweep(folder, list(jobs))
        write_text(folder.script, script)
        job_id = scheduler.submit(folder.script, _billed(first).site)
    for index, (run, record) in enumerate(records.items(), 1):
        record.job_id = job_id if run == folder else scheduler.task_id(job_id, index)
        submissions.write_submission(run, record)
    catalog.remember(folder)
    spares.queue_spares(folder, jobs, job_id, other_waits)


def waited_for(job: Job) -> list[str]:
    """The job ids of the --after runs that have yet to complete."""
    job_ids, scheduler = [], scheduler_named(job.site.scheduler)
    for status in statuses([RunDir(Path(path)) for path in job.request.after]):
        if status.state == "completed":
            continue
        if status.query_error:
            raise HpcdlError(
                f"--after {status.run.path}: cannot ask about it: {status.query_error}"
            )
        if status.state not in ACTIVE:
            raise InputError(
                f"--after {status.run.path}: that run is {status.state}, so this one could never "
                "start. Resume it first."
            )
        if scheduler.has_queue:
            if status.scheduler != job.site.scheduler or not status.job_id:
                raise InputError(
                    f"--after {status.run.path}: {job.site.scheduler} cannot wait for a run that "
                    "is not its own job. Run `hpcdl wait` on it first."
                )
            job_ids.append(scheduler.dependency_id(status.job_id))
    return list(dict.fromkeys(job_ids))


def require_idle(run: RunDir) -> None:
    """Refuse a run directory that another job is waiting to write, or writing."""
    if not run.exists():
        return
    [status] = statuses([run])
    if status.state in ACTIVE and status.job_id:
        raise InputError(
            f"{run.path} is in use: job {status.job_id} is {status.state}. "
            "Wait for it, cancel it, or choose another --run-dir."
        )
    lease = leases.newest_lease(run)
    give_up = time.monotonic() + STOPPING_SECONDS * (status.state == "cancelled")
    while lease and leases.looks_alive(run, lease) and time.monotonic() < give_up:
        time.sleep(0.2)
    leases.require_free(run)


def _script(
    folder: RunDir, jobs: dict[RunDir, Job], name: str, unwritten: Sequence[str] = ()
) -> str:
    first = next(iter(jobs.values()))
    job, array = (first, []) if folder in jobs else (replace(first, name=name), list(jobs))
    after = waited_for(first)
    return render_script(job, folder, after_job_ids=after, array=array, unwritten=unwritten)


def _billed(job: Job) -> Job:
    """Some sites take the project on the submit command's line, not in a directive."""
    return replace(job, site=replace(job.site, project=job.resources.project))


def announce(job: Job, runs: int = 1) -> None:
    each = f"{runs} runs, each of " if runs > 1 else ""
    site = " on ".join(dict.fromkeys([job.site.scheduler, job.site.name]))
    note(f"Asking {site} for {each}{job.resources.summary()}.")
    for line in job.resources.notes:
        note(f"Note: {line}")
    batch = f", effective batch {job.training.global_batch}" if job.training else ""
    note(f"Engine {job.engine}{batch}.")


@contextmanager
def _claimed_folder(request: Request, prepared: Prepared) -> Iterator[RunDir]:
    scheduler = scheduler_named(prepared.jobs[0].site.scheduler)
    scheduler.check_path(catalog.run_dir_for(request.run_dir, prepared.name, reserve=False).path)
    folder = catalog.run_dir_for(request.run_dir, prepared.name, reserve=True)
    is_new = not request.run_dir or catalog.make_folder(folder.path)
    if catalog.runs_in(folder.path) and (len(prepared.jobs) > 1 or not folder.exists()):
        raise InputError(f"{folder.path} already holds other runs. Choose another --run-dir.")
    require_idle(folder)
    try:
        yield folder
    except BaseException:
        if is_new:
            shutil.rmtree(folder.path, ignore_errors=True)
        raise


@contextmanager
def _restored_on_failure(run: RunDir) -> Iterator[None]:
    files = (
        run.record_file,
        run.submission_file,
        run.script,
        run.cancellation_file,
        run.sweep_file,
    )
    before = {file: file.read_bytes() for file in files if file.exists()}
    try:
        yield
    except BaseException:
        for file in files:
            if file in before:
                write_text(file, before[file].decode(errors="surrogateescape"))
            else:
                file.unlink(missing_ok=True)
        raise
