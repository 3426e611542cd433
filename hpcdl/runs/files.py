"""Whole files on a shared file system: written aside, synced and renamed."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hpcdl.errors import HpcdlError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

FORMAT = 1

Stored = TypeVar("Stored", bound="DataclassInstance")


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


def write_json(path: Path, record: Mapping[str, Any], *, exclusive: bool = False) -> None:
    write_text(path, json.dumps({"format": FORMAT, **record}, indent=1) + "\n", exclusive=exclusive)


def read_json(path: Path) -> dict[str, Any] | None:
    """The record, or None if there is no such file."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise HpcdlError(f"cannot read {path}: {error}.") from error
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise HpcdlError(f"{path} was not written by hpcdl: it has no 'format' number.")
    if record["format"] > FORMAT:
        raise HpcdlError(f"{path} was written by a newer hpcdl. Upgrade to read it.")
    return record


def read_dataclass(path: Path, kind: type[Stored]) -> Stored | None:
    """Keys that `kind` does not have, such as a later release's, are passed over."""
    if (record := read_json(path)) is None:
        return None
    return kind(**{item.name: record[item.name] for item in fields(kind) if item.name in record})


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
