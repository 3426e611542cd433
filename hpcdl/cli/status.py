"""`hpcdl status`"""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from hpcdl import api
from hpcdl.base.log import note, warn
from hpcdl.base.units import counted
from hpcdl.cli import options
from hpcdl.cli.tables import print_columns
from hpcdl.runs.warnings import read_warnings

if TYPE_CHECKING:
    from hpcdl.monitor.status import Status


@click.command("status")
@options.any_runs
@click.option("--all", "show_all", is_flag=True, help="Older runs too.")
@options.states
@click.option("--name", metavar="TEXT", help="Only runs whose name holds this; * is anything.")
@options.as_json
def command(
    runs: tuple[str, ...], show_all: bool, states: list[str], name: str | None, as_json: bool
) -> None:
    """Show the state of runs, their progress and the time left.

    With no RUN, it lists the active and recent runs, newest first.

    \b
    Example:
      hpcdl status
      hpcdl status --state failed --name lenet
      hpcdl status lenet --json
    """
    from hpcdl.monitor import overview, sweeps
    from hpcdl.monitor.progress import facts, progress_of

    known = api.status_all(runs or None)
    found = overview.matching(known, states, name)
    for problem in {status.query_error for status in found if status.query_error}:
        warn(problem)
    is_filtered = bool(states or name)
    is_one = len(runs) == len(known) == 1 and not is_filtered
    if as_json:
        print(json.dumps(_to_json(found[0]) if is_one else [_to_json(item) for item in found]))
    elif is_one:
        from hpcdl.monitor.history import history

        print_columns([*facts(found[0], progress_of(found[0])), *history(found[0])])
    elif found:
        shown = found if runs else overview.newest_first(found)
        _print_table(shown if runs or show_all or is_filtered else overview.current(shown), found)
        if runs and sweeps.is_search(found):
            print("", *sweeps.summary_lines(found), sep="\n")
    else:
        note("No run matches." if known else "There are no runs yet. `hpcdl submit` starts one.")


def _print_table(shown: Sequence["Status"], found: Sequence["Status"]) -> None:
    header = ("NAME", "STATE", "JOB", "ATTEMPTS", "PROGRESS", "LEFT", "AGE", "METRIC", "RUN")
    if shown:
        print_columns([header, *map(_row, shown)])
    sys.stdout.flush()
    for status in shown:
        for text in read_warnings(status.run).values():
            warn(f"{status.name}: {text}")
    if left_out := len(found) - len(shown):
        note(f"`hpcdl status --all` shows {counted(left_out, 'more run')}.")


def _to_json(status: "Status") -> dict[str, Any]:
    from hpcdl.monitor.progress import progress_of

    warnings = list(read_warnings(status.run).values())
    return {**status.to_json(), "progress": asdict(progress_of(status)), "warnings": warnings}


def _row(status: "Status") -> list[object]:
    """No cell is empty or, but for names, holds a space: awk can count the columns."""
    from hpcdl.monitor.overview import age, main_metric
    from hpcdl.monitor.progress import duration, progress_of
    from hpcdl.runs.catalog import created_at
    from hpcdl.runs.summary import summary_or_blank

    summary = summary_or_blank(status.run)
    progress = progress_of(status, summary)
    steps = progress.steps_text().partition(" ")[0] or "-"
    left = duration(progress.seconds_left).replace(" ", "") or "-"
    job = status.job_id or "-"
    latest = age(created_at(status.run)), main_metric(status, summary) or "-"
    return [status.name, status.state, job, status.attempts, steps, left, *latest, status.run.path]
