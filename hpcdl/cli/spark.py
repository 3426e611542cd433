"""`hpcdl spark`: the ranks of a command on a Spark cluster's executors."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from hpcdl.base.errors import EXIT_BAD_INPUT, InputError
from hpcdl.base.log import note
from hpcdl.cli import options as o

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
    from hpcdl.launch.starters.spark_application import Application
    from hpcdl.queueing import checks
    from hpcdl.queueing.prepare import default_name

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
        return

    from hpcdl.api.spark import run_on_executors
    from hpcdl.launch.attempt import exit_status
    from hpcdl.monitor.wording import explain_end

    run, spec, end = run_on_executors(request, application)
    if status := exit_status(end):
        # Not the usual advice: `hpcdl resume` would run it outside Spark.
        note(f"{'' if end.resumable else 'error: '}{explain_end(end, run).summary}")
        note(f"To go on, repeat the command with --run-dir {run.path}; the logs are there.")
        sys.exit(EXIT_BAD_INPUT if spec.is_builtin and end.exit_code == EXIT_BAD_INPUT else status)
