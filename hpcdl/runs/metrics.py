"""metrics.jsonl: one JSON record a line, appended by rank 0 and read by anyone at any time."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

from hpcdl.errors import HpcdlError
from hpcdl.runs.directory import RunDir


def append(run: RunDir, record: Mapping[str, Any]) -> None:
    """Add a record. Closing the file each time is what shows it to other NFS clients."""
    line = json.dumps(finite_or_null(record)).encode() + b"\n"
    try:
        with run.metrics_file.open("a+b") as file:
            if size := file.tell():
                ended = os.pread(file.fileno(), 1, size - 1) == b"\n"
                line = line if ended else b"\n" + line  # an attempt was killed in mid-line
            file.write(line)
    except OSError as error:
        raise HpcdlError(
            f"cannot write {run.metrics_file}: {error.strerror or error}. "
            "Check the free space and your quota, then resume the run."
        ) from error


def finite_or_null(record: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in record.items()
    }


def read(run: RunDir) -> list[dict[str, Any]]:
    """The records by iteration, without cut lines. Of iterations done twice, the later stands."""
    try:
        lines = run.metrics_file.read_bytes().splitlines()
    except FileNotFoundError:
        return []
    records = {}
    for line in lines:
        try:
            record = json.loads(line)
            key = (int(record["iteration"]), record["phase"] != "train", int(record.get("net", 0)))
        except (ValueError, TypeError, KeyError, OverflowError):
            continue
        records[key] = record
    return [records[key] for key in sorted(records)]
