"""Watching one attempt's ranks, and deciding when and why it is over."""

import re
import signal
import time
from collections.abc import Callable, Sequence

from hpcdl.base.errors import EXIT_CONTINUE, HpcdlError
from hpcdl.base.units import counted
from hpcdl.launch import messages
from hpcdl.launch.console import Console
from hpcdl.launch.context import Context
from hpcdl.launch.messages import BEFORE
from hpcdl.launch.signals import SignalInbox, signal_name
from hpcdl.launch.supervisor.connections import Connections, Event, LauncherOutput, Lost
from hpcdl.launch.supervisor.failures import (
    RankExit,
    blame_failure,
    blame_stall,
    last_error,
    main_stack,
)
from hpcdl.launch.supervisor.output import Output
from hpcdl.launch.supervisor.rank_start import RankStart
from hpcdl.launch.supervisor.stopping import Stopping
from hpcdl.runs.attempts import AttemptEnd, Cause

TICK_SECONDS = 0.1
SETTLE_SECONDS = 0.4  # for news of the first failure to overtake news of its victims


class Supervisor:
    def __init__(self, context: Context, console: Console | None) -> None:
        self._context, self._slice = context, context.slice
        self._output = Output(context.run, console)
        self._agents = Connections(context)
        self._start = RankStart(context, self._agents, self._output)
        self._stopping = Stopping(context, self._signal_ranks, self._output.say)
        self._now = 0.0  # seconds that we have been awake: a suspension is no stall
        self._heard: dict[int, float] = {}  # when each running rank last showed life
        self._codes: dict[int, int] = {}
        self._failures: list[RankExit] = []
        self._lost: dict[int, str] = {}
        self._decide_at: float | None = None
        self._silences: dict[int, float] = {}
        self._stopped: set[int] = set()
        self._launcher_lines: list[str] = []
        self._end: AttemptEnd | None = None

    def supervise(
        self,
        signals: SignalInbox,
        is_called_off: Callable[[], bool],
        recovery: Sequence[str],
    ) -> AttemptEnd:
        """`is_called_off` is asked about once a second; see Connections.start for `recovery`."""
        part = self._slice
        self._output.say(
            f"attempt {self._context.attempt}: {counted(part.size, 'rank')} on "
            f"{counted(len(part.nodes), 'node')}, engine {self._context.job.engine}"
        )
        try:
            self._agents.start(recovery)
            ask_at = 0.0
            while self._end is None:
                before = time.monotonic()
                for index, event in self._agents.events(TICK_SECONDS, wake=signals.fileno()):
                    self._hear(index, event)
                for number in signals.take():
                    self._stopping.on_signal(number)
                if self._now >= ask_at:
                    ask_at = self._now + 1
                    if is_called_off():
                        self._stopping.cancel()
                self._now += min(time.monotonic() - before, 1.0)
                self._end = self._end or self._verdict()
        except HpcdlError as error:
            self._end = AttemptEnd(state="failed", cause="launch", detail=str(error))
        finally:
            self._agents.close()
            self._output.close()
        self._end.attempt = self._context.attempt
        return self._end

    def _signal_ranks(self, number: int) -> None:
        self._agents.broadcast(messages.SignalRanks(number))

    def _hear(self, index: int, event: Event) -> None:
        match event:
            case messages.Hello():
                if len(self._agents.channels) == self._agents.count:
                    self._decide_at = None  # the last came just in time
                    self._agents.check_placement()
                    self._start.prepare_nodes()
            case messages.NodePrepared():
                self._start.node_is_prepared(index, event)
            case messages.OrderFailed():
                self._fail_launch("launch", event.detail, self._agents.node_of(index).host.name)
            case messages.Signalled():
                self._stopping.on_signal(event.number, relayed=True)
            case messages.RankOutput():
                self._heard[event.rank] = self._now
                if event.stream != "beat":
                    self._output.add(event.rank, event.stream, event.data)
            case messages.DumpingStack():
                if event.was_stopped:
                    self._stopped.add(event.rank)
            case messages.RankExited():
                self._on_exit(index, event)
            case LauncherOutput():
                for line in event.text.splitlines():
                    self._launcher_lines = [*self._launcher_lines[-50:], line]
                    self._output.say(f"launcher: {line}")
            case Lost():
                self._lost[index] = event.address
                self._decide_soon(SETTLE_SECONDS)

    def _on_exit(self, index: int, exited: messages.RankExited) -> None:
        rank, code, host = exited.rank, exited.code, self._agents.node_of(index).host.name
        self._output.finish(rank)
        stderr = list(self._output.tails[rank])
        if rank == BEFORE and code:
            detail = f"the --before script failed with status {code}: {last_error(stderr)}"
            self._fail_launch("launch", detail, host)
        elif rank == BEFORE:
            self._start.node_is_ready(index)
        else:
            self._codes[rank] = code
            if code not in (0, EXIT_CONTINUE) and not self._stopping.explains(code):
                self._failures.append(RankExit(rank, host, code, exited.out_of_memory, stderr))
                self._decide_soon(SETTLE_SECONDS)

    def _fail_launch(self, cause: Cause, detail: str, host: str | None) -> None:
        self._end = self._end or AttemptEnd(state="failed", cause=cause, detail=detail, host=host)

    def _decide_soon(self, seconds: float) -> None:
        self._decide_at = self._decide_at or self._now + seconds

    def _verdict(self) -> AttemptEnd | None:
        self._stopping.watch_clock()
        all_exited = len(self._codes) == self._slice.size
        if self._decide_at is not None and (all_exited or self._now >= self._decide_at):
            return self._failure()
        if all_exited or self._stopping.is_overdue():
            return self._stopping.end(list(self._codes.values()))
        if not self._start.ranks_started:
            self._watch_for_missing_agents()
            return self._stopping.end([]) if self._stopping.cause else None
        self._watch_for_stall()
        return None

    def _watch_for_missing_agents(self) -> None:
        agents = self._agents
        missing = [index for index in range(agents.count) if index not in agents.hardware]
        ended = [launcher for launcher in agents.launchers if launcher.poll() is not None]
        if missing and (ended or self._now > self._context.timers.connect):
            self._decide_soon(5 * SETTLE_SECONDS if len(agents.launchers) > 1 else SETTLE_SECONDS)

    def _watch_for_stall(self) -> None:
        timeout = self._context.stall_seconds
        if not timeout or self._decide_at or self._stopping.cause:
            return
        running = (rank for rank in range(self._slice.size) if rank not in self._codes)
        silences = {rank: self._now - self._heard.setdefault(rank, self._now) for rank in running}
        if max(silences.values()) > timeout:
            self._output.say(f"a rank has been silent for {timeout:g} s; dumping the stacks")
            self._silences = silences
            for rank in silences:
                self._output.tails[rank].clear()
            self._agents.broadcast(messages.DumpStacks())
            self._decide_soon(self._context.timers.stack_dump)

    def _failure(self) -> AttemptEnd:
        agents, part = self._agents, self._slice
        if self._stopping.cause == "cancelled":
            return self._stopping.end([])
        for index, address in self._lost.items():
            host = agents.node_of(index).host.name
            if not agents.is_reachable(address):
                return AttemptEnd(state="failed", cause="node_failure", host=host)
        if self._silences:
            timeout, tails = self._context.stall_seconds, self._output.tails
            rank = blame_stall(self._silences, self._stopped, tails, timeout)
            detail = "it is stopped" if rank in self._stopped else "it is silent"
            detail += "".join(f" at {frame}" for frame in main_stack(tails[rank])[:1])
            host = part.host_of(rank)
            return AttemptEnd(state="failed", cause="stall", rank=rank, host=host, detail=detail)
        if self._lost and self._stopping.cause:  # the scheduler's signal ended the launcher too
            return self._stopping.end([])
        if len(agents.hardware) < agents.count:
            return self._failed_start()
        if self._lost:
            index = next(iter(self._lost))
            node = agents.node_of(index)
            rank = next(rank for rank in node.ranks if agents.of_rank(rank) == index)
            detail = "the process that started it was killed"
            end = AttemptEnd(state="failed", cause="rank_failed", rank=rank, detail=detail)
            end.host, end.signal = node.host.name, signal_name(signal.SIGKILL)
            return end
        return blame_failure(self._failures)

    def _failed_start(self) -> AttemptEnd:
        agents, part = self._agents, self._slice
        absent = (index for index in range(agents.count) if index not in agents.hardware)
        hosts = list(dict.fromkeys(agents.node_of(index).host.name for index in absent))
        said = [line for line in self._launcher_lines if line.strip("- \t")]
        # A launcher that fails on one node gives up on the rest, but names that one first.
        named = [
            (host, line) for line in said for host in hosts if host in re.split(r"[^\w.-]", line)
        ]
        host, reason = named[0] if named else (hosts[0], last_error(said))
        detail = f"no rank could be started on {host if named else ', '.join(hosts)}. {reason}"
        cause: Cause = "unreachable_peer" if len(part.nodes) > 1 else "launch"
        return AttemptEnd(state="failed", cause=cause, host=host, detail=detail.strip())
