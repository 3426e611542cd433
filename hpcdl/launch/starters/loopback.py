"""Confining a child's listening sockets to loopback.

Open MPI's mpirun listens on every interface even for a job of one node, and has no setting
against it. Linux 5.7 and later let a parent borrow those sockets and tie them to a device.
"""

import ctypes
import os
import socket
from contextlib import suppress
from pathlib import Path

_PIDFD_GETFD = 438  # the same on every architecture


def confine_listeners(pid: int) -> None:
    with suppress(OSError, AttributeError):  # an older kernel, or not Linux
        process = os.pidfd_open(pid)
        try:
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    if os.readlink(link).startswith("socket:"):
                        _confine(
                            ctypes.CDLL(None).syscall(_PIDFD_GETFD, process, int(link.name), 0)
                        )
        finally:
            os.close(process)


def _confine(descriptor: int) -> None:
    if descriptor < 0:
        return
    with socket.socket(fileno=descriptor) as borrowed:
        is_internet = borrowed.family in (socket.AF_INET, socket.AF_INET6)
        if is_internet and borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
