"""`hpcdl fetch`"""

from pathlib import Path

import click

from hpcdl.cli import options


@click.command("fetch")
@options.run
@click.argument("folder", required=False, type=click.Path(path_type=Path), metavar="[DIR]")
def command(run: str, folder: Path | None) -> None:
    """Copy a run from the cluster to this machine.

    The cluster is that of `hpcdl --remote HOST`, $HPCDL_REMOTE or hpcdl.yaml. Repeat the command
    to get what is new, or to go on after a cut.

    \b
    Example:
      hpcdl fetch lenet
      hpcdl fetch lenet results/lenet
    """
    from hpcdl.api.jobs import fetch

    print(fetch(run, folder, remote=options.required_host("fetch RUN")))
