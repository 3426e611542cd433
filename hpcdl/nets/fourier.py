"""The backward pass of a convolution of small images, with a third of the multiplications or fewer.

At each frequency of the whole image, the convolution is a matrix product over the channels. A
complex frequency is taken as three real points, by Re(abc) = 4/3 * sum of Re(aw) Re(bw) Re(cw) over
the cube roots w of 1. So every step is a real matrix product, which at these sizes beats an FFT.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from hpcdl.config.caffe.net import Shape

_LEAST_SAVING = 2.5  # times fewer multiplications; below this, the passes over memory cost more
_LEAST_MULTIPLICATIONS = 3 * 10**7  # of a forward pass; below this, the extra calls cost more
_SLICE_ELEMENTS = 1 << 21  # bounds each temporary

_Pair = tuple[Tensor, Tensor]  # a matrix for the height, and one for the width


class _Transforms(NamedTuple):
    """What takes each of the three to the points, along one axis."""

    inputs: Tensor
    kernel: Tensor
    outputs: Tensor


def _points(period: int) -> list[tuple[float, float, float]]:
    """Each one's angle, phase and share of the sum. The first is the constant."""
    found = []
    for frequency in range(period // 2 + 1):
        phases, share = (3, 8 / 3) if 2 * frequency % period else (1, 1)
        angle = math.tau * frequency / period
        found += [(angle, math.tau * turn / 3, share / period) for turn in range(phases)]
    return found


@cache
def _transforms(size: int, kernel: int, pad: int) -> _Transforms:
    # The image wraps around, so one margin serves as the padding of both sides.
    points = torch.tensor(_points(size + pad), dtype=torch.float64, device="cpu")
    angle, phase, share = points.t().unsqueeze(2)

    def waves(*positions: int) -> Tensor:
        return torch.cos(phase + angle * torch.arange(*positions, device="cpu"))

    return _Transforms(
        waves(0, -size, -1).float(),
        (share * waves(-pad, kernel - pad)).float(),
        waves(size + 2 * pad - kernel + 1).float(),
    )


def pays(bottom: Shape, weight: Shape, top: Shape, padding: Shape) -> bool:
    """For a convolution without stride, dilation or groups."""
    direct = math.prod((*top, *weight[1:]))
    if direct < _LEAST_MULTIPLICATIONS:
        return False
    down, across = (len(_points(size + pad)) for size, pad in zip(bottom[2:], padding, strict=True))
    if down * across * weight[0] * weight[1] > _SLICE_ELEMENTS:
        return False
    products = 2 * down * across * math.prod((*top[:2], weight[1]))
    transforms = sum(
        count * channels * down * width * (height + across)
        for count, channels, height, width in (bottom, bottom, weight, weight, top)
    )
    return _LEAST_SAVING * (products + transforms) <= 2 * direct


def _to_points(images: Tensor, matrices: _Pair) -> Tensor:
    """(N, C, H, W) -> (points, N, C)."""
    (count, channels, height, width), (down, across) = images.shape, matrices
    rows = (down @ images.permute(2, 3, 0, 1).reshape(height, -1)).view(len(down), width, -1)
    return torch.bmm(across.expand(len(down), -1, -1), rows).view(-1, count, channels)


def _from_points(points: Tensor, matrices: _Pair, out: Tensor) -> None:
    """The adjoint of `_to_points`."""
    (count, channels, height, width), (down, across) = out.shape, matrices
    rows = torch.bmm(across.t().expand(len(down), -1, -1), points.view(len(down), len(across), -1))
    images = down.t() @ rows.flatten(1)
    out.copy_(images.view(height, width, count, channels).permute(2, 3, 0, 1))


def gradients(
    top_grad: Tensor, x: Tensor, weight: Tensor, padding: Shape, wants_x: bool
) -> tuple[Tensor, Tensor, Tensor]:
    down, across = map(_transforms, x.shape[2:], weight.shape[2:], padding)
    of_inputs, of_kernel, of_outputs = zip(down, across, strict=True)
    kernels = _to_points(weight, of_kernel)
    x_grad, weight_grad = torch.empty_like(x), torch.empty_like(weight)
    kernel_grads, bias_grad = torch.empty_like(kernels), x.new_zeros(len(weight))
    slices = math.ceil(len(kernels) * len(x) * max(weight.shape[:2]) / _SLICE_ELEMENTS)
    parts = zip(*(tensor.chunk(slices) for tensor in (x, top_grad, x_grad)), strict=True)
    for index, (part, dy, dx) in enumerate(parts):
        outputs = _to_points(dy, of_outputs)
        bias_grad += outputs[0].sum(0)
        if wants_x:
            _from_points(torch.bmm(outputs, kernels), of_inputs, dx)
        inputs = _to_points(part, of_inputs)
        kernel_grads.baddbmm_(outputs.transpose(1, 2), inputs, beta=min(index, 1))
    _from_points(kernel_grads, of_kernel, weight_grad)
    return x_grad, weight_grad, bias_grad
