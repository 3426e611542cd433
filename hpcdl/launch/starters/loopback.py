"""Confining a child's listening sockets to loopback.

Open MPI's mpirun listens on every interface even for a job of one node, and has no setting
against it. Linux 5.7 and later let a parent borrow those sockets and tie them to a device.
"""

import ctypes
import os
import socket
from contextlib import suppress

import psutil

_PIDFD_GETFD = 438  # the same on every architecture


def confine_listeners(pid: int) -> None:
    with suppress(OSError, AttributeError, psutil.Error):  # an older kernel, or not Linux
        process = os.pidfd_open(pid)
        try:
            for connection in psutil.Process(pid).net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN:
                    _confine(ctypes.CDLL(None).syscall(_PIDFD_GETFD, process, connection.fd, 0))
        finally:
            os.close(process)


def _confine(descriptor: int) -> None:
    if descriptor >= 0:
        with suppress(OSError), socket.socket(fileno=descriptor) as borrowed:
            borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
