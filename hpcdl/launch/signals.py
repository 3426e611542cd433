"""Signals as something to wait on, so that no work is done inside a handler."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


class SignalInbox:
    """An attempt is told to stop through one of these, and sets no handler of its own."""

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self.writer, False)

    def fileno(self) -> int:
        return self._reader

    def deliver(self, number: int) -> None:
        os.write(self.writer, bytes([number]))

    def take(self) -> list[int]:
        with suppress(BlockingIOError):
            return list(os.read(self._reader, 4096))
        return []

    def close(self) -> None:
        os.close(self._reader)
        os.close(self.writer)


@contextmanager
def caught_signals(*others: int) -> Iterator[SignalInbox]:
    """An inbox for this process's stop signals. Only the main thread can catch any."""
    with ExitStack() as undo:
        inbox = undo.enter_context(closing(SignalInbox()))
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(inbox.writer))
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (*STOP_SIGNALS, *others):
                if not (number == signal.SIGHUP and under_nohup):
                    undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield inbox
