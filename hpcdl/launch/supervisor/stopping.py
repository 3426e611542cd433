"""Stopping an attempt in good order: by the clock, by a signal, or by `cancel`."""

import math
import signal
import time
from collections.abc import Callable, Sequence

from hpcdl.base.errors import EXIT_CONTINUE
from hpcdl.launch.context import Context
from hpcdl.launch.signals import signal_name
from hpcdl.runs.attempts import AttemptEnd, Cause, State

RECORD_SECONDS = 1.0  # kept back from the walltime, to write the end record
DEFAULT_GRACE_SECONDS = 120.0

_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)


class Stopping:
    def __init__(
        self, context: Context, signal_ranks: Callable[[int], None], say: Callable[[str], None]
    ) -> None:
        self.cause: Cause | None = None
        self._context, self._signal_ranks, self._say = context, signal_ranks, say
        self._received: int | None = None
        self._sent: set[int] = set()
        self._last_signal_at = -math.inf
        self._kill_at = math.inf  # after a signal; the clock has its own
        self._is_warned = not context.job.request.requeue

    def watch_clock(self) -> None:
        clock = self._context.clock
        if self._is_warned or (deadline := clock.deadline) is None:
            return
        if (grace := self._context.grace_seconds) is None:
            grace = min(DEFAULT_GRACE_SECONDS, (deadline - RECORD_SECONDS - clock.began_at) / 4)
        if time.time() >= deadline - RECORD_SECONDS - grace:
            self._is_warned = True
            self._ask("walltime", signal.SIGUSR1, "the walltime is nearly over")

    def on_signal(self, number: int, *, relayed: bool = False) -> None:
        if number in self._context.slice.scheduler.harmless_signals:
            return
        # One signal to a process group reaches us directly, by the script and by the agents.
        is_echo = number == self._received and time.monotonic() - self._last_signal_at < 1
        if is_echo or (relayed and number == self._received):
            return
        if number == self._received == signal.SIGINT:
            self._kill_at = 0  # a second Ctrl-C
        self._received, self._last_signal_at = number, time.monotonic()
        self._ask("signal", number, f"received {signal_name(number)}")
        if number not in _WARNINGS:
            self._kill_within(self._context.grace_seconds or DEFAULT_GRACE_SECONDS)

    def cancel(self) -> None:
        if self.cause != "cancelled":
            self.cause = None
            self._ask("cancelled", signal.SIGTERM, "the run was cancelled")
            self._kill_within(self._context.grace_seconds or self._context.timers.cancel_grace)

    def is_overdue(self) -> bool:
        return time.time() >= min(self._kill_at, self._context.clock.kill_at - RECORD_SECONDS)

    def explains(self, code: int) -> bool:
        """A rank with no handler dies of our signal, while another may still be saving."""
        return -code in self._sent or code - 128 in self._sent

    def end(self, codes: Sequence[int]) -> AttemptEnd:
        """The record for ranks that all exited without failing, or that ran out of time."""
        if len(codes) == self._context.slice.size and not any(codes) and self.cause != "cancelled":
            return AttemptEnd(state="completed", cause="completed")
        cause = self.cause or ("walltime" if self._context.clock.kill_at < math.inf else "stopped")
        state: State = "cancelled" if cause in ("cancelled", "signal") else "timeout"
        return AttemptEnd(
            state=state,
            cause=cause,
            signal=signal_name(self._received) if self._received else None,
            # After a signal from outside, ranks that had not yet set their handlers count too.
            resumable=EXIT_CONTINUE in codes
            or (cause == "signal" and self._context.job.is_builtin),
        )

    def _ask(self, cause: Cause, number: int, reason: str) -> None:
        if number in _WARNINGS:
            number = self._context.job.request.stop_signal() or number
        elif number == signal.SIGHUP:
            number = signal.SIGTERM
        self.cause = self.cause or cause
        self._say(f"{reason}; sending the ranks {signal_name(number)}")
        self._sent.add(number)
        self._signal_ranks(number)

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.time() + seconds)
