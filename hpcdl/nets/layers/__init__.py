"""Caffe's layer types, one module a family. Importing this registers them."""

from hpcdl.nets.layers import (
    accuracy,
    activations,
    arithmetic,
    linear,
    losses,
    lrn,
    normalization,
    pooling,
    recurrent,
    shaping,
    sources,
    sparse,
)

__all__ = [
    "accuracy",
    "activations",
    "arithmetic",
    "linear",
    "losses",
    "lrn",
    "normalization",
    "pooling",
    "recurrent",
    "shaping",
    "sources",
    "sparse",
]
