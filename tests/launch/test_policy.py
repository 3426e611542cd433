"""What follows an attempt's end."""

import pytest

from hpcdl.launch.policy import History, Limits, Next, decide
from hpcdl.runs.attempts import AttemptEnd

FINISH, REQUEUE, RETRY = Next.FINISH, Next.REQUEUE, Next.RETRY_ELSEWHERE
WALLTIME = {"state": "timeout", "cause": "walltime", "resumable": True}
PREEMPTED = {"state": "cancelled", "cause": "signal", "signal": "SIGTERM", "resumable": True}
WARNED = {**PREEMPTED, "signal": "SIGUSR2"}
CRASH = {"state": "failed", "cause": "node_failure"}
TRAINER = {"must_progress": True}


def earlier(fields, **more):
    return {"ends": [AttemptEnd(**fields, attempt=1, **more)]}


@pytest.mark.parametrize(
    ("end", "history", "limits", "step", "state", "reason"),
    [
        ({"state": "completed", "cause": "completed"}, {}, {}, FINISH, "completed", ""),
        ({"state": "failed", "cause": "rank_failed"}, {}, {"retries": 3}, FINISH, "failed", ""),
        (WALLTIME, {}, {}, REQUEUE, "timeout", ""),
        (WALLTIME | {"resumable": False}, {}, {}, FINISH, "timeout", ""),
        (WALLTIME, {}, {"may_requeue": False}, FINISH, "timeout", ""),
        (WALLTIME, {}, {"max_attempts": 2}, FINISH, "timeout", "--max-attempts"),
        (WALLTIME, {"counted_from": 2}, {"max_attempts": 2}, REQUEUE, "timeout", ""),
        (WALLTIME | {"state": "cancelled", "cause": "cancelled"}, {}, {}, FINISH, "cancelled", ""),
        (PREEMPTED, {}, {}, REQUEUE, "cancelled", ""),
        (PREEMPTED, {}, {"sigterm_is_final": True}, FINISH, "cancelled", "deleted"),
        (WARNED, {}, {"sigterm_is_final": True}, REQUEUE, "cancelled", ""),
        (WARNED, {}, {"max_attempts": 1}, FINISH, "timeout", "--max-attempts"),
        (WALLTIME | {"iterations": 6}, {"saved_before": 5}, TRAINER, REQUEUE, "timeout", ""),
        (WALLTIME | {"iterations": 5}, {"saved_before": 5}, TRAINER, FINISH, "timeout", "progress"),
        (WARNED | {"iterations": 0}, {}, TRAINER, REQUEUE, "cancelled", ""),
        (WARNED | {"iterations": 0}, earlier(WARNED, iterations=0), TRAINER,
         FINISH, "timeout", "progress"),
        (CRASH, {}, {}, FINISH, "failed", ""),
        (CRASH, {}, {"retries": 1}, RETRY, "failed", ""),
        (CRASH, {"may_replace_job": False}, {"retries": 1}, FINISH, "failed", ""),
        (CRASH, earlier(CRASH), {"retries": 1}, FINISH, "failed", ""),
        (CRASH, earlier(WALLTIME), {"retries": 1}, RETRY, "failed", ""),
        (CRASH, earlier(CRASH) | {"counted_from": 2}, {"retries": 1}, RETRY, "failed", ""),
    ],
)  # fmt: skip
def test_what_follows_the_second_attempt(end, history, limits, step, state, reason):
    limits = Limits(**{"may_requeue": True, "max_attempts": 50} | limits)
    decided, recorded = decide(AttemptEnd(**end, attempt=2), History(**history), limits)
    assert (decided, recorded.state, recorded.continued) == (step, state, step is not FINISH)
    assert reason in recorded.detail and bool(reason) == bool(recorded.detail)
