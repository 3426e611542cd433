"""A run keeps its own note of each --after run that has completed, so those can be deleted."""

import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hpcdl.runs.directory import RunDir


def follow(folder: RunDir, earlier: RunDir) -> None:
    """Have `earlier` leave that note when it completes. `folder` may be a sweep's."""
    with suppress(OSError):  # another user's run, perhaps: it will be asked instead
        folder.completed_before.mkdir(exist_ok=True)
        earlier.followers.mkdir(exist_ok=True)
        (earlier.followers / _key(folder.path)).symlink_to(_note(folder, earlier.path))


def note_completion(folder: RunDir, earlier: RunDir) -> None:
    with suppress(OSError):
        folder.completed_before.mkdir(exist_ok=True)
        _note(folder, earlier.path).touch()


def tell_followers(run: RunDir) -> None:
    for link in run.followers.glob("*"):
        with suppress(OSError):  # that run has been deleted
            link.touch()


def awaited(run: RunDir, after: Iterable[str]) -> list[RunDir]:
    """Those of its --after runs that the run does not yet know to have completed."""
    parent = RunDir(run.path.parent)
    folders = [run, parent] if parent.sweep_file.exists() else [run]
    paths = map(Path, after)
    return [RunDir(path) for path in paths if not any(_note(one, path).exists() for one in folders)]


def _note(folder: RunDir, earlier: Path) -> Path:
    return folder.completed_before / _key(earlier)


def _key(path: Path) -> str:
    return f"{path.name[:48]}-{zlib.crc32(os.fsencode(path)):08x}"
