"""A process beside each agent, so that ranks share its fate even when it is killed outright.

Ranks have sessions of their own, out of reach of signals sent to the job's process group. The
guard kills them when the agent goes, and suspends them while the agent is suspended.
"""

import json
import os
import select
import shutil
import signal
from pathlib import Path
from typing import NoReturn

from hpcdl.base.processes import is_stopped, signal_sessions


class Guard:
    def __init__(self) -> None:
        agent = os.getpid()
        reader, self._writer = os.pipe()
        if os.fork() == 0:
            try:
                os.setsid()
                os.dup2(reader, 0)
                os.closerange(1, 1024)
                _watch(agent)
            finally:
                os._exit(0)
        os.close(reader)

    def watch_session(self, leader: int) -> None:
        os.write(self._writer, b"s%d\0" % leader)

    def remove_at_exit(self, folder: Path) -> None:
        os.write(self._writer, b"f" + os.fsencode(folder) + b"\0")

    def run_at_exit(self, command: list[str]) -> None:
        """Replaces any command given before; an empty one means none."""
        os.write(self._writer, b"c" + json.dumps(command).encode() + b"\0")


def _watch(agent: int) -> NoReturn:
    told, suspended = b"", False

    def entries(kind: bytes) -> list[bytes]:
        return [entry[1:] for entry in told.split(b"\0") if entry.startswith(kind)]

    while True:
        if select.select([0], [], [], 1)[0]:
            if not (more := os.read(0, 4096)):
                break
            told += more
        if suspended != is_stopped(agent):
            suspended = not suspended
            number = signal.SIGSTOP if suspended else signal.SIGCONT
            signal_sessions([int(leader) for leader in entries(b"s")], number)
    signal_sessions([int(leader) for leader in entries(b"s")], signal.SIGKILL)
    for folder in entries(b"f"):
        shutil.rmtree(folder, ignore_errors=True)
    if command := json.loads([b"[]", *entries(b"c")][-1]):
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            os.set_inheritable(descriptor, True)
        os.execv(command[0], command)
    os._exit(0)
