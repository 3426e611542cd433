"""`hpcdl dashboard`"""

import click

from hpcdl.base.log import note
from hpcdl.cli import options


@click.command("dashboard")
@options.any_runs
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="Default: 8080, or the next that is free.",
)
def command(runs: tuple[str, ...], port: int | None) -> None:
    """Serve a live, read-only page of runs.

    It shows all runs unless you name some. It listens on this machine only, behind a token.

    \b
    Example:
      hpcdl dashboard
      hpcdl dashboard lenet-sync lenet-async --port 9000
    """
    if host := options.remote_host():
        from hpcdl.remote.tunnel import show_dashboard

        raise SystemExit(show_dashboard(host, runs, port))
    from hpcdl.api.reports import open_dashboard

    dashboard = open_dashboard(runs, port=port)
    print(dashboard.url, flush=True)
    note(f"{dashboard.tunnel_advice()}\nCtrl-C stops the dashboard, and no run.")
    dashboard.serve()
