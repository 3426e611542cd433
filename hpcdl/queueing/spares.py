"""Spare jobs: a run's successors, queued with it, for a site whose nodes may not submit.

Each waits for the one before it, and the scheduler deletes the rest once a job exits 0. Nodes
may not delete jobs either, so a spare job asks the run directory before it does anything:

    python -m hpcdl.queueing.spares enter FOLDER       exits 0 if this job is to go on
    python -m hpcdl.queueing.spares leave RUN STATUS   exits as the job should
"""

import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from hpcdl.base.errors import EXIT_CONTINUE, EXIT_FAILED, HpcdlError, InputError, reported_errors
from hpcdl.base.log import note, warn
from hpcdl.base.quoting import quote
from hpcdl.base.units import counted
from hpcdl.monitor.status import ACTIVE
from hpcdl.queueing.script import render_script, spares_command
from hpcdl.runs import catalog, leases
from hpcdl.runs.attempts import SUCCEEDED, read_end
from hpcdl.runs.directory import RunDir
from hpcdl.runs.files import read_typed
from hpcdl.runs.record import Job
from hpcdl.runs.request import Request
from hpcdl.runs.submissions import (
    Submission,
    due_spares,
    read_submission,
    spared_jobs,
    write_submission,
)
from hpcdl.runs.summary import sweep_name
from hpcdl.schedulers.base import SchedulerError
from hpcdl.schedulers.registry import scheduler_named

MAX_JOBS = 64  # for one run


def other_waits(job: Job, job_ids_of: Callable[[Job], list[str]]) -> list[list[str]]:
    """The other sets of jobs that may complete the --after runs. A job must wait for each."""
    scheduler, spared = scheduler_named(job.site.scheduler), spared_jobs(job.request.after)
    if not (spared and (waited_for := job_ids_of(job))):
        return []
    entries = scheduler.query([job_id for job_ids in spared for job_id in job_ids])
    live = {job_id for job_id, entry in entries.items() if entry.state in ACTIVE}
    chains: dict[str, dict[str, None]] = defaultdict(dict)  # a sweep's runs share theirs
    for job_ids in spared:
        names = [scheduler.dependency_id(job_id) for job_id in job_ids if job_id in live]
        if set(names) & set(waited_for):
            chains[names[-1]] |= dict.fromkeys(names)
    if (count := math.prod(map(len, chains.values()))) > MAX_JOBS:
        raise InputError(
            f"--after: those runs have spare jobs, so waiting for them would take {count} jobs, "
            f"and {MAX_JOBS} is the limit. Run `hpcdl wait` on some of them first."
        )
    fixed = [name for name in waited_for if not any(name in chain for chain in chains.values())]
    choices = ([*fixed, *chosen] for chosen in itertools.product(*chains.values()))
    return [choice for choice in choices if set(choice) != set(waited_for)]


def queue_spares(
    folder: RunDir, jobs: Mapping[RunDir, Job], job_id: str, waits: Sequence[Sequence[str]]
) -> None:
    """Behind `job_id`, which is already recorded. `waits` are from `other_waits`."""
    first = next(iter(jobs.values()))
    _remove_leftovers(folder)
    wanted = _successors_wanted(first)
    depth = min(wanted, MAX_JOBS // (1 + len(waits)) - 1)
    spares: dict[str, str | None] = {}
    try:
        for spare, predecessor in _submitted(folder, jobs, job_id, waits, depth):
            spares[spare] = predecessor
    except SchedulerError as error:
        warn(
            f"the job is queued, but only {counted(len(spares), 'spare job')} with it, so it may "
            f"need `hpcdl resume`: {str(error).splitlines()[0]}"
        )
    else:
        if wanted:
            note(
                f"Nodes may not submit here, so the run has {counted(depth, 'spare job')} on hold "
                "for when its walltime runs out. --max-attempts sets the number of jobs."
            )
    finally:
        if spares:
            _record(folder, list(jobs), spares)


def has_successor(run: RunDir) -> bool:
    submission = read_submission(run)
    return bool(submission and submission.job_id in submission.spare_jobs.values())


def take_over(folder: RunDir) -> bool:
    """Make this job its run's own, unless the run does not want it."""
    for run in catalog.runs_in(folder.path):
        if not (submission := read_submission(run)):
            continue
        scheduler = scheduler_named(submission.scheduler)
        name = scheduler.own_job_id() or ""
        own = next((one for one in submission.job_ids if scheduler.is_same_job(one, name)), name)
        if own == submission.job_id:  # the scheduler itself has run this job again
            attempt = leases.attempts_started(run)
            end = read_end(run, attempt)
            return not (end and end.state in SUCCEEDED)
        if own in due_spares(run, submission):
            chain = {own: submission.job_id}
            for spare, predecessor in submission.spare_jobs.items():
                if predecessor in chain:
                    chain[spare] = predecessor
            submission.earlier_job_ids += filter(None, [submission.job_id])
            submission.job_id, submission.spare_jobs = own, chain
            submission.first_attempt = leases.attempts_started(run) + 1
            write_submission(run, submission)
            return True
    return False


def exit_status(run: RunDir, status: int) -> int:
    """0 after a failure too: otherwise the next spare job would queue for nodes in vain."""
    submission = read_submission(run)
    if not (submission and submission.spare_jobs):
        return status
    has_run = leases.attempts_started(run) >= submission.first_attempt
    return EXIT_CONTINUE if has_run and due_spares(run, submission) else 0


def _remove_leftovers(run: RunDir) -> None:
    """The last submission's spare jobs are held for ever if its job was deleted as it waited."""
    with suppress(HpcdlError):
        now = read_submission(run)
        old = now and read_typed(run.submissions / f"{now.number - 1}.json", Submission)
        if old and (unused := [one for one in old.job_ids[::-1] if one != old.job_id]):
            scheduler_named(old.scheduler).cancel(unused)


def _successors_wanted(job: Job) -> int:
    most, spare_jobs = job.request.max_attempts, job.site.spare_jobs
    if not spare_jobs:
        return 0
    # The default is too many to hold in a queue for every run.
    walltimes = min(spare_jobs, most - 1) if most == Request().max_attempts else most - 1
    return walltimes * job.is_resumable + job.request.retries


def _submitted(
    folder: RunDir,
    jobs: Mapping[RunDir, Job],
    job_id: str,
    waits: Sequence[Sequence[str]],
    depth: int,
) -> Iterator[tuple[str, str | None]]:
    """The nearest first, so that a limit on queued jobs cuts off those least likely to be used."""
    first = next(iter(jobs.values()))
    scheduler, ends = scheduler_named(first.site.scheduler), [job_id]
    site = replace(first.site, project=first.resources.project)
    for waited_for in waits:
        ends.append(scheduler.submit_spare(_script(folder, jobs, waited_for), site, None))
        yield ends[-1], None
    script = _script(folder, jobs, []) if depth else ""
    for _, (index, _) in itertools.product(range(depth), enumerate(ends)):
        predecessor, ends[index] = ends[index], scheduler.submit_spare(script, site, ends[index])
        yield ends[index], predecessor


def _script(folder: RunDir, jobs: Mapping[RunDir, Job], waited_for: Sequence[str]) -> str:
    """The run's own directives over a body of ours, which a user's template cannot leave out."""
    first = next(iter(jobs.values()))
    job = replace(first, name=sweep_name(first.name, first.sweep))
    array = [] if folder in jobs else list(jobs)
    lines = render_script(job, folder, after_job_ids=waited_for, array=array).split("\n")
    prefix = scheduler_named(job.site.scheduler).directive_prefix
    return "\n".join(
        [
            "#!/bin/bash",
            *(line for line in lines if line.startswith(prefix)),
            f"tail -c 65536 {quote(folder.scheduler_log)} 2>/dev/null  # ours will replace it",
            f"{spares_command(job)} enter {quote(folder.path)} || exit 0",
            f"exec bash {quote(folder.script)}\n",
        ]
    )


def _record(folder: RunDir, runs: Sequence[RunDir], spares: Mapping[str, str | None]) -> None:
    for index, run in enumerate(runs, 1):
        if submission := read_submission(run):
            task_id = scheduler_named(submission.scheduler).task_id
            own = {one: one if run == folder else task_id(one, index) for one in spares}
            submission.spare_jobs = {
                own[spare]: after and own.get(after, submission.job_id)
                for spare, after in spares.items()
            }
            write_submission(run, submission)


def main(action: str, folder: str, status: str = "0") -> int:
    run = RunDir(Path(folder))
    if action == "leave":
        return exit_status(run, int(status))
    return 0 if take_over(run) else EXIT_FAILED


if __name__ == "__main__":
    with reported_errors():
        sys.exit(main(*sys.argv[1:]))
