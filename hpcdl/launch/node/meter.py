"""The agent's thread that reports what its ranks use, and the marks that they make."""

import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from hpcdl.launch.messages import Marked, Report, Used
from hpcdl.launch.node.gpu_meter import GpuMeter
from hpcdl.launch.node.process import RankProcess
from hpcdl.rank import probe

GLANCE_SECONDS = 0.25  # at memory, whose peaks are short
REPORT_SECONDS = 1.0
LONGEST_SECONDS = 30.0
PAUSE_FACTOR = 500  # each kind of look is followed by a pause so many times as long
LAST_REPORT_SECONDS = 0.5


class Meter:
    def __init__(
        self,
        guard: int,
        running: Mapping[int, RankProcess],
        gpus: GpuMeter | None,
        send: Callable[[Report], None],
    ) -> None:
        self._guard, self._running, self._gpus, self._send = guard, running, gpus, send
        self._reported_at = self._started_at = time.monotonic()
        self._is_wanted, self._has_reported = threading.Event(), threading.Event()
        self._marking = threading.Lock()
        helpers = [child.pid for rank, child in running.items() if rank < 0]
        threading.Thread(target=self._follow, args=[helpers], daemon=True).start()

    def report_now(self) -> None:
        """Waits only a moment: reading about a process can hang with its file system."""
        if time.monotonic() - self._started_at > GLANCE_SECONDS:
            self._has_reported.clear()
            self._is_wanted.set()
            self._has_reported.wait(LAST_REPORT_SECONDS)

    def send_marks(self) -> None:
        with self._marking:  # so that none can arrive after its rank's exit
            for rank, child in list(self._running.items()):
                if marks := child.marks.take_new():
                    self._send(Marked(rank, marks))

    def _follow(self, helpers: Collection[int]) -> None:
        import psutil

        from hpcdl.launch.node.tree_usage import TreeUsage

        with suppress(psutil.Error):  # the guard has gone
            tree, peak = TreeUsage(self._guard, helpers), 0.0
            glances, reports, shares = _Pace(GLANCE_SECONDS), _Pace(REPORT_SECONDS), _Pace(1.0)
            while True:
                is_wanted = self._is_wanted.wait(glances.seconds_left())
                self._is_wanted.clear()
                if not (is_wanted or reports.is_due()):
                    with glances:
                        peak = max(peak, tree.memory_mib())
                    continue
                with reports:
                    tree.find_members()
                    self.send_marks()
                    used = Used(seconds=0.0, virtual_mib=tree.virtual_mib())
                    for name, amount in tree.take_counters().items():
                        setattr(used, name, amount)
                    used.workers, used.worker_cpu_seconds = tree.take_workers(self._trainers())
                if shares.is_due() or (tree.has_new_members() and shares.is_cheap()):
                    with shares:
                        tree.measure_shares()
                used.memory_mib, peak = max(peak, tree.memory_mib()), 0.0
                self._report(used)
                if is_wanted:
                    self._has_reported.set()

    def _trainers(self) -> list[int]:
        children = list(self._running.values())
        return [pid for one in children for pid in one.marks.pids(probe.JOINED, probe.OPTIMIZES)]

    def _report(self, used: Used) -> None:
        now = time.monotonic()
        used.seconds, self._reported_at = now - self._reported_at, now
        used.gpus = self._gpus.take() if self._gpus else []
        self._send(used)


class _Pace:
    """Around a piece of work, which then takes a fixed small share of a core."""

    def __init__(self, least_seconds: float) -> None:
        self._least, self._cost = least_seconds, 0.0
        self._done_at = time.monotonic() - least_seconds + GLANCE_SECONDS

    def seconds_left(self) -> float:
        pause = min(max(self._least, PAUSE_FACTOR * self._cost), LONGEST_SECONDS)
        return max(0.0, self._done_at + pause - time.monotonic())

    def is_due(self) -> bool:
        return self.seconds_left() == 0

    def is_cheap(self) -> bool:
        return time.monotonic() - self._done_at > self._cost * PAUSE_FACTOR / 5

    def __enter__(self) -> None:
        self._cost = -time.thread_time()

    def __exit__(self, *_: object) -> None:
        self._cost += time.thread_time()
        self._done_at = time.monotonic()
