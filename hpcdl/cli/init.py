"""`hpcdl init`: a working folder with the labs, and the files that they use."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from hpcdl.base.errors import InputError
from hpcdl.base.log import note

# The labs link to the manual, which an installed package has nowhere else.
FOLDERS = ("labs", "models", "hostfiles", "templates", "docs")


def command(
    folder: Annotated[Path, Argument(metavar="DIR", help="Made if it does not exist.")],
) -> None:
    """Copy the labs, models, hostfiles, templates and manual into a folder. Overwrites nothing.

    \b
    Example:
      hpcdl init tutorial
    """
    from hpcdl.base.bundled import bundled
    from hpcdl.base.units import counted

    folder = folder.expanduser()
    copied = [
        _copy_if_absent(source, folder / name / source.relative_to(bundled(name)))
        for name in FOLDERS
        for source in sorted(bundled(name).rglob("*"))
        if source.is_file() and source.parent.name != "__pycache__"
    ]
    kept = f", and kept the {copied.count(False)} already there" if not all(copied) else ""
    print(f"Copied {counted(sum(copied), 'file')} to {folder}{kept}.")
    note(f"Next: cd {shlex.quote(str(folder))}, and read labs/README.md.")


def _copy_if_absent(source: Path, target: Path) -> bool:
    from hpcdl.base.files import replacing

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_symlink() or target.exists():
            return False
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot use {error.filename}: {reason}. Choose another DIR.") from None
    try:
        with replacing(target, exclusive=True) as aside:
            aside.write_bytes(source.read_bytes())  # not its mode: a site's copy may be read-only
    except FileExistsError:
        return False
    return True
