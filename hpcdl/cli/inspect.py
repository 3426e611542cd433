"""`hpcdl inspect`"""

import json
import re
from typing import Annotated, Any

import typer

from hpcdl.errors import InputError, warn


def command(
    model: Annotated[str, typer.Option(help="A prototxt, a bundled net, or my_pkg.nets:build.")],
    phase: Annotated[str, typer.Option(help="train or test.")] = "test",
    stage: Annotated[list[str] | None, typer.Option(help="A stage to include; repeatable.")] = None,
    level: Annotated[int | None, typer.Option(help="The level to include.")] = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="An input's shape, as data=64,3,32,32; repeatable.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a net's shapes, parameters and FLOPs. It needs no data.

    Example: hpcdl inspect --model alexnet
    """
    from hpcdl.config.net import NetState, describe
    from hpcdl.config.training import model_source

    if phase.lower() not in ("train", "test"):
        raise InputError(f"--phase cannot be '{phase}'. Use train or test.")
    given = dict(map(_shape, shape or ()))
    state = NetState(level=level, stage=stage or [])
    source = model_source(model, "TRAIN" if phase.lower() == "train" else "TEST", state)
    if not source.factory:
        describe(source)  # a bad file is refused before torch loads

    from hpcdl.nets.build import build_net
    from hpcdl.nets.summary import summarize
    from hpcdl.probe import shapes_in_data

    device = "cpu" if source.factory else "meta"
    net = build_net(source, shapes_in_data(source) | given, device=device)
    for name in given.keys() - net.input_shapes.keys():
        raise InputError(f"--shape {name}: the inputs are {', '.join(net.input_shapes)}. Name one.")
    for text in net.warnings:
        warn(text)
    summary = summarize(net)
    print(json.dumps(summary) if as_json else _table(summary))


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (parts := re.fullmatch(r"(.+)=([1-9]\d{0,9}(?:[,x][1-9]\d{0,9})*)", text)):
        raise InputError(f"--shape {text}: write it as NAME=SIZES, such as data=64,3,32,32.")
    return parts[1], tuple(map(int, re.split("[,x]", parts[2])))


def _table(summary: dict[str, Any]) -> str:
    rows = [("layer", "type", "top shapes", "parameters", "MFLOPs")]
    for layer in [*summary["layers"], {**summary, "name": "total", "type": "", "tops": {}}]:
        shapes = ", ".join("x".join(map(str, top)) or "scalar" for top in layer["tops"].values())
        params = f"{layer['params']:,}" if layer["params"] else ""
        flops = f"{layer['flops'] / 1e6:,.1f}" if layer["flops"] else ""
        rows.append((layer["name"], layer["type"], shapes, params, flops))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pattern = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<<>>", widths, strict=True))
    return "\n".join(pattern.format(*row).rstrip() for row in rows)
