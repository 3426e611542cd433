"""`hpcdl inspect`"""

import json
import re
from typing import Any

import click

from hpcdl.base.errors import InputError
from hpcdl.cli import options
from hpcdl.cli.tables import print_columns


@click.command("inspect")
@click.option(
    "--model", required=True, metavar="NET", help="A prototxt, a bundled net, or my_pkg.nets:build."
)
@click.option("--phase", default="test", metavar="train|test", help="The phase to include.")
@click.option(
    "--stage", "stages", multiple=True, metavar="NAME", help="A stage to include; repeatable."
)
@click.option("--level", type=int, metavar="N", help="The level to include.")
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="NAME=SIZES",
    help="An input's shape, as data=64,3,32,32; repeatable.",
)
@options.as_json
def command(
    model: str,
    phase: str,
    stages: tuple[str, ...],
    level: int | None,
    shapes: tuple[str, ...],
    as_json: bool,
) -> None:
    """Show a net's shapes, parameters and FLOPs.

    It needs no data.

    \b
    Example:
      hpcdl inspect --model alexnet
    """
    from hpcdl.api.inspection import inspect_net

    given = dict(map(_shape, shapes))
    summary = inspect_net(model, phase, stages=stages, level=level, input_shapes=given)
    if as_json:
        print(json.dumps(summary))
    else:
        print_columns(_rows(summary), right=2)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (parts := re.fullmatch(r"(.+)=([1-9]\d{0,9}(?:[,x][1-9]\d{0,9})*)", text)):
        raise InputError(f"--shape {text}: write it as NAME=SIZES, such as data=64,3,32,32.")
    return parts[1], tuple(map(int, re.split("[,x]", parts[2])))


def _rows(summary: dict[str, Any]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("layer", "type", "top shapes", "parameters", "MFLOPs")]
    for layer in [*summary["layers"], {**summary, "name": "total", "type": "", "tops": {}}]:
        shapes = ", ".join("x".join(map(str, top)) or "scalar" for top in layer["tops"].values())
        params = f"{layer['params']:,}" if layer["params"] else ""
        flops = f"{layer['flops'] / 1e6:,.1f}" if layer["flops"] else ""
        rows.append((layer["name"], layer["type"], shapes, params, flops))
    return rows
