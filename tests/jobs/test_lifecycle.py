"""The state machine's verdicts, as a table."""

import pytest

from hpcdl.base.timers import Timers
from hpcdl.monitor.lifecycle import Answer, Facts, Phase, judge, reason_not_to_start
from hpcdl.runs.attempts import AttemptEnd
from hpcdl.runs.leases import Lease
from hpcdl.runs.submissions import Cancellation, Submission
from hpcdl.schedulers.base import QueueEntry

QUEUED = Submission(scheduler="slurm", job_id="7", tag="new", earlier_job_ids=["6"])
UNCONFIRMED = Submission(scheduler="slurm", job_id=None, tag="new")
LEASE = Lease(attempt=1, host="node01", pid=1, process="", started_at=0)
LOST = AttemptEnd(state="failed", cause="lost", ended_at=100)
COMPLETED = AttemptEnd(state="completed", cause="completed")
FAILED = AttemptEnd(state="failed", cause="rank_failed", exit_code=1)
SAVED = AttemptEnd(state="timeout", cause="walltime", resumable=True, continued=True)
TERMINATED = AttemptEnd(state="cancelled", cause="signal", signal="SIGTERM")
UNLISTED, SILENT = Answer(job_id="7"), Answer(job_id="7", error="timed out")


def listed(state):
    return Answer(job_id="7", entry=QueueEntry(state, state.upper()))


def silent_for(seconds):
    return {"lease": LEASE, "silent_seconds": seconds, "vanished": LOST}


CASES = {
    "waiting": ({}, listed("pending"), "QUEUED pending"),
    "no answer": ({}, SILENT, "UNSURE unknown"),
    "a new state": ({}, listed("unknown"), "UNSURE unknown"),
    "alive, unlisted": (silent_for(1), UNLISTED, "RUNNING running"),
    "alive, said to have failed": (silent_for(1), listed("failed"), "RUNNING running"),
    "alive, no answer": (silent_for(1), SILENT, "RUNNING running"),
    "alive just now": (silent_for(8), UNLISTED, "UNSURE unknown"),
    "killed": (silent_for(60), UNLISTED, "OVER failed"),
    "suspended": (silent_for(600), listed("running"), "RUNNING running"),
    "its record is late": (silent_for(60), listed("completed"), "UNSURE unknown"),
    "completed, no answer": ({"end": COMPLETED}, SILENT, "OVER completed"),
    "requeued by the scheduler": ({"end": TERMINATED}, listed("pending"), "QUEUED pending"),
    "deleted": ({"end": TERMINATED}, UNLISTED, "OVER cancelled"),
    "deleted or requeued": ({"end": TERMINATED}, SILENT, "UNSURE unknown"),
    "going on": ({"end": SAVED}, listed("pending"), "QUEUED pending"),
    "not requeued": ({"end": SAVED}, UNLISTED, "OVER timeout"),
    "cancelled": ({"cancellation": Cancellation()}, SILENT, "OVER cancelled"),
    "cancelled, winding down": (
        silent_for(1) | {"cancellation": Cancellation()},
        UNLISTED,
        "LEAVING cancelled",
    ),
    "the cancellation was not taken": (
        {"cancellation": Cancellation(is_accepted=False)},
        listed("pending"),
        "QUEUED pending",
    ),
    "requeued as it obeyed a cancellation that was not taken": (
        {
            "end": AttemptEnd(state="cancelled", cause="cancelled"),
            "cancellation": Cancellation(is_accepted=False),
        },
        listed("pending"),
        "QUEUED pending",
    ),
    "cancelled after it failed": (
        {"end": FAILED, "cancellation": Cancellation()},
        UNLISTED,
        "OVER failed",
    ),
    "cancelled after it was killed": (
        silent_for(60) | {"cancellation": Cancellation(cancelled_at=160, was_alive=False)},
        UNLISTED,
        "OVER failed",
    ),
    "may yet appear": (
        {"submission": UNCONFIRMED, "submitted_seconds_ago": 5},
        Answer(),
        "UNSURE unknown",
    ),
    "never appeared": ({"submission": UNCONFIRMED}, Answer(), "OVER failed"),
}


@pytest.mark.parametrize(("facts", "answer", "expected"), CASES.values(), ids=CASES)
def test_the_verdict(facts, answer, expected):
    verdict = judge(Facts(**{"submission": QUEUED, "has_queue": True} | facts), answer, Timers())
    phase, state = expected.split()
    assert (verdict.phase, verdict.state) == (Phase[phase], state)


@pytest.mark.parametrize(
    ("end", "tag", "job_id", "may_start"),
    [
        (None, "new", "7", True),
        (SAVED, "new", "7", True),
        (FAILED, None, "8", True),  # the user's own sbatch of job.sh
        (None, "old", "6", False),
        (None, None, "6", False),
        (COMPLETED, "new", "7", False),
    ],
)
def test_which_job_may_start(end, tag, job_id, may_start):
    reason = reason_not_to_start(Facts(submission=QUEUED, end=end), tag, job_id)
    assert (reason is None) == may_start
