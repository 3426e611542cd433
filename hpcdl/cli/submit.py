"""`hpcdl submit`"""

import sys
from typing import Any

import click

from hpcdl import api
from hpcdl.base.secrets import keep_private
from hpcdl.cli import options
from hpcdl.cli import request_flags as request


@click.command("submit")
@request.command
@request.flags("solver", "nodes", request.EVERY)
@options.wait
@click.option("--dry-run", is_flag=True, help="Print the script; write nothing.")
@options.as_json
def command(wait: bool, dry_run: bool, as_json: bool, **fields: Any) -> None:
    """Queue a training job, or any command, on the cluster.

    \b
    Example:
      hpcdl submit --gpus 4 --solver lenet_solver.yaml
      hpcdl submit --nodes 2 --gpus 4 --time 2h -- python train.py --epochs 90
    """
    asked = request.request_from(fields)
    if dry_run:
        script = api.dry_run(asked)
        keep_private(sys.stdout)
        print(script, end="")
    else:
        from hpcdl.cli.endings import report_queued  # late: a dry run needs none of the monitor

        report_queued(api.submit_sweep(asked), wait=wait, as_json=as_json)
