import json
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from hpcdl.cli import options as o
from hpcdl.errors import note, warn

if TYPE_CHECKING:
    from hpcdl.jobs.status import Status


def command(
    runs: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Default: all.")] = None,
    as_json: o.Json = False,
) -> None:
    """Show the state of runs.

    \b
    Example:
      hpcdl status
      hpcdl status lenet --json
    """
    from hpcdl.jobs.status import statuses
    from hpcdl.runs import catalog

    found = statuses(catalog.find_all(runs) if runs else catalog.known_runs())
    for problem in {status.query_error for status in found if status.query_error}:
        warn(problem)
    is_one = len(runs or []) == len(found) == 1
    if as_json:
        print(json.dumps(found[0].to_json() if is_one else [item.to_json() for item in found]))
    elif is_one:
        _print_details(found[0])
    elif found:
        rows = [(s.name, s.state, s.job_id or "-", s.attempts, s.run.path) for s in found]
        from hpcdl.cli.tables import print_columns

        print_columns([("NAME", "STATE", "JOB", "ATTEMPTS", "RUN"), *rows])
    else:
        note("There are no runs yet. `hpcdl submit` starts one.")


def _print_details(status: "Status") -> None:
    from hpcdl.cli.tables import print_columns

    entry, lease = status.entry, status.lease
    native = (
        f" ({entry.reason or entry.native_state})" if entry and status.scheduler != "local" else ""
    )
    rows = [
        ("name", status.name),
        ("state", status.state + native),
        ("job", f"{status.job_id} ({status.scheduler})" if status.job_id else "in the foreground"),
        ("attempts", status.attempts),
        ("run", status.run.path),
    ]
    if lease and lease.hosts:
        more = f" and {len(lease.hosts) - 8} more" if len(lease.hosts) > 8 else ""
        rows.append(("ranks", f"{lease.ranks} on {', '.join(lease.hosts[:8])}{more}"))
    print_columns(rows)
