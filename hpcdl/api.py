"""Nets from Python: `hpcdl.load_net`, and layer types of your own."""

import os
from pathlib import Path

from hpcdl.config.net import Phase, describe
from hpcdl.config.training import model_source
from hpcdl.errors import InputError, warn
from hpcdl.nets.build import build_net
from hpcdl.nets.layer import Layer, register_layer
from hpcdl.nets.net import Net
from hpcdl.nets.weights import load_weights
from hpcdl.probe import probe_inputs

__all__ = ["Layer", "load_net", "register_layer"]

_PHASES: dict[str, Phase] = {"train": "TRAIN", "test": "TEST"}


def load_net(
    model: str | os.PathLike[str],
    weights: str | os.PathLike[str] | None = None,
    phase: str = "test",
) -> Net:
    """An nn.Module that maps a dict of input tensors to a dict of all named blobs.

    `model` is a .prototxt, a bundled net's name or `my_pkg.nets:build`. `weights` is a
    .caffemodel or .safetensors file; without it the net's fillers give the weights.
    """
    if phase.lower() not in _PHASES:
        raise InputError(f"phase must be 'train' or 'test', not '{phase}'.")
    source = model_source(os.fspath(model), _PHASES[phase.lower()])
    for message in () if source.factory else describe(source).warnings:
        warn(message)
    net = build_net(source, probe_inputs(source).shapes)
    if weights is not None:
        load_weights(net, Path(weights))
    return net
