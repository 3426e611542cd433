"""Letting the agent ask for this process's stack, with no ptrace and no port.

A thread answers requests on a named pipe. WAKE starts it, so a process that nobody asks has none.
If the interpreter is too stuck to run it, DUMP has faulthandler write the stack.
"""

from __future__ import annotations

import _thread
import faulthandler
import os
import signal

from . import probe

WAKE = signal.SIGURG  # harmless to a process with no handler
DUMP = getattr(signal, "SIGRTMIN", 0) + 9
DUMP_FILE = "dump"

_answering: set[int] = set()
_main_thread = _thread.get_ident()


def pipe_name(pid: int) -> str:
    return f"{pid}.ask"


def accept() -> None:
    if not (dump := probe.path(DUMP_FILE)):
        return
    try:
        signal.signal(WAKE, lambda *_: keep_answering())
        if hasattr(signal, "SIGRTMIN"):
            descriptor = os.open(dump, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            faulthandler.register(DUMP, descriptor, all_threads=True)
    except (OSError, ValueError):  # no scratch space, or an embedded Python
        return


def keep_answering() -> None:
    pid = os.getpid()
    if pid in _answering or not (pipe := probe.path(pipe_name(pid))):
        return
    _answering.add(pid)
    try:
        os.mkfifo(pipe, 0o600)
        # Not a threading.Thread, which the script would find among its own.
        _thread.start_new_thread(_answer, (os.open(pipe, os.O_RDWR),))
    except (OSError, RuntimeError):
        return


def _answer(pipe: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the script's
    try:
        while request := os.read(pipe, 4096).split():
            from .stack_sampling import reply

            reply(request[-2].decode(), float(request[-1]), _main_thread)
    except OSError:  # the script has closed every descriptor
        return
