"""A working folder with the labs, and the files that they use."""

from pathlib import Path
from typing import NamedTuple

from hpcdl.base.bundled import bundled
from hpcdl.base.errors import InputError
from hpcdl.base.files import replacing

# The labs link to the manual, which an installed package has nowhere else.
FOLDERS = ("labs", "models", "hostfiles", "templates", "docs")


class FileCounts(NamedTuple):
    copied: int
    kept: int  # they were there already


def copy_tutorial(folder: Path) -> FileCounts:
    """Overwrites nothing."""
    copied = [
        _copy_if_absent(source, folder / name / source.relative_to(bundled(name)))
        for name in FOLDERS
        for source in sorted(bundled(name).rglob("*"))
        if source.is_file() and source.parent.name != "__pycache__"
    ]
    return FileCounts(copied.count(True), copied.count(False))


def _copy_if_absent(source: Path, target: Path) -> bool:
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
