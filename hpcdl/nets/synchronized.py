"""Batch normalisation over all ranks' samples. torch's own needs GPUs and torch.distributed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm

SumOverRanks = Callable[[Tensor], Tensor]  # in place


def synchronize_batch_norm(net: nn.Module, sum_over_ranks: SumOverRanks) -> None:
    """From now on, all ranks must run the net's training passes together."""
    for layer in net.modules():
        if isinstance(layer, _BatchNorm):
            layer.forward = partial(_module_forward, layer, layer.forward, sum_over_ranks)  # type: ignore[method-assign]
        elif hasattr(layer, "sum_over_ranks"):
            layer.sum_over_ranks = sum_over_ranks  # type: ignore[assignment]


def normalize_together(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, sum_over_ranks: SumOverRanks
) -> tuple[Tensor, Tensor, Tensor]:
    """The top, and the global batch's mean and unbiased variance."""
    apply = _Normalize.apply
    if torch.compiler.is_compiling():
        apply = torch.compiler.disable(apply)  # type: ignore[no-untyped-call]
    found: tuple[Tensor, Tensor, Tensor] = apply(x, weight, bias, eps, sum_over_ranks)  # type: ignore[no-untyped-call]
    return found


def _module_forward(
    layer: _BatchNorm, alone: Callable[[Tensor], Tensor], sum_over_ranks: SumOverRanks, x: Tensor
) -> Tensor:
    if not layer.training:
        return alone(x)
    top, mean, variance = normalize_together(x, layer.weight, layer.bias, layer.eps, sum_over_ranks)
    means, variances, passes = layer.running_mean, layer.running_var, layer.num_batches_tracked
    if means is not None and variances is not None and passes is not None:
        passes.add_(1)
        share = 1 / passes if layer.momentum is None else layer.momentum
        means.lerp_(mean, share)
        variances.lerp_(variance, share)
    return top


class _Normalize(torch.autograd.Function):
    """Each pass is torch's kernel for fixed statistics, and one sum over the ranks."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        sum_over_ranks: SumOverRanks,
    ) -> tuple[Tensor, Tensor, Tensor]:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        mean, variance = (v.double() for v in torch.batch_norm_update_stats(wide, None, None, 0.0))
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean * mean])
        count, total, squares = sum_over_ranks(moments * (x.numel() // x.shape[1]))
        mean = total / count
        variance = (squares / count - mean * mean).clamp(min=0)
        unbiased = variance * count / (count - 1).clamp(min=1)
        count, mean, variance, unbiased = (
            v.to(wide.dtype) for v in (count, mean, variance, unbiased)
        )
        weight = torch.ones_like(mean) if weight is None else weight
        ctx.save_for_backward(x, weight, mean, variance, count)
        ctx.eps, ctx.sum_over_ranks = eps, sum_over_ranks
        ctx.mark_non_differentiable(mean, unbiased)
        return _by_statistics(x, weight, bias, mean, variance, eps), mean, unbiased

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, top_grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance, count = ctx.saved_tensors
        inverse = (variance + ctx.eps).rsqrt()
        x_grad, *own = torch.ops.aten.native_batch_norm_backward(
            top_grad, x, weight, mean, variance, mean, inverse, False, ctx.eps, [True] * 3
        )
        # What reaches x through the statistics is linear in the normalised x.
        slope, shift = ctx.sum_over_ranks(torch.stack(own)) * (-weight * inverse / count)
        x_grad += _by_statistics(x, slope, shift, mean, variance, ctx.eps)
        grads = zip((x_grad, *own), ctx.needs_input_grad, strict=False)
        return *(grad if is_wanted else None for grad, is_wanted in grads), None, None


def _by_statistics(
    x: Tensor, weight: Tensor, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, True)
