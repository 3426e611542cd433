"""The cluster's dashboard, at an address of the laptop's."""

import errno
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.base.log import note
from hpcdl.remote import wire
from hpcdl.remote.call import calling
from hpcdl.remote.ssh import Connection

_USUAL_PORTS = range(8080, 8180)


def show_dashboard(host: str, runs: Sequence[str], port: int | None) -> int:
    """Until Ctrl-C, or the end of the connection. `port` is the laptop's."""
    connection = Connection(host)
    for number in (signal.SIGTERM, signal.SIGHUP):  # the forwarding would outlive us
        signal.signal(number, signal.default_int_handler)
    with calling(connection, {"task": "dashboard", "runs": list(runs)}) as call:
        served = wire.receive(call)
        if "lacks" in served:
            raise InputError(
                f"the hpcdl on {host} lacks {', '.join(served['lacks'])}, which the dashboard "
                f"needs. Add them with:\n  hpcdl --remote {host} setup core --add dashboard"
            )
        with _forwarded(connection, port := _free_port(port), served["port"]):
            print(f"http://localhost:{port}/?{served['query']}", flush=True)
            note(f"This is the dashboard on {host}. Ctrl-C stops it, and no run.")
            return call.finish()


@contextmanager
def _forwarded(connection: Connection, here: int, there: int) -> Iterator[None]:
    route = ("-L", f"localhost:{here}:127.0.0.1:{there}")
    if (done := connection.control("forward", *route)).returncode:
        raise HpcdlError(f"ssh cannot forward port {here}: {done.stderr.strip()}")
    try:
        yield
    finally:
        connection.control("cancel", *route)


def _free_port(chosen: int | None) -> int:
    for port in [*_USUAL_PORTS, 0] if chosen is None else [chosen]:
        if free := _try(port):
            return free
    raise InputError(
        f"--port {chosen} cannot be used on this machine. "
        "Choose another, or leave the flag out to take a free one."
    )


def _try(port: int) -> int | None:
    """`localhost` is two addresses. Whoever held the other would be sent the token."""
    with ExitStack() as held:
        try:
            first = held.enter_context(socket.create_server(("127.0.0.1", port)))
            port = int(first.getsockname()[1])
        except OSError:
            return None
        try:
            held.enter_context(socket.create_server(("::1", port), family=socket.AF_INET6))
        except OSError as error:  # anything else means that there is no IPv6
            return None if error.errno == errno.EADDRINUSE else port
        return port
