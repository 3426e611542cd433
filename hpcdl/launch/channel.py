"""The connection between the supervisor and an agent: one JSON object a line."""

import json
import socket
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

MAX_MESSAGE_BYTES = 16 << 20
DEAD_PEER_SECONDS = 30


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.peer_address: str = connection.getpeername()[0]
        self._unread = b""
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The peer's kernel answers these probes, so a suspended job is not taken for a dead node.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        timers = {"KEEPIDLE": 5, "KEEPINTVL": 5, "USER_TIMEOUT": DEAD_PEER_SECONDS * 1000}
        for name, value in timers.items():
            if option := getattr(socket, f"TCP_{name}", None):
                connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, kind: str, **fields: Any) -> None:
        with suppress(OSError):  # a lost peer shows up in `receive`
            self.socket.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def receive(self) -> list[Message] | None:
        """The whole messages that have arrived; None once the peer is gone or talks nonsense."""
        try:
            data = self.socket.recv(1 << 16)
            *lines, self._unread = (self._unread + data).split(b"\n")
            messages = [dict(json.loads(line)) for line in lines]
        except (OSError, ValueError, TypeError, RecursionError):
            return None
        return messages if data and len(self._unread) < MAX_MESSAGE_BYTES else None


def host_answers(address: str, port: int) -> bool:
    """After a peer vanished: was it the process or the whole node? A live node refuses."""
    try:
        socket.create_connection((address, port), timeout=2).close()
    except ConnectionRefusedError:
        return True
    except OSError:
        return False
    return True
