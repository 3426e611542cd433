"""A process between each agent and its ranks, so that nothing outlives the job.

It has a session of its own, out of reach of signals sent to the job's process group. It starts
the ranks, and so inherits every daemon that they leave. It kills them all when the agent goes,
and suspends them while the agent is suspended. If it is killed itself, the agent inherits them.
"""

import itertools
import json
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from hpcdl.base.processes import is_stopped, signal_sessions
from hpcdl.launch.node import descendants
from hpcdl.launch.signals import STOP_SIGNALS, SignalInbox, caught_signals
from hpcdl.rank.environment import HEARTBEAT_FD

_LENGTH = struct.Struct("Q")
_EXIT = struct.Struct("ii")  # a process id and its exit code


class GuardLostError(Exception):
    pass


class Start(Struct, tag=True):
    """It comes with three descriptors: stdout, stderr and the heartbeat."""

    command: list[str]
    environment: dict[str, str]
    cwd: str
    cpus: list[int]


class _Signal(Struct, tag=True):
    pid: int
    number: int


class _KillAll(Struct, tag=True):
    pass


class _RemoveAtExit(Struct, tag=True):
    folder: str


class _RunAtExit(Struct, tag=True):
    command: list[str]
    environment: dict[str, str]


_Request = Start | _Signal | _KillAll | _RemoveAtExit | _RunAtExit


class Guard:
    """The agent's side."""

    def __init__(self) -> None:
        agent = os.getpid()
        descendants.adopt_orphans()
        self._socket, far = socket.socketpair()
        self._exits, exits = os.pipe()
        # A scheduler's warning reaches every process, and the ranks need a guard until they end.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        if os.fork() == 0:
            try:
                _detach(keep=[far.fileno(), exits, *_hydra_socket()])
                with caught_signals(signal.SIGCHLD) as signals:
                    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # mpirun's shield ends here
                    _Keeper(agent, far, exits).serve(signals)
            finally:
                os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        far.close()
        os.close(exits)

    def fileno(self) -> int:
        """Readable when `exits` has something to say."""
        return self._exits

    def exits(self) -> dict[int, int]:
        """The exit codes of started processes, by their ids."""
        if not (data := os.read(self._exits, 512 * _EXIT.size)):
            raise GuardLostError
        return dict(_EXIT.iter_unpack(data))

    def start(self, request: Start, descriptors: Sequence[int]) -> int:
        """Returns the process id, or raises OSError as Popen would."""
        if isinstance(reply := self._ask(request, descriptors), list):
            raise OSError(*reply)
        return msgspec.convert(reply, int)

    def signal(self, pid: int, number: int) -> None:
        self._ask(_Signal(pid, number))

    def kill_all(self) -> None:
        try:
            self._ask(_KillAll())
        except GuardLostError:
            descendants.kill_descendants()

    def remove_at_exit(self, folder: Path) -> None:
        self._ask(_RemoveAtExit(str(folder)))

    def run_at_exit(self, command: list[str], environment: Mapping[str, str]) -> None:
        """Replaces any command given before; an empty one means none."""
        self._ask(_RunAtExit(command, dict(environment)))

    def _ask(self, request: _Request, descriptors: Sequence[int] = ()) -> object:
        try:
            _send(self._socket, msgspec.to_builtins(request), descriptors)
            return _receive(self._socket)[0]
        except (OSError, EOFError):
            raise GuardLostError from None


class _Keeper:
    """The guard's side."""

    def __init__(self, agent: int, connection: socket.socket, exits: int) -> None:
        self._agent, self._socket, self._exits = agent, connection, exits
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._sessions: list[int] = []
        self._folders: list[str] = []
        self._last = _RunAtExit([], {})
        descendants.adopt_orphans()

    def serve(self, signals: SignalInbox) -> None:
        try:
            with suppress(OSError, EOFError):  # the agent has gone
                self._follow_agent(signals)
        finally:
            self._kill_all()
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
        if command := self._last.command:
            for descriptor in _hydra_socket():
                os.close(descriptor)
            os.execve(command[0], command, self._last.environment)

    def _follow_agent(self, signals: SignalInbox) -> None:
        suspended, look_at = False, time.monotonic() + 1
        while True:
            ready = select.select([self._socket.fileno(), signals.fileno()], [], [], 1)[0]
            signals.take()
            for pid, code in descendants.reap()[0].items():
                if process := self._running.pop(pid, None):
                    process.returncode = code
                    os.write(self._exits, _EXIT.pack(pid, code))
            if self._socket.fileno() in ready:
                request, descriptors = _receive(self._socket)
                _send(self._socket, self._obey(msgspec.convert(request, _Request), descriptors))
            if time.monotonic() >= look_at:
                look_at = time.monotonic() + 0.9
                if suspended != is_stopped(self._agent):
                    suspended = not suspended
                    descendants.signal_descendants(signal.SIGSTOP if suspended else signal.SIGCONT)

    def _obey(self, request: _Request, descriptors: list[int]) -> object:
        match request:
            case Start():
                try:
                    return self._start(request, *descriptors)
                except OSError as error:
                    return [error.errno, error.strerror, error.filename]
                except (ValueError, subprocess.SubprocessError) as error:
                    return [0, str(error), None]
                finally:
                    for descriptor in descriptors:
                        os.close(descriptor)
            case _Signal() if request.pid in self._running:  # not reaped, so the id is still its
                with suppress(OSError):
                    os.kill(request.pid, request.number)
            case _KillAll():
                self._kill_all()
            case _RemoveAtExit():
                self._folders.append(request.folder)
            case _RunAtExit():
                self._last = request
        return None

    def _start(self, request: Start, stdout: int, stderr: int, beat: int) -> int:
        def enter() -> None:
            descendants.end_with_parent(signal.SIGKILL)  # should we and the agent die together
            if request.cpus and hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, request.cpus)

        heartbeat = {HEARTBEAT_FD: f"{beat}:{os.fstat(beat).st_ino}"}
        process = subprocess.Popen(
            request.command,
            cwd=request.cwd,
            env=request.environment | heartbeat,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[beat, *_hydra_socket()],
            start_new_session=True,
            preexec_fn=enter,
        )
        self._running[process.pid] = process
        self._sessions.append(process.pid)
        return process.pid

    def _kill_all(self) -> None:
        if sys.platform != "linux":  # where orphans are not adopted
            signal_sessions(self._sessions, signal.SIGKILL)
        descendants.kill_descendants()
        self._running, self._sessions = {}, []


def _detach(*, keep: Sequence[int]) -> None:
    """A launcher waits until nothing holds the descriptors that it gave the agent."""
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {0, 1, 2} - {*keep}:
        os.dup2(nothing, descriptor)
    for below, above in itertools.pairwise([2, *sorted(keep), 1024]):
        os.closerange(max(below, 2) + 1, above)


@cache  # from before the ranks' descriptors arrive, which are inheritable
def _hydra_socket() -> list[int]:
    """MPICH and Intel MPI find their launcher through a descriptor that the agent inherited."""
    with suppress(KeyError, ValueError, OSError):
        if os.get_inheritable(descriptor := int(os.environ["PMI_FD"])):  # our own are not
            return [descriptor]
    return []


def _send(connection: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    body = json.dumps(message).encode()
    if descriptors:
        socket.send_fds(connection, [_LENGTH.pack(len(body))], descriptors)
    else:
        connection.sendall(_LENGTH.pack(len(body)))
    connection.sendall(body)


def _receive(connection: socket.socket) -> tuple[object, list[int]]:
    header, descriptors, _, _ = socket.recv_fds(connection, _LENGTH.size, 3)
    if not header:
        raise EOFError
    body, [length] = b"", _LENGTH.unpack(header)
    while len(body) < length:
        if not (more := connection.recv(length - len(body))):
            raise EOFError
        body += more
    return json.loads(body), descriptors
