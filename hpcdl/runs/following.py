"""Bounded reads of the files that grow while a run works: its metrics and its log."""

import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from hpcdl.runs.directory import RunDir
from hpcdl.runs.metrics import Record, parse

READ_BYTES = 4 << 20  # at a time, and so the longest line
_RECENT_BYTES = 8 << 10
_RECENT_LINES = 80  # of each kind: a script may log every metric in a record of its own
_TEST_SEARCH_BYTES = 1 << 20
_COMPARED_BYTES = 4 << 10

TEST_PHASES = ("test", "val", "valid", "validation", "eval", "evaluation")


class MetricsCursor:
    """Hands out each record once, in the order written. It can follow other JSON Lines too."""

    def __init__(
        self,
        run: RunDir,
        path: Path | None = None,
        parse: Callable[[Iterable[bytes]], Iterator[Record]] = parse,
    ) -> None:
        self._run, self._path, self._parse = run, path or run.metrics_file, parse
        self._inode = 0
        self._first_bytes = self._last_bytes = b""
        self.position = 0
        self.size = 0
        self.has_more = False

    @property
    def mark(self) -> str:
        """Tells what has been read from another file's content of the same length."""
        return f"{self.position}.{zlib.crc32(self._first_bytes + self._last_bytes)}"

    @property
    def fraction_read(self) -> float:
        return self.position / max(self.size, self.position + 1) if self.has_more else 1.0

    def was_rewritten(self) -> bool:
        """A file that is written afresh may keep its inode, and soon be as long as before."""
        with _opened(self._run, self._path) as (file, inode, _):
            first = file.read(len(self._first_bytes))
            file.seek(self.position - len(self._last_bytes))
            found = inode, first, file.read(len(self._last_bytes))
        return self.position > 0 and found != (self._inode, self._first_bytes, self._last_bytes)

    def read(self) -> list[Record]:
        """The next READ_BYTES. A half-written last line is left for a later call."""
        with _opened(self._run, self._path) as (file, self._inode, self.size):
            file.seek(self.position)
            block = file.read(READ_BYTES)
        self.has_more = len(block) == READ_BYTES
        *lines, rest = block.split(b"\n")
        if (self.has_more and not lines) or any(self._parse([rest])):
            lines, rest = [*lines, rest], b""
        taken = block[: len(block) - len(rest)]
        self.position += len(taken)
        self._first_bytes += taken[: _COMPARED_BYTES - len(self._first_bytes)]
        self._last_bytes = (self._last_bytes + taken[-_COMPARED_BYTES:])[-_COMPARED_BYTES:]
        return list(self._parse(lines))


def recent_records(run: RunDir) -> list[Record]:
    """The last few dozen records, and before them the latest tests if those are not among them."""
    tail = _tail(run, run.metrics_file, _RECENT_BYTES)
    records = list(parse(tail.split(b"\n")))
    tested_at = {record["iteration"] for record in records if is_main_test(record)}
    has_both = len(tested_at) > 1 and any(record["phase"] == "train" for record in records)
    if has_both or len(tail) < _RECENT_BYTES:  # with two tests in it, the later one is whole
        return records
    earlier, *lines = _tail(run, run.metrics_file, _TEST_SEARCH_BYTES).rsplit(b"\n", _RECENT_LINES)
    has_steps = any(b'"train"' in line for line in lines)
    words = (b"test", b"val", *([] if has_steps else [b'"train"']))
    found = {
        start: line
        for word in words
        for start, line in islice(_lines_with(word, earlier), _RECENT_LINES)
    }
    return list(parse([*(found[start] for start in sorted(found)), *lines]))


def records_naming(run: RunDir, name: str) -> Iterator[Record]:
    """Every record that holds `name`, and perhaps others, the newest first. It reads lazily."""
    word = max(re.findall(r"[A-Za-z0-9_]+", name), key=len, default="").encode()  # never escaped
    with _opened(run, run.metrics_file) as (file, _, end):
        size, rest = _RECENT_BYTES, b""
        while end:
            start = file.seek(max(0, end - size))
            block = file.read(end - start) + rest[:READ_BYTES]
            rest, _, block = block.partition(b"\n") if start else (b"", b"", block)
            yield from parse(line for _, line in _lines_with(word or b"{", block))
            end, size = start, min(8 * size, READ_BYTES)


def is_main_test(record: Record) -> bool:
    return record["phase"].lower() in TEST_PHASES and not record.get("net")


def metrics_stamp(run: RunDir) -> tuple[int, int]:
    """The file's size and time."""
    try:
        found = run.metrics_file.stat()
    except OSError:
        return 0, 0
    return found.st_size, found.st_mtime_ns


def logged_ranks(run: RunDir) -> list[int]:
    """Those that have printed something."""
    names = (re.fullmatch(r"rank([0-9]+)\.log", path.name) for path in run.logs.glob("rank*.log"))
    return sorted(int(name[1]) for name in names if name)


def log_tail(run: RunDir, most_bytes: int, rank: int | None = None) -> str:
    """A rank's log, or the job's or, if the job never got as far as one, the scheduler's."""
    if rank is None:
        tail = _tail(run, run.job_log, most_bytes) or _tail(run, run.scheduler_log, most_bytes)
    else:
        tail = _tail(run, run.rank_log(rank), most_bytes)
    if len(tail) == most_bytes:
        tail = tail.partition(b"\n")[2] or tail
    return tail.decode(errors="replace")


def change_marks(run: RunDir) -> tuple[int, ...]:
    """Differs once the run was submitted, started, ended or cancelled: each adds a file."""
    return tuple(map(_modified_ns, (run.path, run.leases, run.attempts, run.logs)))


def is_inside(run: RunDir, path: Path) -> bool:
    """False for a link that leads out of the run directory."""
    return os.path.realpath(path).startswith(os.path.realpath(run.path) + os.sep)


def _lines_with(word: bytes, block: bytes) -> Iterator[tuple[int, bytes]]:
    """Each with where it starts, the last first."""
    start = len(block)
    while (found := block.rfind(word, 0, start)) >= 0:
        start, end = block.rfind(b"\n", 0, found) + 1, block.find(b"\n", found)
        yield start, block[start : end if end >= 0 else None]


def _tail(run: RunDir, path: Path, most_bytes: int) -> bytes:
    with _opened(run, path) as (file, _, size):
        file.seek(max(0, size - most_bytes))
        return file.read(most_bytes)


@contextmanager
def _opened(run: RunDir, path: Path) -> Iterator[tuple[BinaryIO, int, int]]:
    """The file, its inode and its size. Anything but a plain file of the run's reads as empty."""
    descriptor = None
    with suppress(OSError):  # opened anew each time, so that NFS shows what was added
        is_direct = path.parent == run.path and not os.path.islink(path)  # spares many lookups
        if os.path.isfile(path) and (is_direct or is_inside(run, path)):
            real = path if is_direct else os.path.realpath(path)
            descriptor = os.open(real, os.O_RDONLY | os.O_NOFOLLOW)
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
