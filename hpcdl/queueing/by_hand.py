"""A script that `--dry-run` printed brings its records, so that it can be submitted by hand.

Its first step is `python -m hpcdl.queueing.by_hand FOLDER`, with those lines on standard input.
"""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from hpcdl.base.errors import HpcdlError, reported_errors
from hpcdl.base.files import write_text
from hpcdl.base.paths import working_folder
from hpcdl.runs import catalog, leases, submissions
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import Job, read_job, write_job
from hpcdl.schedulers.registry import scheduler_named


class Unwritten(msgspec.Struct):
    asked_in: str  # the folder that --stage's paths count from
    jobs: dict[str, Job]  # by run directory


def unwritten_lines(jobs: Mapping[RunDir, Job]) -> Iterator[str]:
    """JSON, with a line for each key of a record. No line can be taken for a directive."""
    yield f'{{"asked_in": {json.dumps(str(working_folder()))}, "jobs": {{'
    for number, (run, job) in enumerate(jobs.items(), 1):
        keys = msgspec.to_builtins(job).items()
        body = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in keys)
        comma = "," * (number < len(jobs))
        yield from f" {json.dumps(str(run.path))}: {{\n{body}}}{comma}".split("\n")
    yield "}}"


def adopt(folder: RunDir, unwritten: Unwritten) -> None:
    """Write what `submit` would have. A requeued script, or a sweep's next, finds it there."""
    from hpcdl.queueing.script import render_script
    from hpcdl.queueing.stage import plan_stage

    jobs = {RunDir(Path(path)): job for path, job in unwritten.jobs.items()}
    if not (new := {run: job for run, job in jobs.items() if not _holds(run, job)}):
        return
    first = next(iter(jobs.values()))
    scheduler = scheduler_named(first.site.scheduler)
    own_id = scheduler.own_job_id()
    for run in new:
        leases.require_free(run)
    os.chdir(unwritten.asked_in)
    os.environ["PWD"] = unwritten.asked_in
    if first.request.stage:
        plan_stage(first.request.stage, first.request.command).copy(folder, first.request.command)
    for index, (run, job) in enumerate(jobs.items(), 1):
        if run in new and not _holds(run, job):
            submissions.clear_for_new_start(run)
            write_text(run.script, render_script(job, run))
            record = submissions.begin_submission(run, scheduler.name)
            record.job_id = own_id and (
                own_id if run == folder else scheduler.sibling_id(own_id, index)
            )
            submissions.write_submission(run, record)
            write_job(run, job)
    if folder not in jobs:
        catalog.write_sweep(folder, list(jobs))
    catalog.remember(folder)


def _holds(run: RunDir, job: Job) -> bool:
    with suppress(HpcdlError):
        return read_job(run).created_at == job.created_at
    return False


if __name__ == "__main__":
    with reported_errors():
        adopt(RunDir(Path(sys.argv[1])), msgspec.convert(json.load(sys.stdin), Unwritten))
