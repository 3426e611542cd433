"""`hpcdl why`"""

import json
from dataclasses import asdict

import click

from hpcdl import api
from hpcdl.cli import options


@click.command("why")
@options.run_or_newest
@options.as_json
def command(run: str, as_json: bool) -> None:
    """Say why a run is waiting or failed, and what to do.

    With no RUN, it takes the newest run here.

    \b
    Example:
      hpcdl why lenet
    """
    explanation = api.why(run)
    print(json.dumps(asdict(explanation)) if as_json else explanation)
