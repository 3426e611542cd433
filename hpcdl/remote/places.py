"""A project's folder on the laptop, its copy on the cluster, and hpcdl's own notes on each."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hpcdl.base.project import project_file


def project_top() -> Path:
    """The top of the repository, else the folder of hpcdl.yaml, else the working folder."""
    here, file = Path.cwd(), project_file()
    for folder in (here, *here.parents):
        if is_home_or_above(folder):  # some keep their dotfiles in a repository there
            break
        if os.path.exists(folder / ".git"):
            return folder
    top = file.parent.resolve() if file else here
    return top if here.is_relative_to(top) and not is_home_or_above(top) else here


def is_home_or_above(folder: Path) -> bool:
    return Path.home().resolve().is_relative_to(folder)


def address() -> tuple[str, str]:
    """The name of this project's copy, and the working folder within it."""
    top = project_top()
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", top.name).strip("_.-")[:32] or "project"
    return f"{name}-{zlib.crc32(os.fsencode(top)):08x}", str(Path.cwd().relative_to(top))


def projects_folder() -> Path:
    """On the cluster: where the copies are."""
    return Path.home() / Path(os.environ.get("HPCDL_PROJECTS") or "hpcdl-projects").expanduser()


def is_on_cluster(file: Path) -> bool:
    """Whether that file is in a project's copy, where the user has logged in."""
    return file.resolve().is_relative_to(projects_folder().resolve())


def state_file(kind: str, *about: object) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    text = os.fsencode("\0".join(map(str, about)))
    return Path(state, "hpcdl", kind, f"{zlib.crc32(text):08x}{zlib.adler32(text):08x}")


def keep(file: Path, content: bytes) -> None:
    """For what only saves time."""
    with suppress(OSError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        (aside := file.with_suffix(f".{os.getpid()}")).write_bytes(content)
        aside.replace(file)


@contextmanager
def one_at_a_time(lock: Path) -> Iterator[None]:
    """Among this laptop's commands."""
    import fcntl

    lock.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock.open("ab") as file:
        with suppress(OSError):  # a home on a file system that has no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
