"""Caffe's ways to fill a blob."""

import math
from typing import Any

import torch
from torch import Tensor

from hpcdl.config.caffe.net import Shape
from hpcdl.config.caffe.schema import enum_name


def filled(shape: Shape, filler: Any, seed: int) -> Tensor:
    """Always drawn on the CPU, so that every device and rank gets the same values."""
    blob = torch.empty(shape, device="cpu")
    if isinstance(filler, float | int):
        return blob.fill_(filler)
    if filler.type == "constant" or not blob.numel():
        return blob.fill_(filler.value)
    generator = torch.Generator().manual_seed(seed)
    match filler.type:
        case "uniform":
            return blob.uniform_(filler.min, filler.max, generator=generator)
        case "gaussian":
            blob.normal_(filler.mean, filler.std, generator=generator)
            if filler.sparse >= 0:
                blob *= torch.empty_like(blob).uniform_(generator=generator) < (
                    filler.sparse / shape[0]
                )
            return blob
        case "xavier":
            bound = math.sqrt(3 / _fan(shape, filler))
            return blob.uniform_(-bound, bound, generator=generator)
        case "msra":
            return blob.normal_(0, math.sqrt(2 / _fan(shape, filler)), generator=generator)
        case "positive_unitball":
            rows = blob.uniform_(generator=generator).view(shape[0], -1)
            rows /= rows.sum(1, keepdim=True)
            return blob
        case _:
            return _bilinear(blob)


def _fan(shape: Shape, filler: Any) -> float:
    count = math.prod(shape)
    fan_in = count / shape[0] if shape else 1
    fan_out = count / shape[1] if len(shape) > 1 else count
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    return fans[enum_name(filler, "variance_norm")]


def _bilinear(blob: Tensor) -> Tensor:
    """The kernel with which a Deconvolution interpolates."""
    if blob.dim() != 4 or blob.shape[2] != blob.shape[3]:
        raise ValueError("the bilinear filler needs a square 2-D kernel")
    side = blob.shape[3]
    factor = math.ceil(side / 2)
    ramp = 1 - (torch.arange(side, device="cpu") / factor - (side - 1) / (2 * factor)).abs()
    return blob.copy_(torch.outer(ramp, ramp))
