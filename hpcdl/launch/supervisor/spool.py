"""Writing from another thread, so that a paused reader or disk cannot stop the supervisor."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

FULL_BYTES = 1 << 20
_BYTES_PER_PIECE = 128  # what Python spends on keeping one

Target = TypeVar("Target")


class Spool(Generic[Target]):
    """It takes all that it is given: whoever feeds it must hold back while it is full."""

    def __init__(self, write: Callable[[list[tuple[Target, bytes]]], None]) -> None:
        self._write = write
        self._pieces: list[tuple[Target, bytes]] = []
        self._unwritten = 0
        self._is_closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    @property
    def is_full(self) -> bool:
        return self._unwritten >= FULL_BYTES

    def put(self, target: Target, data: bytes) -> None:
        with self._changed:
            self._pieces.append((target, data))
            self._unwritten += len(data) + _BYTES_PER_PIECE
            self._changed.notify_all()

    def wait(self, seconds: float) -> bool:
        """Whether all has been written by then."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._unwritten, seconds)

    def close(self) -> None:
        """Gives up what has not been started on."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pieces or self._is_closed)
                if self._is_closed:
                    return
                pieces, self._pieces = self._pieces, []
            with suppress(Exception):  # whatever a caller's stream raises, the job must go on
                self._write(pieces)
            with self._changed:
                self._unwritten -= sum(len(data) + _BYTES_PER_PIECE for _, data in pieces)
                self._changed.notify_all()
