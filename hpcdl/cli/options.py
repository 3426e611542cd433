"""Arguments and flags that several commands share, apart from those of a request."""

import click

as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
run = click.argument("run")
runs = click.argument("runs", nargs=-1, required=True, metavar="RUN...")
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
POSITIVE = click.IntRange(min=1)
