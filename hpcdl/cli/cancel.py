from hpcdl.cli import options as o
from hpcdl.errors import note


def command(runs: o.Runs) -> None:
    """Stop runs for good. Their snapshots stay, so `resume` can continue them.

    \b
    Example:
      hpcdl cancel lenet 4711
    """
    from hpcdl.jobs.control import cancel
    from hpcdl.runs.catalog import find_all

    cancelled = cancel(find_all(runs))
    for status in cancelled:
        print(f"Cancelled {status.run.path}")
    if not cancelled:
        note("There is nothing to cancel: the run is over.")
