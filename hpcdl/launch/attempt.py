"""One attempt at a run: take the directory, supervise the ranks, record the end, decide."""

import sys
from contextlib import closing
from pathlib import Path

from hpcdl.api import foreground
from hpcdl.base.errors import EXIT_CONTINUE, EXIT_FAILED, HpcdlError
from hpcdl.base.log import note
from hpcdl.launch.allocation import launch_spec
from hpcdl.launch.signals import SignalInbox
from hpcdl.launch.spec import LaunchSpec
from hpcdl.launch.supervisor.loop import Supervisor
from hpcdl.launch.supervisor.output import Style
from hpcdl.monitor.status import ACTIVE, statuses
from hpcdl.monitor.wording import explain_end
from hpcdl.runs import catalog, leases, submissions
from hpcdl.runs.attempts import AttemptEnd, read_end, record_end
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import Job, read_job, write_job
from hpcdl.runs.request import Request
from hpcdl.runs.snapshots import newest_iteration

TRAINER_STALL_SECONDS = 1200.0


def open_foreground_run(run: RunDir, job: Job, spec: LaunchSpec | None = None) -> leases.Lease:
    catalog.make_folder(run.path)
    lease = _take_lease(run, spec)  # before anything of a live run could be overwritten
    submissions.clear_for_new_start(run)
    write_job(run, job)
    submissions.begin_submission(run, "local", first_attempt=lease.attempt)
    catalog.remember(run)
    return lease


def run_in_foreground(run: RunDir, job: Job, spec: LaunchSpec, style: Style) -> AttemptEnd:
    with closing(SignalInbox()) as signals:
        lease = open_foreground_run(run, job, spec)
        end = _supervise(run, job, spec, lease, style, signals, recovery=[])
        record_end(run, end)
    return end


def run_as_job(flags: Request, hostfile: Path | None) -> int:
    """The exit status for the job script: 75 asks it to put the job back in the queue."""
    from hpcdl.queueing import recovery

    run = foreground.run_dir_for(flags)
    if not run.exists():  # a script that was printed by --dry-run and submitted by hand
        write_job(run, foreground.describe(flags, foreground.spec_here(flags)))
    job = read_job(run)
    unmet = _unmet_dependency(run, job)
    try:
        spec = launch_spec(flags.command, flags, job.site, engine=flags.engine, check_shape=True)
    except HpcdlError as error:
        attempt = leases.take_lease(run).attempt
        record_end(
            run, AttemptEnd(state="failed", cause="launch", detail=str(error), attempt=attempt)
        )
        raise
    spec.hostfile = hostfile
    with closing(SignalInbox()) as signals:
        lease, saved_before = _take_lease(run, spec), newest_iteration(run)
        if submissions.is_cancelled(run):
            end = AttemptEnd(state="cancelled", cause="cancelled", attempt=lease.attempt)
        elif unmet:
            end = AttemptEnd(
                state="cancelled", cause="dependency", detail=unmet, attempt=lease.attempt
            )
        else:
            command = [sys.executable, "-m", recovery.__name__, str(run.path), str(lease.attempt)]
            end = _supervise(run, job, spec, lease, "prefixed", signals, command)
        if end.cause == "node_failure":
            end.continued = recovery.may_retry(run)
        _decide_whether_to_continue(end, run, job, saved_before)
        explanation = explain_end(end, run)
        advice = "The job goes back in the queue." if end.continued else explanation.advice
        note(f"hpcdl: {explanation.summary} {advice}".strip())
        if end.cause == "node_failure":
            recovery.after_node_failure(run, end)
            return EXIT_FAILED
        record_end(run, end)
    return EXIT_CONTINUE if end.continued else 0 if end.state == "completed" else EXIT_FAILED


def exit_status(end: AttemptEnd) -> int:
    return 0 if end.state == "completed" else EXIT_CONTINUE if end.resumable else EXIT_FAILED


def _take_lease(run: RunDir, spec: LaunchSpec | None) -> leases.Lease:
    if spec is None:
        return leases.take_lease(run)
    hosts = tuple(dict.fromkeys(node.host.name for node in spec.nodes))
    return leases.take_lease(run, deadline=spec.deadline, hosts=hosts, ranks=spec.size)


def _supervise(
    run: RunDir,
    job: Job,
    spec: LaunchSpec,
    lease: leases.Lease,
    style: Style,
    signals: SignalInbox,
    recovery: list[str],
) -> AttemptEnd:
    spec.environment = {"HPCDL_JOB_NAME": job.name} | spec.environment
    if job.training and spec.stall_timeout_seconds is None:
        spec.stall_timeout_seconds = TRAINER_STALL_SECONDS

    def is_called_off() -> bool:
        return not leases.renew(run, lease) or submissions.is_cancelled(run)

    end = Supervisor(spec, run, lease.attempt, style).supervise(signals, is_called_off, recovery)
    if end.state != "completed" and submissions.is_cancelled(run):
        end = AttemptEnd(
            state="cancelled", cause="cancelled", attempt=end.attempt, resumable=end.resumable
        )
    if job.training:
        end.iterations = newest_iteration(run)
    return end


def _decide_whether_to_continue(end: AttemptEnd, run: RunDir, job: Job, saved_before: int) -> None:
    if not (end.resumable and job.is_resumable) or end.cause == "cancelled":
        return
    submission = submissions.read_submission(run)
    attempts = end.attempt - (submission.counted_from if submission else 1) + 1
    previous = read_end(run, end.attempt - 1)
    if end.signal == "SIGTERM" and job.site.scheduler == "pbs":
        end.detail = "PBS sends that for qdel, so the job was not submitted again"
    elif attempts >= job.request.max_attempts:
        end.detail = f"that was the last of the {attempts} attempts that --max-attempts allows"
    elif (
        job.training
        and end.iterations == saved_before
        and (end.cause != "signal" or (previous and previous.iterations == saved_before))
    ):  # one preemption during start-up is bad luck
        end.detail = "the attempt made no progress, so another would make none either"
    else:
        end.continued = True
    if end.cause == "signal" and not end.continued:
        end.state = "timeout" if end.signal != "SIGTERM" else "cancelled"


def _unmet_dependency(run: RunDir, job: Job) -> str | None:
    """Grid Engine releases a held job however the one before it ended, so the job checks."""
    from hpcdl.monitor.watch import watch

    if not job.request.after:
        return None
    others = [RunDir(Path(path)) for path in job.request.after]
    for found in watch(others):
        is_doomed = any(s.is_recorded and s.state not in ("completed", *ACTIVE) for s in found)
        if is_doomed or submissions.is_cancelled(run):
            break
    unmet = [status for status in statuses(others) if status.state != "completed"]
    return ", ".join(f"{status.run.path} is {status.state}" for status in unmet) or None
