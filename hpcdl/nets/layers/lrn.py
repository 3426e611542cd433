"""Local response normalisation: y = x * (k + alpha * mean of x^2 over a window)^-beta."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from hpcdl.config.caffe_schema import enum_name
from hpcdl.config.net import Shape
from hpcdl.nets.layer import Layer, register_layer

# The passes over one slice of the batch then stay in a core's cache.
_SLICE_ELEMENTS_PER_THREAD = 1 << 16


@register_layer("LRN")
class LRN(Layer):
    mixer: Tensor

    def setup(self, *shapes: Shape) -> list[Shape]:
        settings, shape = self.spec.settings.lrn_param, shapes[0]
        self.require(len(shape) == 4, f"it needs a bottom with 4 axes, not {shape}.")
        self.require(settings.local_size % 2, f"local_size must be odd, not {settings.local_size}.")
        self.across = enum_name(settings, "norm_region") == "ACROSS_CHANNELS"
        self.beta, self.radius = settings.beta, settings.local_size // 2
        self.k = settings.k if self.across else 1.0
        channels, size = shape[1], settings.local_size
        if self.across:  # a banded matrix: one product sums every window
            band = torch.ones(channels, channels).triu(-self.radius).tril(self.radius)
            mixer = band * (settings.alpha / size)
        else:
            mixer = torch.full((channels, 1, size, size), settings.alpha / size**2)
        self.register_buffer("mixer", mixer, persistent=False)
        return [shape]

    def window_mean(self, x: Tensor) -> Tensor:
        """Times alpha. Windows are symmetric, so this is its own adjoint."""
        if self.across:
            return (x.permute(0, 2, 3, 1) @ self.mixer).permute(0, 3, 1, 2)
        return functional.conv2d(x, self.mixer, None, 1, self.radius, 1, x.shape[1])

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.mixer.dtype).contiguous(memory_format=torch.channels_last)
        top: Tensor = _Normalize.apply(x, self.window_mean, self.k, self.beta)  # type: ignore[no-untyped-call]
        return top


def _slices(*blobs: Tensor) -> Any:
    first = blobs[0]
    if not first.is_cpu:
        return [blobs]
    elements = _SLICE_ELEMENTS_PER_THREAD * torch.get_num_threads()
    rows = max(1, elements // first.shape[1:].numel())
    return zip(*(torch.split(blob, rows) for blob in blobs), strict=True)


def _inverse_power(scale: Tensor, beta: float, out: Tensor) -> Tensor:
    if beta == 0.75:  # nearly always, and two square roots cost far less than pow
        root = torch.rsqrt(scale, out=out)
        return root.mul_(root.sqrt())
    return torch.pow(scale, -beta, out=out)


class _Normalize(torch.autograd.Function):
    """Keeps the factor and the scale, where autograd would keep every intermediate."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, window_mean: Callable[[Tensor], Tensor], k: float, beta: float
    ) -> Tensor:
        top, factors, scales = torch.empty_like(x), torch.empty_like(x), torch.empty_like(x)
        with torch.autocast(x.device.type, enabled=False):
            for part, y, factor, scale in _slices(x, top, factors, scales):
                torch.add(window_mean(torch.mul(part, part, out=y)), k, out=scale)
                torch.mul(part, _inverse_power(scale, beta, factor), out=y)
        ctx.save_for_backward(x, factors, scales)
        ctx.window_mean, ctx.beta = window_mean, beta
        return top

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, top_grad: Tensor) -> tuple[Tensor, None, None, None]:
        x, factors, scales = ctx.saved_tensors
        bottom_grad = torch.empty_like(x)
        for part, factor, scale, dy, dx in _slices(x, factors, scales, top_grad, bottom_grad):
            torch.mul(dy, factor, out=dx)
            dx.addcmul_(part, ctx.window_mean((dx * part).div_(scale)), value=-2 * ctx.beta)
        return bottom_grad, None, None, None
