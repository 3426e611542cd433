"""The supervisor's side of the agents: starting them, admitting them, and ending them."""

import hmac
import json
import os
import resource
import select
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from hpcdl.base.errors import HpcdlError
from hpcdl.base.files import write_text
from hpcdl.launch import network
from hpcdl.launch.channel import Channel, host_answers
from hpcdl.launch.context import Context
from hpcdl.launch.messages import Dismiss, Hello, Order, Report, Ticket
from hpcdl.launch.placement import Node
from hpcdl.launch.starters import commands as starters
from hpcdl.schedulers import variables

EXIT_WAIT_SECONDS = 2.0


@dataclass(frozen=True)
class Lost:
    address: str


@dataclass(frozen=True)
class LauncherOutput:
    text: str


Event = Report | Lost | LauncherOutput


class Connections:
    """An agent's index is its node's, or under mpirun its rank."""

    def __init__(self, context: Context) -> None:
        part, run = context.slice, context.run
        self.channels: dict[int, Channel[Report]] = {}
        self.hardware: dict[int, str] = {}
        self.launchers: list[subprocess.Popen[bytes]] = []
        self._context, self._slice, self._run = context, part, run
        self._one_per_rank = starters.uses_mpirun(context)
        self.count = part.size if self._one_per_rank else len(part.nodes)
        self._token = os.urandom(16).hex()
        self._ticket = run.path / f".ticket-{os.urandom(4).hex()}"
        self._found_on: dict[int, str] = {}
        self._strangers: list[Channel[Report]] = []
        self._listener = socket.socket()
        self._port = 0
        self._output, self._output_writer = os.pipe()

    def of_rank(self, rank: int) -> int:
        nodes = self._slice.nodes
        return (
            rank if self._one_per_rank else next(i for i, n in enumerate(nodes) if rank in n.ranks)
        )

    def node_of(self, index: int) -> Node:
        return next(node for node in self._slice.nodes if self.of_rank(node.ranks[-1]) >= index)

    def start(self, recovery: Sequence[str]) -> None:
        """`recovery` is run on the second node if the first, where we are, goes down."""
        context, part = self._context, self._slice
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft < (needed := 2 * part.size + 256):  # a socket and a log for each rank
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))
        far = [node for node in part.nodes if not network.is_this_host(node.host.name)]
        addresses = network.own_addresses(
            [node.host.name for node in far], context.job.site.interface
        )
        self._listener.close()
        self._listener = network.listen(addresses)
        self._port = self._listener.getsockname()[1]
        ticket = Ticket(
            addresses=addresses,
            port=self._port,
            token=self._token,
            dead_node_seconds=context.timers.dead_node,
            witness=self.of_rank(far[0].ranks[0]) if far else None,
            recovery=list(recovery),
        )
        # In a file that only this user can read: anyone can read a command line.
        with open(os.open(self._ticket, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(msgspec.to_builtins(ticket), file)
        hostfile = (part.hostfile or self._run.hostfile(part.size)).absolute()
        write_text(hostfile, "".join(f"{n.host.login}\n" * len(n.ranks) for n in part.nodes))
        for command in starters.agent_commands(context, self._ticket, hostfile):
            self._spawn(command)

    def _spawn(self, command: list[str]) -> None:
        try:
            launcher = subprocess.Popen(
                command,
                cwd=self._run.path,  # the user's folder may shadow a module of Python's own
                env=starters.launcher_environment(self._context),
                stdin=subprocess.DEVNULL,
                stdout=self._output_writer,
                stderr=self._output_writer,
                # A launcher would answer a warning signal by killing the ranks. An agent
                # stays in the job's process group, where the scheduler can suspend it.
                start_new_session=command[:3] != variables.own_python()[:3],
            )
        except OSError as error:
            raise HpcdlError(f"cannot run the launcher {command[0]}: {error.strerror}.") from None
        self.launchers.append(launcher)

    def broadcast(self, order: Order) -> None:
        for channel in self.channels.values():
            channel.send(order)

    def events(self, seconds: float, *, wake: int) -> Iterator[tuple[int, Event]]:
        """What the agents say within the time, and what becomes of them and their launchers."""
        channels = {channel.fileno(): index for index, channel in self.channels.items()}
        strangers = {channel.fileno(): channel for channel in self._strangers}
        poller = select.poll()
        for descriptor in [wake, self._output, self._listener.fileno(), *channels, *strangers]:
            if descriptor >= 0:
                poller.register(descriptor, select.POLLIN)
        for descriptor, _ in poller.poll(seconds * 1000):
            if descriptor == self._output:
                text = os.read(descriptor, 1 << 16).decode(errors="replace")
                yield -1, LauncherOutput(text)
            elif descriptor == self._listener.fileno():
                with suppress(OSError):
                    connection, patience = (
                        self._listener.accept()[0],
                        self._context.timers.dead_node,
                    )
                    self._strangers.append(Channel(connection, Report, patience))
            elif descriptor in strangers:
                yield from self._admit(strangers[descriptor])
            elif descriptor in channels:
                index = channels[descriptor]
                messages = self.channels[index].receive()
                if messages is None:
                    lost = self.channels.pop(index)
                    lost.socket.close()
                    yield index, Lost(lost.peer_address)
                yield from ((index, message) for message in messages or [])

    def _admit(self, channel: Channel[Report]) -> Iterator[tuple[int, Event]]:
        if (messages := channel.receive()) == []:
            return
        self._strangers.remove(channel)
        hello = messages[0] if messages else None
        if not (
            isinstance(hello, Hello) and hmac.compare_digest(ascii(hello.token), ascii(self._token))
        ):
            channel.socket.close()
            return
        index = hello.index
        self.channels[index], self.hardware[index] = channel, hello.hardware
        self._found_on[index] = hello.host.partition(".")[0]
        if len(self.hardware) == self.count:
            self._stop_listening()
            if self._one_per_rank and channel.peer_address == network.LOOPBACK:
                from hpcdl.launch.starters.loopback import confine_listeners

                confine_listeners(self.launchers[0].pid)
        yield from ((index, message) for message in messages or [])

    def check_placement(self) -> None:
        """A launcher that put two nodes' ranks on one of them would only make the job slow."""
        meant = {index: self.node_of(index).host.name.partition(".")[0] for index in self._found_on}
        for index, found in self._found_on.items():
            is_alias = network.is_this_host(self.node_of(index).host.name)
            if found != meant[index] and found in meant.values() and not is_alias:
                raise HpcdlError(
                    f"the launcher started {meant[index]}'s ranks on {found}. "
                    "Try --engine torch, or set mpirun_arguments in the site profile."
                )

    def is_reachable(self, address: str) -> bool:
        return host_answers(address, self._port)

    def _stop_listening(self) -> None:
        self._listener.close()
        self._ticket.unlink(missing_ok=True)

    def close(self) -> None:
        self.broadcast(Dismiss())
        self._stop_listening()
        never_arrived = len(self.hardware) < self.count
        for number in (0, signal.SIGTERM, signal.SIGKILL)[never_arrived:]:
            give_up = time.monotonic() + EXIT_WAIT_SECONDS / (1 + bool(number))
            for launcher in self.launchers:
                if number:
                    launcher.send_signal(number)
            while time.monotonic() < give_up and any(one.poll() is None for one in self.launchers):
                time.sleep(0.005)
        for channel in [*self.channels.values(), *self._strangers]:
            channel.socket.close()
        os.close(self._output)
        os.close(self._output_writer)
