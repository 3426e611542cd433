import sys
from typing import Annotated

from typer import Option

from hpcdl.base.log import note
from hpcdl.cli import options as o


def command(
    run: o.Run,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the run ends.")] = False,
    rank: Annotated[int | None, Option(help="Only this rank's lines.")] = None,
) -> None:
    """Print a run's log, each line prefixed by its rank.

    \b
    Example:
      hpcdl logs lenet -f
    """
    from hpcdl.monitor.watch import read_log
    from hpcdl.runs.catalog import find_run

    is_empty = True
    for chunk in read_log(find_run(run), rank=rank, follow=follow):
        is_empty = False
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
    if is_empty:
        note("Nothing has been logged. `hpcdl why` tells whether the job is still waiting.")
