from typing import Annotated

from typer import Argument, Option

from hpcdl.base.log import note


def command(
    runs: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Default: all.")] = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="Default: 8080, or the next that is free.")
    ] = None,
) -> None:
    """Serve a live, read-only page of runs, on this machine only and behind a token.

    \b
    Example:
      hpcdl dashboard
      hpcdl dashboard lenet-sync lenet-async --port 9000
    """
    from hpcdl.dashboard.server import Dashboard
    from hpcdl.runs import catalog

    named = catalog.find_all(runs or [])
    find = (lambda: [run for run in named if run.exists()]) if named else catalog.known_runs
    dashboard = Dashboard(find, port=port, selected=named)
    print(dashboard.url, flush=True)
    note(f"{dashboard.tunnel_advice()}\nCtrl-C stops the dashboard, and no run.")
    dashboard.serve()
