"""Whole files on a shared file system: written aside, synced and renamed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hpcdl.base.errors import HpcdlError, InputError

_FIX = "Check the free space, your quota and the folder's permissions."


@contextmanager
def replacing(
    path: Path,
    *,
    exclusive: bool = False,
    private: bool = False,
    synced: bool = True,
    fix: str = _FIX,
) -> Iterator[Path]:
    """Yield a path for a file or folder. It becomes `path` if the block succeeds, else it goes.

    With `exclusive`, of several writers only the first succeeds: the rest get FileExistsError.
    With `private`, no other user can read it at any moment, whatever the umask.
    Without `synced` it is much quicker, and a crash of the machine may lose it.
    """
    aside = path.parent / f".{path.name}.{os.urandom(4).hex()}.part"
    try:
        if private:
            aside.touch(mode=0o600, exist_ok=False)
        yield aside
        if synced:
            for written in (*aside.rglob("*"), aside) if aside.is_dir() else (aside,):
                _sync(written)
        if exclusive:
            _link(aside, path)
        else:
            aside.replace(path)
        if synced:
            _sync(path.parent)
    except BaseException as error:
        _remove(aside)
        if isinstance(error, FileExistsError) or not isinstance(error, OSError):
            raise
        raise HpcdlError(f"cannot write {path}: {error.strerror or error}. {fix}") from error


def write_text(
    path: Path, text: str, *, exclusive: bool = False, private: bool = False, synced: bool = True
) -> None:
    with replacing(path, exclusive=exclusive, private=private, synced=synced) as aside:
        aside.write_text(text, encoding="utf-8", errors="surrogateescape")


def make_folder(path: Path, flag: str) -> bool:
    """False if it was there already. `flag` is the option that chooses the place."""
    try:
        path.mkdir(parents=True)
    except OSError as error:
        if not os.path.isdir(path):
            raise InputError(
                f"cannot create {path}: {error.strerror}. Choose another place with {flag}."
            ) from None
        return False
    return True


def _remove(aside: Path) -> None:
    if os.path.isdir(aside):
        import shutil  # late: slow to import, and only a failed write needs it

        shutil.rmtree(aside, ignore_errors=True)
    with suppress(OSError):
        aside.unlink()


def _link(aside: Path, path: Path) -> None:
    try:
        os.link(aside, path)  # atomic on NFS too
    except OSError as error:
        if isinstance(error, FileExistsError) or path.exists():
            raise FileExistsError(path) from None
        aside.replace(path)  # a file system without hard links
    _remove(aside)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
