"""`hpcdl inspect`"""

import json
import re
from typing import Annotated, Any

import typer

from hpcdl.base.errors import InputError
from hpcdl.base.log import warn
from hpcdl.cli.options import Json
from hpcdl.cli.tables import print_columns


def command(
    model: Annotated[str, typer.Option(help="A prototxt, a bundled net, or my_pkg.nets:build.")],
    phase: Annotated[str, typer.Option(help="train or test.")] = "test",
    stage: Annotated[list[str] | None, typer.Option(help="A stage to include; repeatable.")] = None,
    level: Annotated[int | None, typer.Option(help="The level to include.")] = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="An input's shape, as data=64,3,32,32; repeatable.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a net's shapes, parameters and FLOPs. It needs no data.

    Example: hpcdl inspect --model alexnet
    """
    from hpcdl.config.caffe.net import NetState, describe, parse_phase
    from hpcdl.config.training import model_source

    given = dict(map(_shape, shape or ()))
    state = NetState(level=level, stage=stage or [])
    source = model_source(model, parse_phase(phase, "--phase"), state)
    if not source.factory:
        describe(source)  # a bad file is refused before torch loads

    from hpcdl.data.shapes import shapes_in_data
    from hpcdl.nets.build import build_net
    from hpcdl.nets.summary import summarize

    device = "cpu" if source.factory else "meta"
    net = build_net(source, shapes_in_data(source) | given, device=device)
    for name in given.keys() - net.input_shapes.keys():
        raise InputError(f"--shape {name}: the inputs are {', '.join(net.input_shapes)}. Name one.")
    for text in net.warnings:
        warn(text)
    summary = summarize(net)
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
