"""How torch.distributed ranks find each other."""

import ipaddress
import os
import socket
import time
from datetime import timedelta
from pathlib import Path

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from hpcdl.base.errors import HpcdlError
from hpcdl.rank.environment import LAUNCH_ID, Position, heartbeat
from hpcdl.runs.files import read_json, write_json

# A cold start of Python and torch from a busy shared file system can take minutes.
JOIN_TIMEOUT = timedelta(minutes=10)
# What is the same for all ranks of one launcher, and for no others.
_LAUNCH_IDS = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", LAUNCH_ID)


def open_store(position: Position) -> Store:
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if not (host and port):
        return _meet_through_file(position)
    _keep_to_loopback(host)
    torchrun_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if position.rank == 0 and not torchrun_serves:
        return _serve(host, _listen(host, int(port)))
    store = _connect(host, int(port))
    if torchrun_serves:  # its store outlives a restart of the ranks
        return PrefixStore(f"hpcdl/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    return store


def _meet_through_file(position: Position) -> Store:
    """Most launchers name no meeting point, so rank 0 leaves one in the working directory."""
    one_node = position.local_size == position.size
    launch = "-".join(os.environ[name] for name in _LAUNCH_IDS if name in os.environ)
    if not launch and not one_node:
        raise HpcdlError(
            "the ranks cannot find each other under this launcher. "
            "Export MASTER_ADDR (the host of rank 0) and MASTER_PORT, or use `hpcdl run`."
        )
    notice = Path(f".hpcdl-rendezvous-{launch or os.getppid()}.json")
    if position.rank == 0:
        host = "127.0.0.1" if one_node else socket.gethostname()
        listener = _listen(host, 0)
        write_json(notice, {"host": host, "port": listener.getsockname()[1]})
        try:
            store = _serve(host, listener)
            store.wait([f"found/{rank}" for rank in range(1, position.size)])
        finally:
            notice.unlink()
    else:
        give_up = time.monotonic() + JOIN_TIMEOUT.total_seconds()
        while (address := read_json(notice)) is None:
            if time.monotonic() > give_up:
                raise HpcdlError(
                    f"rank 0 never wrote {notice.resolve()}. Start in a folder that all nodes "
                    "share, or export MASTER_ADDR and MASTER_PORT."
                )
            heartbeat()
            time.sleep(0.05)
        host = address["host"]
        store = _connect(host, address["port"])
        store.set(f"found/{position.rank}", "")
    _keep_to_loopback(host)
    return store


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _keep_to_loopback(host: str) -> None:
    if _is_loopback(host):
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)


def _listen(host: str, port: int) -> socket.socket:
    """Left to itself, TCPStore listens on every interface, even for a job on one node."""
    is_open = not _is_loopback(host)
    both = is_open and socket.has_dualstack_ipv6()  # a name may stand for either kind of address
    try:
        return socket.create_server(
            ("" if is_open else host, port),
            family=socket.AF_INET6 if both or ":" in host else socket.AF_INET,
            dualstack_ipv6=both,
            backlog=socket.SOMAXCONN,
        )
    except OSError as error:
        raise HpcdlError(
            f"rank 0 cannot listen on {host}:{port}: {error.strerror}. Choose another MASTER_PORT."
        ) from error


def _serve(host: str, listener: socket.socket) -> Store:
    port = listener.getsockname()[1]
    return TCPStore(
        host,
        port,
        is_master=True,
        timeout=JOIN_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _connect(host: str, port: int) -> Store:
    # TCPStore's own retries back off to many seconds, which a short walltime cannot spare.
    give_up = time.monotonic() + JOIN_TIMEOUT.total_seconds()
    while True:
        try:
            socket.create_connection((host, port), timeout=5).close()
            return TCPStore(host, port, timeout=JOIN_TIMEOUT)
        except OSError as error:
            if time.monotonic() > give_up or isinstance(error, socket.gaierror):
                raise HpcdlError(
                    f"cannot reach rank 0 at {host}:{port}: {error.strerror or error}. "
                    "Check the network interface and the firewall between the nodes."
                ) from error
        time.sleep(0.05)
