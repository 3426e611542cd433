"""The wrapper around the ranks: `python -m hpcdl.launch.node.agent TICKET IDENTITY`.

The scheduler's launcher starts one a node; mpirun starts one a rank. It pins and starts its
ranks, and relays their output and exits to the supervisor. When that goes, so do they.
"""

import json
import os
import select
import signal
import socket
import sys
from dataclasses import asdict
from pathlib import Path

from hpcdl.base.errors import HpcdlError, reported_errors
from hpcdl.launch.channel import Channel, Message
from hpcdl.launch.node.claims import Claims
from hpcdl.launch.node.cpus import allowed_cpus
from hpcdl.launch.node.guard import Guard, signal_sessions
from hpcdl.launch.node.preparation import prepare_node, unpack_archive
from hpcdl.launch.node.process import RankProcess, oom_kills
from hpcdl.launch.signals import SignalInbox
from hpcdl.rank.environment import SCRATCH
from hpcdl.runs.leases import machine_id

BEFORE = -1  # stands for the --before script where a rank is expected


class Agent:
    def __init__(self, channel: Channel, guard: Guard) -> None:
        self.channel = channel
        self.guard = guard
        self.claims = Claims()
        self.running: dict[int, RankProcess] = {}
        self.oom_kills_before = oom_kills()
        self.dismissed = False

    def serve(self, signals: SignalInbox) -> None:
        while not self.dismissed:
            pipes = {pipe: rank for rank, child in self.running.items() for pipe in child.streams}
            poller = select.poll()
            for descriptor in [self.channel.fileno(), signals.fileno(), *pipes]:
                poller.register(descriptor, select.POLLIN)
            ready = {descriptor for descriptor, _ in poller.poll()}
            for number in signals.take():
                if number != signal.SIGCHLD:
                    self.channel.send("signalled", number=number)
            for pipe in ready & pipes.keys():
                self._relay(pipes[pipe], pipe)
            self._report_exits()
            if self.channel.fileno() in ready:
                if (messages := self.channel.receive()) is None:
                    return
                for message in messages:
                    try:
                        getattr(self, f"_on_{message['kind']}")(message)
                    except (HpcdlError, OSError) as error:
                        self.channel.send("failed", detail=str(error))

    def kill_ranks(self) -> None:
        if self.running:
            signal_sessions([child.pid for child in self.running.values()], signal.SIGKILL)

    def _on_environment(self, message: Message) -> None:
        os.environ.update(message["variables"])
        for name in message["unset"]:
            os.environ.pop(name, None)

    def _on_prepare(self, order: Message) -> None:
        node = prepare_node(order, self.channel.socket.getsockname()[0], self.claims)
        if order["archive"]:
            import tempfile

            folder = Path(tempfile.mkdtemp(prefix="hpcdl-", dir=node.environment[SCRATCH]))
            self.guard.remove_at_exit(folder)
            node.environment |= unpack_archive(Path(order["archive"]), folder)
        self.channel.send("ready", **asdict(node))

    def _on_start(self, message: Message) -> None:
        environment = {**os.environ, **message["environment"]}
        cwd = os.path.abspath(message["cwd"])
        self.running[message["rank"]] = RankProcess(
            message["command"], environment, cwd, message["cpus"], self.guard
        )

    def _on_signal(self, message: Message) -> None:
        for child in self.running.values():
            child.signal(message["number"])

    def _on_dump(self, message: Message) -> None:
        for rank, child in self.running.items():
            self.channel.send("dumping", rank=rank, state=child.dump_stacks())

    def _on_dismiss(self, message: Message) -> None:
        self.dismissed = True

    def _relay(self, rank: int, pipe: int) -> bool:
        streams = self.running[rank].streams
        try:
            data = os.read(pipe, 1 << 16)
        except BlockingIOError:
            return False
        if data:
            self.channel.send("output", rank=rank, stream=streams[pipe], data=data.decode("latin1"))
        else:
            del streams[pipe]
            os.close(pipe)
        return bool(data)

    def _report_exits(self) -> None:
        for rank, child in list(self.running.items()):
            if (code := child.poll()) is not None:
                for pipe in list(child.streams):
                    for _ in range(64):  # bounded: a child left behind may write for ever
                        if not self._relay(rank, pipe):
                            break
                del self.running[rank]
                out_of_memory = code in (-9, 137) and oom_kills() > self.oom_kills_before
                self.channel.send("exit", rank=rank, code=code, out_of_memory=out_of_memory)


def connect(addresses: list[str], port: int) -> Channel:
    problems = []
    for address in addresses:
        try:
            return Channel(socket.create_connection((address, port), timeout=10))
        except OSError as error:
            problems.append(f"{address}:{port} ({error.strerror or error})")
    raise HpcdlError(f"{os.uname().nodename} cannot reach the first node at {', '.join(problems)}.")


def main(ticket_file: str, identity: str) -> None:
    guard = Guard()
    signals = SignalInbox(signal.SIGCHLD)
    ticket = json.loads(Path(ticket_file).read_text())
    index = int(os.environ.get(identity, identity))
    agent = Agent(connect(ticket["addresses"], ticket["port"]), guard)
    hardware = f"{machine_id()} {sorted(allowed_cpus())}"
    host = os.uname().nodename
    agent.channel.send("hello", token=ticket["token"], index=index, hardware=hardware, host=host)
    if ticket["recovery"] and index == ticket["deputy"]:
        # Left to the guard: if the first node goes down, the launcher may kill us at once.
        guard.run_at_exit([*ticket["recovery"], agent.channel.peer_address, str(ticket["port"])])
    try:
        agent.serve(signals)
    finally:
        agent.kill_ranks()
    if agent.dismissed:
        guard.run_at_exit([])


if __name__ == "__main__":
    with reported_errors():
        main(*sys.argv[1:])
    os._exit(0)  # nothing is buffered, and the run would wait for Python to take itself apart
