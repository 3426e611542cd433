"""Absolute paths that mean the same on the compute nodes.

A site's own links, such as /project, are the names that hold on every node, and where they lead
may not. With a user's shortcuts it is the reverse: ~/work may be in a home that nodes lack.
"""

import os
from contextlib import suppress
from pathlib import Path


def working_folder() -> Path:
    with suppress(OSError):
        typed = Path(os.environ.get("PWD", ""))
        if typed.is_absolute() and typed.samefile("."):
            return absolute(typed)
    return Path.cwd()


def absolute(path: str | os.PathLike[str]) -> Path:
    """With no `..`, and with the user's own links followed, but not the site's."""
    given = Path(path)
    ahead = list((given if given.is_absolute() else working_folder() / given).parts)
    done, hops = Path(), 0
    while ahead:
        part = ahead.pop(0)
        if part == "..":
            done = (Path(os.path.realpath(done)) if os.path.islink(done) else done).parent
        elif hops < 40 and _is_shortcut(done / part):  # the kernel's limit, against a loop
            ahead, hops = [*(done / part).readlink().parts, *ahead], hops + 1
        else:
            done /= part
    return done


def _is_shortcut(path: Path) -> bool:
    if not os.path.islink(path):
        return False
    return path.lstat().st_uid != 0 or Path(os.path.expanduser("~")) in path.parents
