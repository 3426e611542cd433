"""A process beside each agent, so that ranks share its fate even when it is killed outright.

Ranks have sessions of their own, out of reach of signals sent to the job's process group. The
guard kills them when the agent goes, and suspends them while the agent is suspended.
"""

import json
import os
import select
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from typing import NoReturn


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


def process_state(pid: int) -> str:
    """R, S, D, T (stopped) and so on; empty if unknown."""
    fields = _stat(pid)
    return fields[0] if fields else ""


def family(leaders: list[int]) -> list[int]:
    """The processes in these sessions, and their descendants that have left them."""
    pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
    stats = {pid: fields for pid in pids if (fields := _stat(pid))}
    members = [pid for pid, fields in stats.items() if int(fields[3]) in leaders]
    for member in members:  # grows as it goes
        members += [
            p for p, fields in stats.items() if int(fields[1]) == member and p not in members
        ]
    return members


def signal_sessions(leaders: list[int], number: int) -> None:
    for target in [*family(leaders), *(-leader for leader in leaders)]:
        with suppress(OSError):
            os.kill(target, number)


def _stat(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []


def _watch(agent: int) -> NoReturn:
    told, suspended = b"", False

    def entries(kind: bytes) -> list[bytes]:
        return [entry[1:] for entry in told.split(b"\0") if entry.startswith(kind)]

    while True:
        if select.select([0], [], [], 1)[0]:
            if not (more := os.read(0, 4096)):
                break
            told += more
        if suspended != (process_state(agent) == "T"):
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
