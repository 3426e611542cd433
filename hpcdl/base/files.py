"""Whole files on a shared file system: written aside, synced and renamed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hpcdl.base.errors import HpcdlError


@contextmanager
def replacing(path: Path, *, exclusive: bool = False) -> Iterator[Path]:
    """Yield a path to write to. It becomes `path` if the block succeeds, else it is removed.

    With `exclusive`, of several writers only the first succeeds: the rest get FileExistsError.
    """
    aside = path.with_name(f".{path.name}.{os.urandom(4).hex()}.part")
    try:
        yield aside
        _sync(aside)
        if exclusive:
            _link(aside, path)
        else:
            aside.replace(path)
        _sync(path.parent)
    except FileExistsError:
        raise
    except OSError as error:
        raise HpcdlError(
            f"cannot write {path}: {error.strerror or error}. "
            "Check the free space, your quota and the folder's permissions."
        ) from error
    finally:
        aside.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, exclusive: bool = False) -> None:
    with replacing(path, exclusive=exclusive) as aside:
        aside.write_text(text, encoding="utf-8", errors="surrogateescape")


def _link(aside: Path, path: Path) -> None:
    try:
        os.link(aside, path)  # atomic on NFS too
    except OSError as error:
        if isinstance(error, FileExistsError) or path.exists():
            raise FileExistsError(path) from None
        aside.replace(path)  # a file system without hard links


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
