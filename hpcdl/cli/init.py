"""`hpcdl init`"""

import shlex
from pathlib import Path

import click

from hpcdl.base.log import note


@click.command("init")
@click.argument(
    "folder", metavar="DIR", type=click.Path(path_type=Path), help="Made if it does not exist."
)
def command(folder: Path) -> None:
    """Copy the labs, models and manual into a folder.

    The example hostfiles and the templates come too. Nothing is overwritten.

    \b
    Example:
      hpcdl init tutorial
    """
    from hpcdl.api.tutorial import copy_tutorial
    from hpcdl.base.units import counted

    folder = folder.expanduser()
    files = copy_tutorial(folder)
    kept = f", and kept the {files.kept} already there" if files.kept else ""
    print(f"Copied {counted(files.copied, 'file')} to {folder}{kept}.")
    note(f"Next: cd {shlex.quote(str(folder))}, and read labs/README.md.")
