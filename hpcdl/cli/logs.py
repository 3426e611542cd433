"""`hpcdl logs`"""

import sys

import click

from hpcdl import api
from hpcdl.base.log import note
from hpcdl.cli import options


@click.command("logs")
@options.run_or_newest
@click.option("--follow", "-f", is_flag=True, help="Go on until the run ends.")
@click.option("--rank", type=int, help="Only this rank's lines.")
def command(run: str, follow: bool, rank: int | None) -> None:
    """Print a run's log, each line prefixed by its rank.

    With no RUN, it takes the newest run here.

    \b
    Example:
      hpcdl logs lenet -f
    """
    is_empty = True
    for chunk in api.stream_logs(run, rank=rank, follow=follow):
        is_empty = False
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
    if is_empty:
        note("Nothing has been logged. `hpcdl why` tells whether the job is still waiting.")
