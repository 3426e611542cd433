"""Naming the rank that is at fault, and not the ones that only lost their peer."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from hpcdl.launch.signals import signal_name
from hpcdl.launch.supervisor.launcher_errors import launcher_reason, mpi_start_failure
from hpcdl.runs.attempts import AttemptEnd, Cause

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Horovod has been shut down|"
    r"HorovodInternalError|remote process exited|failed to recv|lost (its|a) peer",
    re.IGNORECASE,
)
_UNREACHABLE = re.compile(
    r"No route to host|Network is unreachable|Connection (refused|timed out)|connectFullMesh|"
    r"client socket has (timed out|failed)|Name or service not known|failed to TCP connect|"
    r"Communication connection failure",
    re.IGNORECASE,
)
_OUT_OF_MEMORY = re.compile(
    r"out of memory|\bMemoryError|can't allocate memory|Cannot allocate memory|bad_alloc",
    re.IGNORECASE,
)
_ERROR_LINE = re.compile(r"^(\[rank\d+\]: )?([\w.]*(Error|Exception|Interrupt)\b|error:|Fatal )")
_WAITING_FOR_PEERS = re.compile(
    r"torch/distributed/|torch/nn/parallel/|horovod/|hpcdl/engines/|mpi4py|_engine_run_backward"
)


@dataclass(frozen=True)
class RankExit:
    rank: int
    host: str
    code: int  # negative: the signal that killed it
    out_of_memory: bool
    stderr: Sequence[str]


def blame_failure(exits: Sequence[RankExit]) -> AttemptEnd:
    """`exits` are the failures in the order heard, which a network may have changed."""
    first = min(exits, key=lambda item: bool(_LOST_PEER.search("\n".join(item.stderr[-30:]))))
    detail = last_error(first.stderr)
    cause: Cause = "rank_failed"
    if first.out_of_memory or _OUT_OF_MEMORY.search(detail):
        cause = "out_of_memory"
    elif _UNREACHABLE.search(detail):
        cause = "unreachable_peer"
    return AttemptEnd(
        state="failed",
        cause=cause,
        detail=detail if first.code > 0 or _ERROR_LINE.match(detail) else "",
        rank=first.rank,
        host=first.host,
        signal=signal_name(-first.code) if first.code < 0 else None,
        exit_code=first.code if first.code > 0 else None,
    )


def blame_start(absent: Sequence[str], said: Sequence[str], *, several_nodes: bool) -> AttemptEnd:
    """No agent came from the `absent` hosts, and their launchers `said` these lines."""
    reason = launcher_reason(said)
    # A launcher that fails on one node gives up on the rest, but names that one first.
    words = (word.rstrip(".") for word in re.split(r"[^\w.-]", reason))
    names = set(absent)
    hosts = next(([word] for word in words if word in names), absent)
    is_network = not reason or _UNREACHABLE.search(reason) or "cannot reach" in reason
    return AttemptEnd(
        state="failed",
        cause="unreachable_peer" if several_nodes and is_network else "launch",
        host=hosts[0],
        detail=f"no rank could be started on {', '.join(hosts)}. {reason}".strip(),
    )


def last_error(stderr: Iterable[str]) -> str:
    lines = [line.strip() for line in stderr if line.strip()]
    errors = [line for line in lines[-60:] if _ERROR_LINE.match(line)]
    if not errors and (reason := mpi_start_failure(lines)):
        return reason
    return re.sub(r"^(\[rank\d+\]: )?(error: )?", "", (errors or lines or [""])[-1])


def blame_stall(
    silences: Mapping[int, float],
    stopped: Collection[int],
    stacks: Mapping[int, Sequence[str]],
    timeout_seconds: float,
) -> int:
    """A stuck rank silences the others too, but they are found waiting in a collective."""

    def suspicion(rank: int) -> tuple[bool, bool, bool, float]:
        is_waiting = any(_WAITING_FOR_PEERS.search(line) for line in main_stack(stacks[rank])[:3])
        is_silent = silences[rank] > timeout_seconds / 2
        return rank in stopped, is_silent, not is_waiting, silences[rank]

    return max(silences, key=suspicion)


def main_stack(dump: Sequence[str]) -> list[str]:
    """The main thread's frames, innermost first. faulthandler prints that thread last."""
    frames: list[str] = []
    for line in dump:
        if line.startswith(("Thread 0x", "Current thread 0x", "Stack (most")):
            frames = []
        elif line.startswith('  File "'):
            frames.append(line.strip())
    return frames
