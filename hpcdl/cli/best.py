"""`hpcdl best`"""

import csv
import json
import re
import sys
from dataclasses import replace

import click

from hpcdl import api
from hpcdl.base.log import note
from hpcdl.base.text import without_formula
from hpcdl.cli import options
from hpcdl.cli.tables import print_columns


@click.command("best")
@options.runs_or_newest
@click.option("--metric", metavar="NAME", help="Any logged one. Default: the sweep's, or a test's.")
@click.option("--goal", metavar="min|max", help="Default: the sweep's, or as the name suggests.")
@click.option("--top", type=options.POSITIVE, metavar="N", help="Only the best N.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the result as CSV.")
@options.as_json
def command(
    runs: tuple[str, ...],
    metric: str | None,
    goal: str | None,
    top: int | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Rank a sweep's runs by a metric, the best first.

    With no RUN, it takes the newest sweep or run here.

    \b
    Example:
      hpcdl best search
      hpcdl best search --metric val/loss --goal min --top 3 --csv
    """
    if as_csv and as_json:
        raise click.UsageError("Give --csv or --json, not both.")
    board = api.best(runs, metric=metric, goal=goal)
    board = replace(board, runs=board.runs[:top])
    if not board.metric:
        note("No run has logged a metric yet. A script does so with hpcdl.log(step, loss=...).")
    keys = list(dict.fromkeys(key for one in board.runs for key in one.values))
    if as_json:
        print(json.dumps(board.to_json()))
    elif as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        own = ["run", "state", board.metric or "metric"]
        writer.writerow(map(_cell, own + [f"values.{k}" if k in own else k for k in keys]))
        for one in board.runs:
            cells = [str(one.run.path), one.state, one.metric, *map(one.values.get, keys)]
            writer.writerow(map(_cell, cells))
    else:
        rows: list[list[object]] = [["RANK", board.metric or "METRIC", *keys, "STATE", "RUN"]]
        for place, one in enumerate(board.runs, 1):
            score = ("-", "-") if one.metric is None else (place, f"{one.metric:.6g}")
            values = [one.values.get(key) or "-" for key in keys]
            rows.append([*score, *values, one.state, one.run.path])
        print_columns(rows)


def _cell(value: object) -> object:
    """A swept value is text, but a negative number must stay one."""
    if isinstance(value, str) and not re.fullmatch(r"-[0-9.]+([eE][-+]?[0-9]+)?", value):
        return without_formula(value)
    return value
