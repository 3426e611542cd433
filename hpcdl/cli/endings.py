"""What commands print when a job is queued or its ranks end, and the exit codes that follow."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from hpcdl.api import jobs
from hpcdl.base import log
from hpcdl.base.errors import EXIT_CONTINUE, EXIT_FAILED
from hpcdl.monitor.status import recorded_status
from hpcdl.runs.attempts import SUCCEEDED
from hpcdl.runs.packs import packers_of

if TYPE_CHECKING:
    from hpcdl.api.outcome import Outcome

_MOST_EXPLAINED = 20


def report_queued(queued: Sequence[jobs.JobHandle], *, wait: bool, as_json: bool) -> None:
    first = queued[0]
    reply: dict[str, Any] = {"run": str(first.run.path), "job_id": first.shown_id}
    reply["state"] = "pending"
    job_ids = [first.shown_id]
    if len(queued) > 1 or first.facts.is_packed:
        job_ids = _job_ids(queued)
        reply["run"], reply["job_id"] = str(first.run.path.parent), job_ids[0]
        reply["runs"] = [str(one.run.path) for one in queued]
        reply["job_ids"] = job_ids
    named = f"job{'s' * (len(job_ids) > 1)} {', '.join(map(str, job_ids))}"
    (log.note if as_json else print)(f"Submitted {named}: {reply['run']}")
    sys.stdout.flush()
    if wait:
        reply["state"] = wait_and_explain(queued)
    if as_json:
        print(json.dumps(reply))
    if wait and reply["state"] != "completed":
        sys.exit(EXIT_FAILED)


def _job_ids(queued: Sequence[jobs.JobHandle]) -> list[str | None]:
    """A sweep's array, or its packers, less any that are left from an earlier start."""
    packed = [one.run for one in queued if one.facts.is_packed]
    packers = [recorded_status(packer) for packer in packers_of(packed[:1])]
    owners = [one for one in packers if not one.is_recorded] or packers[:1]
    return list(dict.fromkeys(one.array_id for one in [*owners, *queued] if one.job_id)) or [None]


def wait_and_explain(runs: Iterable[jobs.RunName], timeout_seconds: float | None = None) -> str:
    """Returns "completed" if all did or were pruned, else the state of the first that failed."""
    from hpcdl.monitor.why import explain

    found = jobs.wait_all(runs, timeout_seconds=timeout_seconds, announce=True)
    unfinished = [status for status in found if status.state not in SUCCEEDED]
    for status in unfinished[:_MOST_EXPLAINED]:
        log.error(f"{status.name}: {explain(status)}")
    if (more := len(unfinished) - _MOST_EXPLAINED) > 0:
        log.error(f"{more} more did not complete. `hpcdl why` on a sweep sums up its causes.")
    return unfinished[0].state if unfinished else "completed"


def exit_with(outcome: "Outcome") -> None:
    if outcome.explanation:
        (log.note if outcome.exit_code == EXIT_CONTINUE else log.error)(str(outcome.explanation))
    if outcome.exit_code:
        sys.exit(outcome.exit_code)
