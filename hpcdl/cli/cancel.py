from hpcdl.base.log import note
from hpcdl.cli import options as o


def command(runs: o.Runs) -> None:
    """Stop runs for good. Their snapshots stay, so `resume` can continue them.

    \b
    Example:
      hpcdl cancel lenet 4711
    """
    from hpcdl.monitor.watch import cancel
    from hpcdl.runs.catalog import find_all

    cancelled = cancel(find_all(runs))
    for status in cancelled:
        print(f"Cancelled {status.run.path}")
    if not cancelled:
        note("There is nothing to cancel: the run is over.")
