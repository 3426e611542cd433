"""The lines that a job's ranks have begun and not ended, such as progress bars, for `logs`."""

import math
import time
from contextlib import suppress

from hpcdl.runs.directory import RunDir

REPEAT_SECONDS = 5.0  # between a bar's states, when the log is followed


class UnfinishedLines:
    def __init__(self, run: RunDir, rank: int | None) -> None:
        self._file, self._prefix = (
            run.unfinished_lines_file,
            b"" if rank is None else b"[rank %d] " % rank,
        )
        self._shown: set[bytes] = set()
        self._shown_at = -math.inf

    def take_new(self, log_end: bytes) -> list[bytes]:
        """Those that have changed, and are not what the log ends with."""
        lines: list[bytes] = []
        if time.monotonic() - self._shown_at >= REPEAT_SECONDS:
            with suppress(OSError):
                lines = self._file.read_bytes().splitlines(keepends=True)
        own = [line.removeprefix(self._prefix) for line in lines if line.startswith(self._prefix)]
        if new := [line for line in own if line not in self._shown and line not in log_end]:
            self._shown, self._shown_at = set(own), time.monotonic()
        return new
