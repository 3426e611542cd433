"""What commands print when a job is queued or its ranks end, and the exit codes that follow."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from hpcdl.api import jobs
from hpcdl.base import log
from hpcdl.base.errors import EXIT_CONTINUE, EXIT_FAILED

if TYPE_CHECKING:
    from hpcdl.api.outcome import Outcome


def report_queued(queued: Sequence[jobs.JobHandle], *, wait: bool, as_json: bool) -> None:
    first = queued[0]
    reply: dict[str, Any] = {"run": str(first.run.path), "job_id": first.shown_id}
    reply["state"] = "pending"
    if len(queued) > 1:
        reply["run"], reply["job_id"] = str(first.run.path.parent), first.array_id
        reply["runs"] = [str(one.run.path) for one in queued]
    (log.note if as_json else print)(f"Submitted job {reply['job_id']}: {reply['run']}")
    sys.stdout.flush()
    if wait:
        reply["state"] = wait_and_explain(queued)
    if as_json:
        print(json.dumps(reply))
    if wait and reply["state"] != "completed":
        sys.exit(EXIT_FAILED)


def wait_and_explain(runs: Iterable[jobs.RunName], timeout_seconds: float | None = None) -> str:
    """Returns "completed" if all did, else the state of the first that did not."""
    from hpcdl.monitor.why import explain

    found = jobs.wait_all(runs, timeout_seconds=timeout_seconds, announce=True)
    unfinished = [status for status in found if status.state != "completed"]
    for status in unfinished:
        log.error(f"{status.name}: {explain(status)}")
    return unfinished[0].state if unfinished else "completed"


def exit_with(outcome: "Outcome") -> None:
    if outcome.explanation:
        (log.note if outcome.exit_code == EXIT_CONTINUE else log.error)(str(outcome.explanation))
    if outcome.exit_code:
        sys.exit(outcome.exit_code)
