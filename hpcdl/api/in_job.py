"""What a job script runs: one attempt from the run's record, and whatever is to follow it."""

from dataclasses import replace
from pathlib import Path

from hpcdl.base.errors import EXIT_CONTINUE, EXIT_FAILED, HpcdlError, InputError
from hpcdl.base.log import note
from hpcdl.launch.allocation import Slice, slice_for_job
from hpcdl.launch.attempt import begin_attempt, run_attempt
from hpcdl.launch.console import own_console
from hpcdl.launch.policy import History, Limits, Next, decide
from hpcdl.launch.signals import caught_signals
from hpcdl.monitor.explanations import explain_end
from hpcdl.monitor.watch import unmet_dependency
from hpcdl.queueing import foreground, recovery
from hpcdl.queueing.launch_flags import with_launch_flags
from hpcdl.runs import leases, submissions
from hpcdl.runs.attempts import AttemptEnd, record_end
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import Job, read_job, write_job
from hpcdl.runs.request import Request
from hpcdl.runs.snapshots import newest_iteration
from hpcdl.schedulers.variables import own_python


def run_as_job(flags: Request, write_hosts: Path | None) -> int:
    """The exit status for the job script: 75 asks it to put the job back in the queue."""
    if not (flags.run_dir or flags.command):
        raise InputError("--job needs the run's folder. Give --run-dir.")
    run = foreground.new_run_dir(flags)
    if flags.command and not run.exists():  # a script that brings flags and no record
        write_job(run, foreground.plan_here(flags)[0])
    job = with_launch_flags(read_job(run), flags)
    unmet = unmet_dependency(run, job.request.after)
    part = replace(_slice(run, job), hostfile=write_hosts)
    with caught_signals() as signals:
        lease = begin_attempt(run, part)
        saved_before = newest_iteration(run)
        end = AttemptEnd(state="cancelled", cause="cancelled", attempt=lease.attempt)
        if submissions.is_cancelled(run):
            pass
        elif unmet:
            end = replace(end, cause="dependency", detail=unmet)
        else:
            witness = [*own_python(), "-m", recovery.__name__, str(run.path), str(lease.attempt)]
            console = own_console("prefixed", run)
            end = run_attempt(
                run, job, part, lease, signals=signals, console=console, recovery=witness
            )
        step, end = decide(end, History.of(run, saved_before), Limits.of(job))
        explanation = explain_end(end, run)
        advice = explanation.advice if step is Next.FINISH else "The job goes back in the queue."
        note(f"hpcdl: {explanation.summary} {advice}".strip())
        if end.cause == "node_failure":
            recovery.after_node_failure(run, step, end)
        else:
            record_end(run, end)
    return EXIT_CONTINUE if step is Next.REQUEUE else 0 if end.state == "completed" else EXIT_FAILED


def _slice(run: RunDir, job: Job) -> Slice:
    try:
        return slice_for_job(job)
    except HpcdlError as error:
        number = leases.take_lease(run).attempt
        record_end(
            run, AttemptEnd(state="failed", cause="launch", detail=str(error), attempt=number)
        )
        raise
