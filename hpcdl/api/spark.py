"""A foreground run whose nodes are Spark's executors."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from hpcdl.api.outcome import Outcome
from hpcdl.base.log import note
from hpcdl.base.units import counted
from hpcdl.launch.allocation import Slice, deadline_from_now
from hpcdl.launch.console import own_console
from hpcdl.launch.placement import lay_out
from hpcdl.launch.starters.spark import executors, find_spark_submit
from hpcdl.launch.starters.spark_application import Application
from hpcdl.queueing import checks, foreground
from hpcdl.queueing.submit import require_idle
from hpcdl.runs.catalog import make_folder
from hpcdl.runs.request import Request
from hpcdl.schedulers.base import Host
from hpcdl.schedulers.registry import LOCAL
from hpcdl.schedulers.site_choice import site_here


def spark_options(request: Request, application: Application) -> list[str]:
    """For spark-submit, once the command has passed its checks."""
    options = application.options()
    if not application.files and not application.archives:  # which may bring the command
        checks.check_command(request, Path.cwd())
    return options


def run_on_executors(request: Request, application: Application) -> Outcome:
    spark_options(request, application)
    request = checks.checked(request)
    find_spark_submit()
    run = foreground.new_run_dir(request)
    require_idle(run)
    make_folder(run.logs)
    note(f"Run directory: {run.path}")
    note(f"Asking {application.master} for {counted(application.num_executors, 'executor')}.")
    # As in a job script, so that `hpcdl` is found without activating its environment.
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    with executors(application, run.scheduler_log) as (hosts, launcher):
        part = Slice(
            scheduler=LOCAL,
            nodes=lay_out(
                [Host(name) for name in hosts],
                [application.devices or 1] * len(hosts),
                cores=application.executor_cores,
                gpus=application.devices,
                slots_are_cores=False,
            ),
            hide_gpus=not application.devices,
            deadline=deadline_from_now(request),  # only now, so that --time leaves the queue out
            cwd=os.curdir if application.files or application.archives else os.getcwd(),
            environment={**os.environ, "PATH": path},
            launcher=launcher,
        )
        job = foreground.record_for(request, site_here(None, LOCAL.name), part)
        outcome = Outcome.of(foreground.run_here(run, job, part, own_console("prefixed")), job, run)
    if outcome.explanation is None:
        return outcome
    # Not the usual advice: `hpcdl resume` would run it outside Spark.
    advice = f"To go on, repeat the command with --run-dir {run.path}; the logs are there."
    return replace(outcome, explanation=replace(outcome.explanation, advice=advice))
