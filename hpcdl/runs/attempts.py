"""How each attempt ended. Queues forget jobs, so the job records this itself."""

import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from hpcdl.runs.directory import RunDir
from hpcdl.runs.files import read_typed, write_json

State = Literal["pending", "running", "completed", "failed", "cancelled", "timeout", "unknown"]

Cause = Literal[
    "completed",
    "cancelled",
    "dependency",  # a run named by --after did not complete
    "launch",  # the ranks never started
    "lost",  # the supervisor was killed, and left no record
    "node_failure",
    "out_of_memory",
    "rank_failed",
    "signal",  # told to stop from outside: preemption, Ctrl-C
    "stall",
    "stopped",  # the ranks exited 75 of their own accord
    "unreachable_peer",
    "walltime",
]


@dataclass(kw_only=True)
class AttemptEnd:
    state: State
    cause: Cause
    detail: str = ""
    attempt: int = 0
    rank: int | None = None
    host: str | None = None
    signal: str | None = None
    exit_code: int | None = None
    resumable: bool = False  # the ranks asked to be continued
    continued: bool = False  # and the job went back in the queue
    iterations: int | None = None
    ended_at: float = field(default_factory=time.time)


def numbers_in(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob("*.json") if path.stem.isdigit())


def record_end(run: RunDir, end: AttemptEnd) -> bool:
    """False if someone else has already recorded this attempt's end."""
    run.attempts.mkdir(exist_ok=True)
    try:
        write_json(run.attempts / f"{end.attempt}.json", asdict(end), exclusive=True)
    except FileExistsError:
        return False
    return True


def read_end(run: RunDir, attempt: int) -> AttemptEnd | None:
    return read_typed(run.attempts / f"{attempt}.json", AttemptEnd)


def read_ends(run: RunDir) -> list[AttemptEnd]:
    return [end for number in numbers_in(run.attempts) if (end := read_end(run, number))]
