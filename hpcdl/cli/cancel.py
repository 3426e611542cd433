"""`hpcdl cancel`"""

import click

from hpcdl import api
from hpcdl.base.log import note
from hpcdl.cli import options


@click.command("cancel")
@options.runs
def command(runs: tuple[str, ...]) -> None:
    """Stop runs for good. Their checkpoints stay, for `resume`.

    \b
    Example:
      hpcdl cancel lenet 4711
    """
    cancelled = api.cancel_all(runs)
    for status in cancelled:
        print(f"Cancelled {status.run.path}")
    if not cancelled:
        note("There is nothing to cancel: the run is over.")
