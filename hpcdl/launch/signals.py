"""Signals as something to wait on, so that no work is done inside a handler."""

import os
import signal
from contextlib import suppress

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


class SignalInbox:
    def __init__(self, *others: int) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        self._previous_wakeup = signal.set_wakeup_fd(self._writer)
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._previous = {
            number: signal.signal(number, lambda *_: None)
            for number in (*STOP_SIGNALS, *others)
            if not (number == signal.SIGHUP and under_nohup)
        }

    def fileno(self) -> int:
        return self._reader

    def take(self) -> list[int]:
        with suppress(BlockingIOError):
            return list(os.read(self._reader, 4096))
        return []

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._previous_wakeup)
        os.close(self._reader)
        os.close(self._writer)
