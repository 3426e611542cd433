"""Where an attempt shows its ranks' output, beside the run's logs."""

import io
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TextIO

from hpcdl.runs.directory import RunDir

# prefixed: a user's command. plain: hpcdl's own ranks, where rank 0 speaks for the job.
# progress: the same, but all on stderr, because the caller prints the result.
Style = Literal["prefixed", "plain", "progress"]


@dataclass(frozen=True)
class Console:
    stdout: TextIO
    stderr: TextIO
    style: Style = "prefixed"

    @property
    def terminal_width(self) -> int | None:
        """That of the terminal on which rank 0 may draw, if there is one."""
        if self.style == "prefixed" or not self.stderr.isatty():
            return None
        return os.get_terminal_size(self.stderr.fileno()).columns or 80

    def write(self, stream: str, data: bytes) -> None:
        file = self.stdout if stream == "stdout" and self.style != "progress" else self.stderr
        with suppress(OSError):
            try:
                while data:
                    data = data[os.write(file.fileno(), data) :]
            except io.UnsupportedOperation:  # a caller's stream in memory
                file.write(data.decode(errors="replace"))


def own_console(style: Style, run: RunDir | None = None) -> Console | None:
    """This process's, unless a job script has already sent that to the run's log."""
    with suppress(OSError):
        if run and os.path.samestat(os.fstat(sys.stdout.fileno()), run.job_log.stat()):
            return None
    return Console(sys.stdout, sys.stderr, style)
