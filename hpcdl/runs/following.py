"""Bounded reads of the files that grow while a run works: its metrics and its log."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from hpcdl.runs.directory import RunDir
from hpcdl.runs.metrics import Record, parse

READ_BYTES = 4 << 20  # at a time, and so the longest line
_RECENT_BYTES = 8 << 10
_TEST_SEARCH_BYTES = 1 << 20


class MetricsCursor:
    """Hands out each record once, in the order written."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._inode = 0
        self.position = 0
        self.size = 0
        self.has_more = False

    def was_rewritten(self) -> bool:
        with _opened(self._run, self._run.metrics_file) as (_, inode, size):
            return self.position > 0 and (inode != self._inode or size < self.position)

    def read(self) -> list[Record]:
        """The next READ_BYTES. A half-written last line is left for a later call."""
        with _opened(self._run, self._run.metrics_file) as (file, self._inode, self.size):
            file.seek(self.position)
            block = file.read(READ_BYTES)
        self.has_more = len(block) == READ_BYTES
        *lines, rest = block.split(b"\n")
        if (self.has_more and not lines) or any(parse([rest])):
            lines, rest = [*lines, rest], b""
        self.position += len(block) - len(rest)
        return list(parse(lines))


def recent_records(run: RunDir) -> list[Record]:
    """The last few dozen records, and before them the latest test if that is not among them."""
    records = list(parse(_tail(run, run.metrics_file, _RECENT_BYTES).split(b"\n")))
    if any(map(is_main_test, records)) and any(record["phase"] == "train" for record in records):
        return records
    lines = _tail(run, run.metrics_file, _TEST_SEARCH_BYTES).split(b"\n")
    tests = filter(is_main_test, parse(line for line in reversed(lines) if b'"test"' in line))
    return [*filter(None, [next(tests, None)]), *parse(lines[-40:])]


def is_main_test(record: Record) -> bool:
    return record["phase"] == "test" and not record.get("net")


def log_tail(run: RunDir, most_bytes: int) -> str:
    """The job's log or, if the job never got as far as writing one, the scheduler's."""
    tail = _tail(run, run.job_log, most_bytes) or _tail(run, run.scheduler_log, most_bytes)
    if len(tail) == most_bytes:
        tail = tail.partition(b"\n")[2] or tail
    return tail.decode(errors="replace")


def change_marks(run: RunDir) -> tuple[int, ...]:
    """Differs once the run was submitted, started, ended or cancelled: each adds a file."""
    return tuple(map(_modified_ns, (run.path, run.leases, run.attempts, run.logs)))


def is_inside(run: RunDir, path: Path) -> bool:
    """False for a link that leads out of the run directory."""
    return os.path.realpath(path).startswith(os.path.realpath(run.path) + os.sep)


def _tail(run: RunDir, path: Path, most_bytes: int) -> bytes:
    with _opened(run, path) as (file, _, size):
        file.seek(max(0, size - most_bytes))
        return file.read(most_bytes)


@contextmanager
def _opened(run: RunDir, path: Path) -> Iterator[tuple[BinaryIO, int, int]]:
    """The file, its inode and its size. Anything but a plain file of the run's reads as empty."""
    descriptor = None
    with suppress(OSError):  # opened anew each time, so that NFS shows what was added
        if os.path.isfile(path) and is_inside(run, path):
            descriptor = os.open(os.path.realpath(path), os.O_RDONLY | os.O_NOFOLLOW)
    if descriptor is None:
        yield BytesIO(), 0, 0
        return
    with open(descriptor, "rb") as file:
        found = os.fstat(descriptor)
        yield file, found.st_ino, found.st_size


def _modified_ns(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0
