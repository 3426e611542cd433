"""`hpcdl stacks`"""

import json
from dataclasses import asdict

import click

from hpcdl import api
from hpcdl.base.units import parse_seconds
from hpcdl.cli import options
from hpcdl.cli.tables import print_columns

FRAMES_SHOWN = 12


@click.command("stacks")
@options.run_or_newest
@click.option("--sample", metavar="10s", help="Watch this long, and show where the time goes.")
@options.as_json
def command(run: str, sample: str | None, as_json: bool) -> None:
    """Show where each rank of a job is, and which is stuck.

    The job goes on. With no RUN, it takes the newest run here.

    \b
    Example:
      hpcdl stacks lenet --sample 10s
    """
    view = (
        api.stacks(run, sample_seconds=parse_seconds(sample, "--sample"))
        if sample
        else api.stacks(run)
    )
    if as_json:
        print(json.dumps({**asdict(view), "summary": view.summary}))
        return
    for group in view.groups:
        hidden = len(group.stack) - FRAMES_SHOWN
        frames = [*group.stack[:FRAMES_SHOWN], *[f"and {hidden} more"] * (hidden > 0)]
        print_columns([[group.text], *([f"    {frame}"] for frame in frames)])
    if sample and view.shares:
        print()
        rows = [
            (
                one.rank,
                one.host,
                *(f"{share:.0%}" for share in (one.data, one.computing, one.waiting)),
            )
            for one in view.shares
        ]
        print_columns([("RANK", "HOST", "DATA", "COMPUTING", "WAITING"), *rows], right=3)
    suspect = f"Suspect: rank {view.suspect}; {view.reason}."
    print("", view.summary + ".", sep="\n")
    if view.collective:
        print(f"The flight recorder: {view.collective}.")
    print("No rank stands out." if view.suspect is None else suspect)
