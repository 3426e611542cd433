"""`hpcdl status`"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from hpcdl import api
from hpcdl.base.log import note, warn
from hpcdl.cli import options
from hpcdl.cli.tables import print_columns

if TYPE_CHECKING:
    from hpcdl.monitor.status import Status


@click.command("status")
@options.any_runs
@options.as_json
def command(runs: tuple[str, ...], as_json: bool) -> None:
    """Show the state of runs, their progress and the time left.

    \b
    Example:
      hpcdl status
      hpcdl status lenet --json
    """
    from hpcdl.monitor import sweeps
    from hpcdl.monitor.progress import facts, progress_of

    found = api.status_all(runs or None)
    for problem in {status.query_error for status in found if status.query_error}:
        warn(problem)
    is_one = len(runs) == len(found) == 1
    if as_json:
        print(json.dumps(_to_json(found[0]) if is_one else [_to_json(item) for item in found]))
    elif is_one:
        print_columns(facts(found[0], progress_of(found[0])))
    elif found:
        header = ("NAME", "STATE", "JOB", "ATTEMPTS", "PROGRESS", "LEFT", "RUN")
        print_columns([header, *map(_row, found)])
        if runs and sweeps.sweep_of(found):
            print("", *sweeps.summary_lines(found), sep="\n")
    else:
        note("There are no runs yet. `hpcdl submit` starts one.")


def _to_json(status: "Status") -> dict[str, Any]:
    from hpcdl.monitor.progress import progress_of

    return {**status.to_json(), "progress": asdict(progress_of(status))}


def _row(status: "Status") -> list[object]:
    """No cell is empty or, but for names, holds a space: awk can count the columns."""
    from hpcdl.monitor.progress import duration, progress_of

    progress = progress_of(status)
    steps = progress.steps_text().partition(" ")[0] or "-"
    left = duration(progress.seconds_left).replace(" ", "") or "-"
    job = status.job_id or "-"
    return [status.name, status.state, job, status.attempts, steps, left, status.run.path]
