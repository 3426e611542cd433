"""The words for each way in which an attempt can end, and the advice that goes with them."""

import re
from dataclasses import dataclass

from hpcdl.base.quoting import quote
from hpcdl.runs.attempts import AttemptEnd
from hpcdl.runs.directory import RunDir


@dataclass(frozen=True)
class Explanation:
    cause: str
    summary: str
    advice: str = ""
    rank: int | None = None
    host: str | None = None
    signal: str | None = None

    def __str__(self) -> str:
        return f"{self.summary}\n{self.advice}".strip()


def explain_end(end: AttemptEnd, run: RunDir | None) -> Explanation:
    """`run` is None for ranks whose folder is temporary."""
    summary, advice = _words(end, quote(run.path) if run else "RUN")
    if end.detail:
        summary += f": {end.detail}"
    summary = summary.rstrip(".") + "."
    return Explanation(end.cause, summary, advice if run else "", end.rank, end.host, end.signal)


def _words(end: AttemptEnd, run: str) -> tuple[str, str]:
    who, resume = f"Rank {end.rank} on {end.host}", f"`hpcdl resume {run}`"
    read = f"Read `hpcdl logs {run}" + ("`" if end.rank is None else f" --rank {end.rank}`")
    how = f"was killed by {end.signal}" if end.signal else f"exited with status {end.exit_code}"
    if missing := re.search(r"No module named '([\w.]+)'", end.detail):
        return (
            f"{who} failed first",
            f"Install {missing[1]}, or name its environment with --module, --conda or --venv.",
        )
    peer = f"{who} could not reach a peer" if end.rank is not None else "A node is unreachable"
    again = f"{resume} continues it." if end.resumable else f"{resume} starts it again."
    return {
        "completed": ("The run completed", ""),
        "cancelled": ("The run was cancelled", again),
        "dependency": ("A dependency cannot be met", f"Resume that run, then {resume}."),
        "launch": ("The ranks could not be started", f"Fix that, then {resume}."),
        "lost": (
            f"The job was killed on {end.host}, or the node went down, before it could say why",
            f"{read}, then {resume}.",
        ),
        "node_failure": (
            f"Node {end.host} went down",
            f"{resume[:-1]} --exclude {end.host}` continues elsewhere; --retries does so unasked.",
        ),
        "out_of_memory": (
            f"{who} ran out of memory" if end.rank is not None else "The job ran out of memory",
            f"Use a smaller batch, or ask for more: {resume[:-1]} --mem SIZE`.",
        ),
        "rank_failed": (f"{who} failed first; it {how}", f"{read}, fix the cause, then {resume}."),
        "signal": (f"The run was stopped by {end.signal}", again),
        "stall": (
            f"{who} is stuck, and the stall timeout ended the attempt",
            f"{read} for its stack. If it was only slow, raise --stall-timeout.",
        ),
        "stopped": ("The ranks stopped early and asked to be continued", again),
        "unreachable_peer": (
            peer,
            "Test the nodes with `hpcdl submit --nodes N -- hpcdl doctor`; the site profile's "
            "'interface' chooses the network.",
        ),
        "walltime": (
            "The walltime ran out",
            f"{resume[:-1]} --time LONGER`"
            + (
                " continues it."
                if end.resumable
                else " starts it again. A script that saves and exits 75 can use --requeue."
            ),
        ),
    }[end.cause]
