"""`hpcdl shell`"""

import sys

import click

from hpcdl import api
from hpcdl.cli import options, request_flags


@click.command("shell")
@options.run
@request_flags.command
@click.option("--node", metavar="HOST", help="Default: the job's first.")
def command(run: str, command: tuple[str, ...], node: str | None) -> None:
    """Open a shell, or run a command, inside a running job.

    It has the folder and the environment of the node's first rank.

    \b
    Example:
      hpcdl shell lenet -- nvidia-smi
    """
    sys.exit(api.shell(run, command, node=node))
