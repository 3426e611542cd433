"""Arguments and flags that several commands share, apart from those of a request."""

from typing import get_args

import click

from hpcdl.base.errors import InputError, suggest


def _newest_here() -> str:
    from hpcdl.base.log import note
    from hpcdl.runs.catalog import newest_here

    if click.get_current_context().resilient_parsing:  # a press of Tab
        return ""
    note(f"The newest run here is {(folder := newest_here())}")
    return str(folder)


def _known_states(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str]:
    from hpcdl.runs.attempts import State

    states = [state for text in given for state in text.lower().split(",")]
    for state in set(states).difference(known := get_args(State)):
        raise InputError(f"--state cannot be {state!r}. {suggest(state, known)}")
    return states


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
run = click.argument("run")
runs = click.argument("runs", nargs=-1, required=True, metavar="RUN...")
# The newest may be a sweep, whose folder is then the value.
run_or_newest = click.argument("run", required=True, default=_newest_here, metavar="[RUN]")
runs_or_newest = click.argument(
    "runs", nargs=-1, required=True, default=lambda: [_newest_here()], metavar="[RUN]..."
)
any_runs = click.argument("runs", nargs=-1, metavar="[RUN]...")
wait = click.option("--wait", is_flag=True, help="Wait for the end; exit 0 only if it completed.")
site = click.option("--site", metavar="NAME|FILE", help="The site profile.")
scheduler = click.option("--scheduler", metavar="NAME", help="Default: detected.")

model = click.option(
    "--model", metavar="NET", help="A .prototxt, a bundled net, or my_pkg.nets:build."
)
net_of_solver = click.option("--solver", metavar="FILE", help="Take the net from this solver.")
stages = click.option(
    "--stage",
    "stages",
    metavar="A,B",
    help="The net's stages.",
    callback=lambda _context, _option, text: [stage for stage in (text or "").split(",") if stage],
)
level = click.option("--level", type=int, help="The net's level.")
states = click.option(
    "--state",
    "states",
    multiple=True,
    metavar="STATE",
    callback=_known_states,
    help="Only runs in this state; repeatable.",
)
POSITIVE = click.IntRange(min=1)


def remote_host() -> str | None:
    """The ssh host that this command is for."""
    return click.get_current_context().find_root().params.get("remote") or None


def required_host(usage: str) -> str:
    if not (host := remote_host()):
        raise InputError(f"name the cluster: `hpcdl --remote HOST {usage}`.")
    return host
