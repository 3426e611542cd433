"""`hpcdl spark`: the ranks of a command on a Spark cluster's executors."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from hpcdl.cli import options as o
from hpcdl.errors import EXIT_BAD_INPUT, InputError, note

if TYPE_CHECKING:
    from hpcdl.jobs.request import Request
    from hpcdl.launch.spark import Application

Shipped = Annotated[
    list[str] | None, Option(metavar="A,B#NAME", help="Put in each executor's folder.")
]


def command(
    master: Annotated[str, Option(metavar="URL", help="yarn, spark://HOST:PORT, local[N], ...")],
    num_executors: Annotated[int, Option(min=1, max=100_000, help="Each counts as a node.")],
    command: o.Command = None,
    devices: Annotated[int, Option(min=0, max=64, help="GPUs an executor, a rank each.")] = 0,
    executor_cores: Annotated[int | None, Option(min=1, help="Default: one a rank.")] = None,
    executor_memory: Annotated[str | None, Option(metavar="2G", help="The JVM's heap.")] = None,
    mem: Annotated[str | None, Option(metavar="10G", help="For an executor's ranks.")] = None,
    queue: Annotated[str | None, Option(help="The YARN queue.")] = None,
    files: Shipped = None,
    archives: Shipped = None,
    conf: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Any Spark setting; repeatable.")
    ] = None,
    name: o.Name = None,
    run_dir: o.RunDirectory = None,
    env: o.Env = None,
    time: o.Time = None,
    stall_timeout: o.StallTimeout = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print spark-submit's options.")] = False,
) -> None:
    """Run the ranks of a command in a Spark barrier stage, in the foreground.

    \b
    Example:
      hpcdl spark --master yarn --num-executors 2 -- hpcdl train --solver lenet_solver.yaml
    """
    import shlex

    from hpcdl.cli.requests import request_from
    from hpcdl.jobs import checks
    from hpcdl.jobs.prepare import default_name
    from hpcdl.launch.spark import Application

    if not command:
        raise InputError("there is nothing to run. Write the command after --.")
    flags = {"command": command, "name": name, "run_dir": run_dir, "env": env, "time": time}
    fixed = {"engine": "torch", "scheduler": "local", "gpus": devices, "cpu": not devices}
    request = request_from(flags | fixed | {"stall_timeout": stall_timeout})
    application = Application(
        master=master,
        name=name or default_name(request),
        num_executors=num_executors,
        executor_cores=executor_cores or devices or 1,
        devices=devices,
        executor_memory=executor_memory,
        mem=mem,
        queue=queue,
        files=files or [],
        archives=archives or [],
        conf=conf or [],
    )
    options = application.options()
    if not files and not archives:  # which may bring the command
        checks.check_command(request, Path.cwd())
    if dry_run:
        print(shlex.join(options))
    else:
        _run(request, application)


def _run(request: "Request", application: "Application") -> None:
    from hpcdl.config.units import counted
    from hpcdl.jobs import attempt, foreground
    from hpcdl.jobs.submit import require_idle
    from hpcdl.jobs.why import explain_end
    from hpcdl.launch.layout import lay_out
    from hpcdl.launch.spark import executors, find_spark_submit
    from hpcdl.runs.catalog import make_folder
    from hpcdl.schedulers.base import Host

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
    if status := attempt.exit_status(end):
        # Not the usual advice: `hpcdl resume` would run it outside Spark.
        note(f"{'' if end.resumable else 'error: '}{explain_end(end, run).summary}")
        note(f"To go on, repeat the command with --run-dir {run.path}; the logs are there.")
        sys.exit(EXIT_BAD_INPUT if spec.is_builtin and end.exit_code == EXIT_BAD_INPUT else status)
