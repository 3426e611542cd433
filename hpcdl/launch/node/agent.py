"""The wrapper around the ranks: `python -m hpcdl.launch.node.agent TICKET IDENTITY`.

The scheduler's launcher starts one per node; mpirun starts one per rank. It pins and starts
its ranks, and relays their output and exits to the supervisor. When that goes, so do they.
"""

import json
import os
import select
import signal
import socket
import sys
from pathlib import Path

import msgspec

from hpcdl.base.errors import HpcdlError, reported_errors
from hpcdl.base.processes import machine_id, oom_kills, signal_sessions
from hpcdl.launch import messages
from hpcdl.launch.channel import Channel
from hpcdl.launch.messages import Order, Ticket
from hpcdl.launch.node.claims import Claims
from hpcdl.launch.node.cpus import allowed_cpus
from hpcdl.launch.node.guard import Guard
from hpcdl.launch.node.preparation import prepare_node, unpack_archive
from hpcdl.launch.node.process import RankProcess
from hpcdl.launch.signals import SignalInbox, caught_signals
from hpcdl.rank.environment import SCRATCH


class Agent:
    def __init__(self, channel: Channel[Order], guard: Guard) -> None:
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
                    self.channel.send(messages.Signalled(number))
            for pipe in ready & pipes.keys():
                self._relay(pipes[pipe], pipe)
            self._report_exits()
            if self.channel.fileno() in ready:
                if (orders := self.channel.receive()) is None:
                    return
                for order in orders:
                    try:
                        self._obey(order)
                    except (HpcdlError, OSError) as error:
                        self.channel.send(messages.OrderFailed(str(error)))

    def kill_ranks(self) -> None:
        signal_sessions([child.pid for child in self.running.values()], signal.SIGKILL)

    def _obey(self, order: Order) -> None:
        match order:
            case messages.SetEnvironment():
                os.environ.update(order.variables)
                for name in order.unset:
                    os.environ.pop(name, None)
            case messages.PrepareNode():
                self.channel.send(self._prepare(order))
            case messages.StartRank():
                environment, cwd = {**os.environ, **order.environment}, os.path.abspath(order.cwd)
                child = RankProcess(order.command, environment, cwd, order.cpus, self.guard)
                self.running[order.rank] = child
            case messages.SignalRanks():
                for child in self.running.values():
                    child.signal(order.number)
            case messages.DumpStacks():
                for rank, child in self.running.items():
                    self.channel.send(messages.DumpingStack(rank, child.dump_stacks()))
            case messages.Dismiss():
                self.dismissed = True

    def _prepare(self, order: messages.PrepareNode) -> messages.NodePrepared:
        node = prepare_node(order, self.channel.socket.getsockname()[0], self.claims)
        if order.archive:
            import tempfile

            folder = Path(tempfile.mkdtemp(prefix="hpcdl-", dir=node.environment[SCRATCH]))
            self.guard.remove_at_exit(folder)
            node.environment |= unpack_archive(Path(order.archive), folder)
        return node

    def _relay(self, rank: int, pipe: int) -> bool:
        streams = self.running[rank].streams
        try:
            data = os.read(pipe, 1 << 16)
        except BlockingIOError:
            return False
        if data:
            self.channel.send(messages.RankOutput(rank, streams[pipe], data))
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
                self.channel.send(messages.RankExited(rank, code, out_of_memory))


def connect(ticket: Ticket) -> Channel[Order]:
    problems = []
    for address in ticket.addresses:
        try:
            connection = socket.create_connection((address, ticket.port), timeout=10)
            return Channel(connection, Order, ticket.dead_node_seconds)
        except OSError as error:
            problems.append(f"{address}:{ticket.port} ({error.strerror or error})")
    raise HpcdlError(f"{os.uname().nodename} cannot reach the first node at {', '.join(problems)}.")


def main(ticket_file: str, identity: str, guard: Guard, signals: SignalInbox) -> None:
    ticket = msgspec.convert(json.loads(Path(ticket_file).read_text()), Ticket)
    index = int(os.environ.get(identity, identity))
    agent = Agent(connect(ticket), guard)
    hardware = f"{machine_id()} {sorted(allowed_cpus())}"
    host = os.uname().nodename
    agent.channel.send(
        messages.Hello(token=ticket.token, index=index, hardware=hardware, host=host)
    )
    if ticket.recovery and index == ticket.witness:
        # Left to the guard: if the first node goes down, the launcher may kill us at once.
        guard.run_at_exit([*ticket.recovery, agent.channel.peer_address, str(ticket.port)])
    try:
        agent.serve(signals)
    finally:
        agent.kill_ranks()
    if agent.dismissed:
        guard.run_at_exit([])


if __name__ == "__main__":
    own_guard = Guard()  # first: it is a fork, and must not have our handlers
    with reported_errors(), caught_signals(signal.SIGCHLD) as inbox:
        main(sys.argv[1], sys.argv[2], own_guard, inbox)
        os._exit(0)  # nothing is buffered, and the run would wait for Python to take itself apart
