"""Copies on a node's own disk, shared by its processes: the first writes, the last removes.

A copy is a folder that gets its name only once it is whole. Its users hold a lock on NAME.use.
"""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hpcdl.base.errors import HpcdlError

FIX = "Set HPCDL_SCRATCH to a folder on the node's own disk that has room."


def private_folder(scratch: str) -> Path:
    folder = Path(scratch) / f"hpcdl-data-{os.getuid()}"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise no_scratch(folder, error) from None
    if folder.lstat().st_uid != os.getuid():
        raise HpcdlError(f"{folder} belongs to another user. Set HPCDL_SCRATCH to another folder.")
    return folder


def no_scratch(path: Path, error: OSError) -> HpcdlError:
    return HpcdlError(f"cannot write {path}: {error.strerror or error}. {FIX}")


class NodeCopy:
    def __init__(self, parent: Path, identity: object, while_waiting: Callable[[], None]) -> None:
        """`identity` names the original and its version. The copy is in use from now on."""
        self.folder = parent / hashlib.sha256(ascii(identity).encode()).hexdigest()[:20]
        self._while_waiting = while_waiting
        self._in_use = os.open(f"{self.folder}.use", os.O_CREAT | os.O_RDWR, 0o600)
        self._lock(self._in_use, fcntl.LOCK_SH)

    def make(self, write: Callable[[Path], None]) -> bool:
        """`write` fills an empty folder. False if the copy was there already."""
        with open(f"{self.folder}.write", "w") as writer_lock:
            self._lock(writer_lock.fileno(), fcntl.LOCK_EX)
            if self.folder.exists():
                return False
            _remove(aside := self.folder.with_suffix(".part"))  # what a killed writer left
            aside.mkdir()
            try:
                write(aside)
                aside.rename(self.folder)
            finally:
                _remove(aside)
        return True

    def release(self) -> None:
        fcntl.flock(self._in_use, fcntl.LOCK_UN)  # a forked worker has the descriptor too
        os.close(self._in_use)
        _remove_if_unused(self.folder)

    def _lock(self, descriptor: int, mode: int) -> None:
        while True:
            with suppress(BlockingIOError):
                return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            self._while_waiting()
            time.sleep(0.05)


def remove_unused(parent: Path) -> None:
    """Those of killed jobs too."""
    for lock in parent.glob("*.use"):
        _remove_if_unused(lock.with_suffix(""))


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError), open(f"{folder}.use", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _remove(aside := folder.with_suffix(".part"))
        folder.rename(aside)  # first, or a kill would leave half a copy under the name
        _remove(aside)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for parent, folders, _ in os.walk(folder):  # an archive may hold read-only ones
        for path in (Path(parent, name) for name in folders):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
