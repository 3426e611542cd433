"""Convolutions whose backward pass takes fewer multiplications than the direct one, on the CPU.

The forward pass stays direct, because its rounding decides ReLUs and the ties of max pooling.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hpcdl.config.caffe.net import Shape
from hpcdl.nets import fourier, winograd
from hpcdl.nets.products import has_slow_mkl

# (top's gradient, bottom, weight, padding, whether the first is wanted) -> the gradients of the
# bottom, the weight and the bias.
Shortcut = Callable[[Tensor, Tensor, Tensor, Shape, bool], tuple[Tensor, Tensor, Tensor]]


def best_shortcut(bottom: Shape, weight: Shape, top: Shape, padding: Shape) -> Shortcut | None:
    """For a 2-D convolution without stride or dilation, if any pays."""
    groups = bottom[1] // weight[1]
    if padding[0] >= weight[2] or padding[1] >= weight[3]:  # some outputs see only padding
        return None
    if groups == 1 and not has_slow_mkl() and fourier.pays(bottom, weight, top, padding):
        return fourier.gradients
    rows = winograd.tile_rows(weight, top, groups)
    return partial(winograd.gradients, rows) if rows else None


class Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Shape, shortcut: Shortcut
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding, ctx.shortcut = padding, shortcut
        return torch.conv2d(x, weight, bias, 1, padding, 1, x.shape[1] // weight.shape[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, top_grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        found = ctx.shortcut(top_grad, *ctx.saved_tensors, ctx.padding, wanted[0])
        return *(grad if wanted[index] else None for index, grad in enumerate(found)), None, None
