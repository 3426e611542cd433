"""A net's shapes, parameters and FLOPs, without its data."""

from collections.abc import Mapping, Sequence
from typing import Any

from hpcdl.base.errors import InputError
from hpcdl.base.log import warn
from hpcdl.config.caffe.net import NetState, describe, parse_phase
from hpcdl.config.training import model_source


def inspect_net(
    model: str,
    phase: str = "test",
    *,
    stages: Sequence[str] = (),
    level: int | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
) -> dict[str, Any]:
    """What `hpcdl inspect --json` prints."""
    state = NetState(level=level, stage=list(stages))
    source = model_source(model, parse_phase(phase, "--phase"), state)
    if not source.factory:
        describe(source)  # a bad file is refused before torch loads

    from hpcdl.data.shapes import shapes_in_data
    from hpcdl.nets.build import build_net
    from hpcdl.nets.summary import summarize

    given = dict(input_shapes or {})
    device = "cpu" if source.factory else "meta"
    net = build_net(source, shapes_in_data(source) | given, device=device)
    for name in given.keys() - net.input_shapes.keys():
        raise InputError(f"--shape {name}: the inputs are {', '.join(net.input_shapes)}. Name one.")
    for text in net.warnings:
        warn(text)
    return summarize(net)
