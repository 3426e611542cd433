"""A foreground run whose nodes are Spark's executors."""

import os
import sys

from hpcdl.api import foreground
from hpcdl.base.log import note
from hpcdl.base.units import counted
from hpcdl.launch import attempt
from hpcdl.launch.layout import lay_out
from hpcdl.launch.spec import LaunchSpec
from hpcdl.launch.starters.spark import executors, find_spark_submit
from hpcdl.launch.starters.spark_application import Application
from hpcdl.queueing.submit import require_idle
from hpcdl.runs.attempts import AttemptEnd
from hpcdl.runs.catalog import make_folder
from hpcdl.runs.directory import RunDir
from hpcdl.runs.request import Request
from hpcdl.schedulers.base import Host


def run_on_executors(
    request: Request, application: Application
) -> tuple[RunDir, LaunchSpec, AttemptEnd]:
    find_spark_submit()
    # As in a job script, so that `hpcdl` is found without activating its environment.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    run = foreground.run_dir_for(request)
    require_idle(run)
    make_folder(run.logs)
    note(f"Run directory: {run.path}")
    note(f"Asking {application.master} for {counted(application.num_executors, 'executor')}.")
    with executors(application, run.scheduler_log) as (hosts, launcher):
        spec = foreground.spec_here(request)  # only now, so that --time leaves the queue out
        spec.nodes = lay_out(
            [Host(name) for name in hosts],
            [application.devices or 1] * len(hosts),
            cores=application.executor_cores,
            gpus=application.devices,
            slots_are_cores=False,
        )
        spec.launcher = launcher
        spec.cwd = os.curdir if application.files or application.archives else None
        end = attempt.run_in_foreground(run, foreground.describe(request, spec), spec, "prefixed")
    return run, spec, end
