"""When a rank wants to stop early: by the clock first, by signal second. No torch here."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from hpcdl.rank import environment

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT)
# For the ranks to exit and the script to requeue: a twentieth of the walltime, within these.
_MARGIN_SECONDS = (4.0, 60.0)


class StopTrigger:
    """One rank's wish to stop. The ranks agree on it in the step's own exchange."""

    def __init__(self) -> None:
        self.snapshot_seconds = 0.0
        self.step_seconds = 0.0
        self._signal: int | None = None
        self._deadline = environment.deadline()
        self._grace_seconds = environment.grace_seconds()
        seconds_left = self._deadline - time.time() if self._deadline else 0.0
        self._margin_seconds = min(max(seconds_left / 20, _MARGIN_SECONDS[0]), _MARGIN_SECONDS[1])

    @contextmanager
    def hearing_signals(self) -> Iterator["StopTrigger"]:
        before = {}
        with suppress(ValueError):  # not the main thread
            before = {number: signal.signal(number, self._hear) for number in STOP_SIGNALS}
        try:
            yield self
        finally:
            # Schedulers repeat a signal, and one that came during the exit would change its code.
            if self._signal is None:
                for number, handler in before.items():
                    signal.signal(number, handler)

    def _hear(self, number: int, frame: FrameType | None) -> None:
        self._signal = number

    def is_due(self) -> bool:
        if self._signal is not None:
            return True
        if self._deadline is None:
            return False
        reserve = self._grace_seconds
        if reserve is None:  # twice: a periodic snapshot may still be on its way to the disk
            reserve = self._margin_seconds + 2 * self.snapshot_seconds
        # Asked before a step: that one is taken anyway, and so is the next if the answer is no.
        return time.time() + 2 * self.step_seconds + reserve >= self._deadline

    def reason(self) -> str:
        if self._signal is not None:
            return signal.Signals(self._signal).name
        return "the walltime is nearly over" if self.is_due() else "another rank was told to"


StopWatch = StopTrigger  # its released name
