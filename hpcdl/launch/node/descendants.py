"""A job's processes are known by descent, which no fork, session or environment changes."""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

DYING_SECONDS = 1.0  # waited for a killed process: it may be stuck in a driver, or be root's

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans() -> None:
    """From now on a descendant whose parent ends becomes our child, and not init's."""
    _prctl()(_PR_SET_CHILD_SUBREAPER, 1)


def end_with_parent(number: int) -> None:
    _prctl()(_PR_SET_PDEATHSIG, number)


def reap() -> tuple[dict[int, int], bool]:
    """The exit codes of the children that have ended, and whether there are others."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        return codes, True
    return codes, False


def signal_descendants(number: int) -> set[int]:
    """Returns those that there were."""
    import psutil

    found = set(psutil.Process().children(recursive=True))
    for process in list(found):
        with suppress(psutil.Error, OSError):
            if process.ppid() == os.getpid() and _is_not_the_jobs(process):
                found -= {process, *process.children(recursive=True)}
    for process in found:
        with suppress(psutil.Error):
            process.send_signal(number)  # psutil checks that the id has not been given to another
    return {process.pid for process in found}


def kill_descendants() -> None:
    """Again and again, because they may fork meanwhile."""
    killed: set[int] = set()
    give_up, empty_rounds = time.monotonic() + DYING_SECONDS, 0
    while reap()[1] and empty_rounds < 3 and time.monotonic() < give_up:
        found = signal_descendants(signal.SIGKILL)
        if found - killed:
            give_up = time.monotonic() + DYING_SECONDS
        killed |= found
        empty_rounds = 0 if found else empty_rounds + 1
        time.sleep(0.002)


def _is_not_the_jobs(child: "psutil.Process") -> bool:
    """One left by the shell that became this process, or a job that a rank has submitted."""
    if os.getsid(child.pid) == os.getsid(0):
        return True
    words = child.cmdline()
    if len(words) != 2 or (script := Path(words[1])).name != "job.sh":
        return False
    has_record = any(script.with_name(name).exists() for name in ("run.json", "sweep.json"))
    return script.is_absolute() and has_record


@cache
def _prctl() -> Callable[[int, int], object]:
    """Only Linux has it. Elsewhere a process is lost from sight once its parent has ended."""
    if sys.platform != "linux":
        return lambda *_: None
    import ctypes

    call = ctypes.CDLL(None).prctl
    call.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    return lambda option, value: call(option, value, 0, 0, 0)
