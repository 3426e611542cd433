"""`hpcdl wait`"""

import sys

import click

from hpcdl.base.errors import EXIT_FAILED
from hpcdl.cli import options
from hpcdl.cli.endings import wait_and_explain


@click.command("wait")
@options.runs_or_newest
@click.option("--timeout", type=float, metavar="SECONDS", help="Give up after this.")
def command(runs: tuple[str, ...], timeout: float | None) -> None:
    """Wait until runs end; exit 0 only if all completed.

    With no RUN, it takes the newest run here.

    \b
    Example:
      hpcdl wait lenet && echo done
    """
    state = wait_and_explain(runs, timeout)
    print(state)
    if state != "completed":
        sys.exit(EXIT_FAILED)
