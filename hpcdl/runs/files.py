"""A run's JSON files, each with the number of its format."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hpcdl.base.errors import HpcdlError
from hpcdl.base.files import write_text

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

FORMAT = 1

Stored = TypeVar("Stored", bound="DataclassInstance")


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
