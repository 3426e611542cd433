"""`hpcdl clean`"""

import json
import re
import sys

import click

from hpcdl.base.errors import EXIT_FAILED
from hpcdl.base.log import note
from hpcdl.base.units import counted, format_bytes, parse_seconds
from hpcdl.cli import options
from hpcdl.cli.tables import print_columns


@click.command("clean")
@options.any_runs
@click.option(
    "--older-than", metavar="30d", help="Since a run ended. Default: 30d, or 0 with a RUN."
)
@options.states
@click.option("--yes", is_flag=True, help="Delete them.")
@options.as_json
def command(
    runs: tuple[str, ...], older_than: str | None, states: list[str], yes: bool, as_json: bool
) -> None:
    """List old runs and their sizes; delete them with --yes.

    It keeps each run that may be alive, or that a live one waits for or reads.

    \b
    Example:
      hpcdl clean --older-than 30d
      hpcdl clean --older-than 2d --state failed --yes
    """
    from hpcdl.api.jobs import clean
    from hpcdl.monitor.overview import age

    least = older_than or ("0" if runs else "30d")
    seconds = 0 if re.fullmatch("0+[dhms]?", least) else parse_seconds(least, "--older-than")
    found = clean(runs or None, older_than_seconds=seconds, states=states, delete=yes)
    going = [one for one in found if not one.kept_because]
    size, count = sum(one.size for one in going), sum(len(one.statuses) for one in going)
    if as_json:
        listed = [{"run": str(one.folder), "bytes": one.size} for one in going]
        print(json.dumps({"runs": listed, "bytes": size, "deleted": yes}))
    elif going:
        cells = [
            (one.state, age(one.ended_at), format_bytes(one.size), one.folder) for one in going
        ]
        print_columns([("STATE", "ENDED", "SIZE", "RUN"), *cells])
        total = f"{format_bytes(size)} in {counted(count, 'run')}"
        print(f"Freed {total}." if yes else f"With --yes, this would free {total}.")
    else:
        note(f"There is nothing to delete that has been over for {least} or more.")
    sys.stdout.flush()
    for one in found:
        if one.kept_because:
            note(f"Kept {one.folder}: {one.kept_because}.")
    if any(one.has_failed for one in found):
        sys.exit(EXIT_FAILED)
