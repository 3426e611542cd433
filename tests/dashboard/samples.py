"""Run directories written without training."""

import json
from pathlib import Path

from hpcdl.runs import leases, submissions
from hpcdl.runs.attempts import AttemptEnd, record_end
from hpcdl.runs.directory import RunDir

STEP = (
    '{"attempt": 1, "iteration": %d, "phase": "train", "loss": %r, "lr": 0.01, '
    '"samples_per_second": 1500.5, "step_ms": 40.25, "time": %d.5}\n'
)


def make_run(folder, *, name=None, state="completed", solver=None, site=None, deadline=None):
    """A running one is held by this process; a pending one has a job that never started."""
    run = RunDir(Path("runs", folder).resolve())
    run.logs.mkdir(parents=True)
    site = site or {"scheduler": "local"}
    training = {"solver": solver or {"max_iter": 100}}
    run.write_record({"name": name or folder, "site": site, "training": training})
    if state == "pending":
        submission = submissions.Submission(scheduler=site["scheduler"], job_id=folder)
        submissions.write_submission(run, submission)
        return run
    leases.take_lease(run, hosts=("node1", "node2"), ranks=4, deadline=deadline)
    if state != "running":
        end_run(run, state)
    return run


def end_run(run, state="completed", **fields):
    cause = "completed" if state == "completed" else "rank_failed"
    record_end(run, AttemptEnd(state=state, cause=cause, attempt=1, **fields))


def add(run, iteration, phase="train", attempt=1, **values):
    record = {"attempt": attempt, "iteration": iteration, "phase": phase, **values}
    append(run, json.dumps(record) + "\n")


def add_steps(run, iterations, loss=lambda iteration: 1 / iteration):
    with run.metrics_file.open("a") as file:
        file.writelines(STEP % (number, loss(number), number) for number in iterations)


def append(run, text):
    with run.metrics_file.open("ab") as file:
        file.write(text if isinstance(text, bytes) else text.encode())


def copies(run, count):
    """Much quicker than writing each, which syncs every file."""
    files = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    for number in range(count):
        for path, content in files.items():
            twin = run.path.with_name(f"{run.path.name}{number}") / path.relative_to(run.path)
            twin.parent.mkdir(parents=True, exist_ok=True)
            twin.write_bytes(content)
