"""`--stall-timeout` and `--idle-timeout`: noticing that the ranks do nothing, and saying where."""

from collections.abc import Callable, Collection, Mapping, Sequence

from hpcdl.base.units import duration, parse_seconds
from hpcdl.launch.context import Context
from hpcdl.launch.messages import RankStack
from hpcdl.launch.stack_view import Stacks, view_of
from hpcdl.launch.supervisor.failures import blame_stall, dumped_stack
from hpcdl.runs.attempts import AttemptEnd


class Stalls:
    """Its times are the seconds that the supervisor has been awake."""

    def __init__(self, context: Context) -> None:
        self.heard: dict[int, float] = {}  # when each running rank last showed life
        self.held_until = 0.0  # a rank that we kept waiting has not stalled
        self.stopped: set[int] = set()
        self.silences: dict[int, float] = {}  # once a timeout has run out
        self._context, self._is_idle = context, False
        chosen = context.job.request.idle_timeout
        self._idle_seconds = parse_seconds(chosen, "--idle-timeout") if chosen else 0

    def look(
        self, now: float, exited: Collection[int], idle_seconds: Callable[[], float]
    ) -> str | None:
        """What to say, if a timeout has run out."""
        timeout = self._context.stall_seconds
        self._is_idle = 0 < self._idle_seconds <= min(idle_seconds(), now - self.held_until)
        if not (timeout or self._is_idle):
            return None
        running = (rank for rank in range(self._context.slice.size) if rank not in exited)
        silences = {
            rank: now - max(self.heard.setdefault(rank, now), self.held_until) for rank in running
        }
        if not self._is_idle and max(silences.values()) <= timeout:
            return None
        self.silences = silences
        if self._is_idle:
            return f"the job has been idle for {duration(self._idle_seconds)}"
        return f"a rank has been silent for {timeout:g} s"

    def end(self, stderr: Mapping[int, Sequence[str]]) -> tuple[AttemptEnd, Stacks]:
        """From the stacks that the ranks have dumped."""
        dumps = {rank: dumped_stack(stderr[rank]) for rank in self.silences}
        view = view_of(RankStack(rank=rank, samples=[dump]) for rank, dump in dumps.items())
        if self._is_idle:
            detail = f"its devices did nothing for {duration(self._idle_seconds)}"
            return AttemptEnd(state="failed", cause="idle", detail=detail), view
        rank = blame_stall(self.silences, self.stopped, dumps, self._context.stall_seconds)
        detail = "it is stopped" if rank in self.stopped else "it is silent"
        detail += "".join(f" in {frame}" for frame in dumps[rank].frames[:1])
        detail += f". Of the stacks, {view.summary}" * (len(view.groups) > 1)
        host = self._context.slice.host_of(rank)
        return AttemptEnd(state="failed", cause="stall", rank=rank, host=host, detail=detail), view
