"""Keeping SIGINT and SIGTERM from mpirun and its daemons.

A scheduler that preempts a job signals every process of it, and these would then end the ranks in
the middle of their checkpoint. They set handlers, so the signals are blocked and not ignored.
Run with NAME=VALUE PROGRAM ARGUMENTS, this file starts a daemon so, with that variable set.
It must import only the standard library.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def held_back() -> Iterator[None]:
    """Programs that this thread starts meanwhile keep the signals blocked."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def main(variable: str, *command: str) -> None:
    name, _, value = variable.partition("=")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        with held_back():
            os.execvpe(command[0], command, {**os.environ, name: value})
    except OSError as error:
        sys.exit(f"cannot run {command[0]} on {os.uname().nodename}: {error.strerror}")


if __name__ == "__main__":
    main(*sys.argv[1:])
