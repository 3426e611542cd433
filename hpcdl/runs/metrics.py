"""metrics.jsonl: one JSON record a line, appended by rank 0 and read by anyone at any time."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from hpcdl.base.errors import HpcdlError
from hpcdl.runs.directory import RunDir

Record = dict[str, Any]

# What places a record. Every other key that holds a number is a measurement.
PLACE_KEYS = ("attempt", "iteration", "phase", "net", "time", "max_iter")
_LARGEST_ITERATION = 2**53
_decode = msgspec.json.Decoder().decode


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


def finite(value: object) -> float | None:
    """The number that a field holds, if it holds one."""
    if type(value) is float:
        return value if math.isfinite(value) else None
    return float(value) if type(value) is int and value.bit_length() < 1000 else None


def read(run: RunDir) -> list[Record]:
    """The records by iteration. Of iterations done twice, the later stands."""
    try:
        lines = run.metrics_file.read_bytes().splitlines()
    except FileNotFoundError:
        return []
    records = {}
    for record in parse(lines):
        phase, net = record["phase"], finite(record.get("net")) or 0
        records[record["iteration"], phase != "train", phase, net] = record
    return [records[key] for key in sorted(records)]


def parse(lines: Iterable[bytes]) -> Iterator[Record]:
    """Cut lines, and others that are no record, are passed over."""
    for line in lines:
        try:
            try:
                record = _decode(line)
            except ValueError:
                record = json.loads(line)  # slower, but it takes the NaN that Python writes
            if type(record["iteration"]) is not int:
                record["iteration"] = int(record["iteration"])
            if type(record["phase"]) is str and abs(record["iteration"]) < _LARGEST_ITERATION:
                yield record
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            continue
