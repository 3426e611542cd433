import sys
from typing import Annotated

from typer import Option

from hpcdl.base.errors import EXIT_FAILED
from hpcdl.cli import options as o


def command(
    runs: o.Runs,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="Give up after this.")] = None,
) -> None:
    """Wait until runs end; exit 0 only if all completed.

    \b
    Example:
      hpcdl wait lenet && echo done
    """
    from hpcdl.cli.queued import wait_and_explain
    from hpcdl.runs.catalog import find_all

    state = wait_and_explain(find_all(runs), timeout)
    print(state)
    if state != "completed":
        sys.exit(EXIT_FAILED)
