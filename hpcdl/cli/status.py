import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from hpcdl.base.log import note, warn
from hpcdl.cli import options as o

if TYPE_CHECKING:
    from hpcdl.monitor.status import Status


def command(
    runs: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Default: all.")] = None,
    as_json: o.Json = False,
) -> None:
    """Show the state of runs, how far they have got and the time left.

    \b
    Example:
      hpcdl status
      hpcdl status lenet --json
    """
    from hpcdl.cli.tables import print_columns
    from hpcdl.monitor.progress import facts, progress_of
    from hpcdl.monitor.status import statuses
    from hpcdl.runs import catalog

    found = statuses(catalog.find_all(runs) if runs else catalog.known_runs())
    for problem in {status.query_error for status in found if status.query_error}:
        warn(problem)
    is_one = len(runs or []) == len(found) == 1
    if as_json:
        print(json.dumps(_to_json(found[0]) if is_one else [_to_json(item) for item in found]))
    elif is_one:
        print_columns(facts(found[0], progress_of(found[0])))
    elif found:
        header = ("NAME", "STATE", "JOB", "ATTEMPTS", "PROGRESS", "LEFT", "RUN")
        print_columns([header, *map(_row, found)])
    else:
        note("There are no runs yet. `hpcdl submit` starts one.")


def _to_json(status: "Status") -> dict[str, Any]:
    from dataclasses import asdict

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
