"""What `submit`, `resume` and `wait` print about jobs."""

import json
import sys
from typing import TYPE_CHECKING, Any

from hpcdl.base.errors import EXIT_FAILED
from hpcdl.base.log import note

if TYPE_CHECKING:
    from hpcdl.config.plan import TrainingPlan
    from hpcdl.monitor.status import Status
    from hpcdl.runs.directory import RunDir


def preflight(plan: "TrainingPlan", ranks: int) -> None:
    from hpcdl.train.preflight import check

    check(plan, ranks)


def report_queued(folder: "RunDir", runs: "list[RunDir]", *, wait: bool, as_json: bool) -> None:
    from hpcdl.runs.submissions import read_submission

    job_ids = [submission.job_id for submission in map(read_submission, runs) if submission]
    reply: dict[str, Any] = {"run": str(folder.path), "job_id": job_ids[0], "state": "pending"}
    if runs != [folder]:
        reply["job_id"] = _array_id(job_ids[0] or "")
        reply["runs"] = [str(run.path) for run in runs]
    (note if as_json else print)(f"Submitted job {reply['job_id']}: {folder.path}")
    sys.stdout.flush()
    if wait:
        reply["state"] = wait_and_explain(runs)
    if as_json:
        print(json.dumps(reply))
    if wait and reply["state"] != "completed":
        sys.exit(EXIT_FAILED)


def wait_and_explain(runs: "list[RunDir]", timeout_seconds: float | None = None) -> str:
    """Returns "completed" if all did, else the state of the first that did not."""
    from hpcdl.monitor.watch import wait
    from hpcdl.monitor.why import diagnose

    def announce(status: "Status") -> None:
        note(f"{status.name}: {status.state}")

    found = wait(runs, timeout_seconds=timeout_seconds, on_change=announce)
    unfinished = [status for status in found if status.state != "completed"]
    for status in unfinished:
        note(f"error: {status.name}: {diagnose(status)}")
    return unfinished[0].state if unfinished else "completed"


def _array_id(element: str) -> str:
    return element[: len(element) - len(element.lstrip("0123456789"))]
