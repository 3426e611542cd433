"""Quicker backward passes than PyTorch's own for some convolutions, on the CPU.

The forward pass stays direct, because its rounding decides ReLUs and the ties of max pooling.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hpcdl.config.caffe.net import Shape
from hpcdl.nets import fourier, winograd
from hpcdl.nets.products import has_slow_mkl, linear_gradients

Gradients = tuple[Tensor | None, Tensor, Tensor | None]  # the bottom's, weight's and bias's
# It is given the top's gradient, the bottom, the weight, the padding, and whether the first is
# wanted. It may leave the bias's gradient to the caller.
Shortcut = Callable[[Tensor, Tensor, Tensor, Shape, bool], Gradients]

_POINTWISE_PIXELS_PER_CHANNEL = 4  # with more, oneDNN's own convolution is as quick


def best_shortcut(
    bottom: Shape, weight: Shape, top: Shape, padding: Shape, *, bf16: bool = False
) -> Shortcut | None:
    """For a 2-D convolution without stride or dilation, if any pays."""
    groups = bottom[1] // weight[1]
    if padding[0] >= weight[2] or padding[1] >= weight[3]:  # some outputs see only padding
        return None
    if bf16 and torch.cpu._is_amx_tile_supported():  # there, multiplications cost next to nothing
        return None
    if weight[2:] == (1, 1) and groups == 1:
        pixels = math.prod(top) // top[1]
        is_wide = pixels <= _POINTWISE_PIXELS_PER_CHANNEL * max(weight[:2])
        return _pointwise_gradients if is_wide else None
    if bf16:  # which has too few digits for the transforms
        return None
    if groups == 1 and not has_slow_mkl() and fourier.pays(bottom, weight, top, padding):
        return fourier.gradients
    rows = winograd.tile_rows(weight, top, groups)
    return partial(winograd.gradients, rows) if rows else None


def _pointwise_gradients(
    top_grad: Tensor, x: Tensor, weight: Tensor, padding: Shape, wants_x: bool
) -> Gradients:
    """A 1x1 convolution is an InnerProduct of each pixel."""
    dy, pixels = (images.permute(0, 2, 3, 1).flatten(0, 2) for images in (top_grad, x))
    x_grad, weight_grad = linear_gradients(dy, pixels, weight.flatten(1), wants_x, True)
    assert weight_grad is not None
    if x_grad is not None:
        x_grad = x_grad.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)
    return x_grad, weight_grad.view(weight.shape), None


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
        found = list(ctx.shortcut(top_grad, *ctx.saved_tensors, ctx.padding, wanted[0]))
        if wanted[2] and found[2] is None:
            found[2] = top_grad.sum((0, 2, 3))
        return *(grad if wanted[index] else None for index, grad in enumerate(found)), None, None
