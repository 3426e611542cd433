"""Keeping two jobs on one node off each other's cores and GPUs, where the scheduler does not.

A claim is a name in Linux's abstract socket namespace: it works between users, leaves no
file, and ends with the process that holds it. Nothing listens on it.
"""

import errno
import socket


class Claims:
    def __init__(self) -> None:
        self._held: dict[str, socket.socket] = {}

    def take(self, name: str) -> bool:
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0hpcdl/{name}")
        except OSError as error:
            claim.close()
            return error.errno != errno.EADDRINUSE
        self._held[name] = claim
        return True

    def release(self, name: str) -> None:
        if claim := self._held.pop(name, None):
            claim.close()
