"""`python shield.py PROGRAM ARGUMENTS` runs the program with SIGINT and SIGTERM held back.

A scheduler that preempts a job signals every process of it. mpirun and its daemons would then end
the ranks in the middle of their checkpoint. They set handlers, so ignoring would not do.
"""

import os
import signal
import sys

HELD_BACK = (signal.SIGINT, signal.SIGTERM)

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, HELD_BACK)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(sys.argv[1], sys.argv[1:])
    except OSError as error:
        sys.exit(f"cannot run {sys.argv[1]} on {os.uname().nodename}: {error.strerror}")
