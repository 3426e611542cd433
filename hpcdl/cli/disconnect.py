"""`hpcdl disconnect`"""

import click

from hpcdl.base.log import note
from hpcdl.cli import options


@click.command("disconnect")
def command() -> None:
    """Close the shared connection to a cluster.

    The cluster is that of `hpcdl --remote HOST`, $HPCDL_REMOTE or hpcdl.yaml. Its jobs go on.

    \b
    Example:
      hpcdl disconnect
    """
    from hpcdl.remote.ssh import Connection

    connection = Connection(options.required_host("disconnect"))
    was_open = connection.control("exit").returncode == 0
    note(f"Closed the connection to {connection.host}." if was_open else "No connection was open.")
