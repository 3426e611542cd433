"""Which address and interface the ranks of a node use to reach the others."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress

from hpcdl.base.errors import HpcdlError

LOOPBACK = "127.0.0.1"


def is_this_host(name: str) -> bool:
    if name == "localhost" or name.startswith("127."):
        return True
    return name.partition(".")[0].lower() == os.uname().nodename.partition(".")[0].lower()


def own_addresses(peers: Sequence[str], interface: str | None) -> list[str]:
    """Where peers may find us. Our own name is no guide: it often resolves to 127.0.1.1."""
    if not peers:
        return [LOOPBACK]
    if interface:
        return [address_of(interface)]
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peers[0], 9))  # sends nothing: only asks the routing table
        if not (address := probe.getsockname()[0]).startswith("127."):
            return [address]
    return [address for address in _interfaces() if not address.startswith("127.")] or [LOOPBACK]


def address_of(interface: str) -> str:
    interfaces = _interfaces()
    for address, name in interfaces.items():
        if name == interface:
            return address
    raise HpcdlError(
        f"{os.uname().nodename} has no interface {interface!r} with an IPv4 address, only "
        f"{', '.join(interfaces.values())}. Correct 'interface' in the site profile."
    )


def interface_of(address: str) -> str:
    return socket.if_indextoname(1) if address == LOOPBACK else _interfaces()[address]


def free_port(address: str) -> int:
    with socket.socket() as probe:
        probe.bind((address, 0))
        return int(probe.getsockname()[1])


def _interfaces() -> dict[str, str]:
    import psutil

    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }
